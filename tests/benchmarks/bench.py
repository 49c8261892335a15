"""What the measures share: a daemon, the MPI peer, and taking turns."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import meshd
from support.peers import mpirun_line

HERE = Path(__file__).parent
PROGRAMS = HERE / "programs"
TURNS = 7


@dataclass(frozen=True)
class Row:
    measure: str
    ours: str
    peer: str
    figure: float
    target: float
    unit: str = " x"
    at_least: bool = False  # the target is a floor, not a ceiling


def in_turns(measure, ours, peer, target, unit="µs", turns=TURNS):
    """Each side returns nanoseconds per call. The ratio is the median of the turns' ratios."""
    turns = [(np.asarray(ours()), np.asarray(peer())) for _ in range(turns)]
    ratio = np.median([np.median(a) / np.median(b) for a, b in turns])

    def spell(side):
        times = np.concatenate([turn[side] for turn in turns]) / {"µs": 1e3, "ms": 1e6}[unit]
        return f"{np.median(times):.2f} {unit} (p99 {np.percentile(times, 99):.1f})"

    return Row(measure, spell(0), spell(1), ratio, target)


def warm(times):
    return times[len(times) // 10 :]


def in_tens(times):
    """Members that share a core alternate quick rounds and slow ones, which a median would hide."""
    return np.reshape(times[: len(times) // 10 * 10], (-1, 10)).mean(1)


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.001)
    return value


@contextmanager
def daemon(prelude="", state=None, settle_s=0.5, flags=()):
    """Gives a client and the daemon's pid. `prelude` is Python that the daemon runs first."""
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "socket")
        code = f"{prelude}\nfrom meshd.cli import main; main()"
        command = [sys.executable, "-c", code, "serve", "--socket", socket, *flags]
        command += ["--state", state] if state else []
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                until(socket.exists)
                time.sleep(settle_s)  # for the fork server's imports
                with meshd.Client(socket) as client:
                    yield client, process.pid
            finally:
                process.terminate()


@contextmanager
def mpirun(script, *args, transport="shared memory", ranks=2, environment=None, line=None):
    """Gives the process, and the clock's nanoseconds at which mpirun itself started.

    `line` starts another launcher in its place.
    """
    line = line or mpirun_line(ranks, transport=transport, timed=True)
    command = [*line, sys.executable, HERE / script, *map(str, args)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {})
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        yield process, int(process.stdout.readline())
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


@contextmanager
def mpi_turns(script, *args, ranks=2, **options):
    """Gives a function that has the peer take a turn, and returns what its rank 0 reports.

    Its ranks sleep on a FIFO in between. So it stays up, and its turns follow ours closely enough
    to meet the same machine.
    """

    def turn(letter=b"."):
        fifo.write(letter * ranks)
        return json.loads(mpi.stdout.readline())

    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(path := Path(folder, "turns"))
        with (
            mpirun(script, path, *args, ranks=ranks, **options) as (mpi, _),
            path.open("wb", buffering=0) as fifo,
        ):
            turn()  # it has started, and is warm
            yield turn
