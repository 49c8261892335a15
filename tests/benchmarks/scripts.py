"""`meshd exec` beside mpirun and torchrun, on the very same scripts."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import perf_counter_ns

import numpy as np
import psutil
from bench import HERE, Row, in_tens, in_turns, mpi_turns, until, warm

from support.peers import exec_line, mpirun_line, torchrun_line

SMALL, LARGE = 128, 4096  # the widths that give 26,000 parameters, and 17 million
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}


def script_calls():
    for measure, kind, calls, floats, target in (
        ("Allreduce, 20 B", "allreduce apart", 30_000, 5, 0.8),
        ("Allreduce, 4 MiB", "allreduce apart", 100, 2**20, 0.7),
        ("Allreduce in place, 4 MiB", "allreduce", 100, 2**20, 0.7),
        ("Sendrecv, 20 B", "sendrecv", 30_000, 5, 1.0),
        ("pickled bcast", "bcast", 30_000, 0, 1.0),
    ):
        turns = partial(mpi_turns, "mpi_peer.py", kind, calls, floats)
        with turns(line=exec_line(2, timed=True)) as ours, turns() as peer:
            sides = (lambda turn=turn: in_tens(warm(turn())) for turn in (ours, peer))
            yield in_turns(f"exec: {measure}; Open MPI", *sides, target, turns=21)
    halo = HERE.parent / "conformance/programs/halo.py", "50000"
    ours = partial(_timed, exec_line(2, timed=True), *halo)
    peer = partial(_timed, mpirun_line(2, timed=True), sys.executable, *halo)
    yield in_turns("exec: a halo of small derived types; Open MPI", ours, peer, math.inf, "ms", 3)


def script_steps():
    for parameters, width, steps, target in (
        ("26,000", SMALL, 300, 0.7),
        ("17 million", LARGE, 8, 0.9),
    ):
        turns = partial(mpi_turns, "ddp_peer.py", width, steps)
        with (
            turns(line=exec_line(2, timed=True)) as ours,
            turns(line=torchrun_line(2, "--no-python", timed=True)) as peer,
        ):
            yield in_turns(
                f"exec: a DDP step, {parameters} parameters; gloo", ours, peer, target, "ms"
            )


def _timed(line, *script):
    done = subprocess.run([*line, *script], check=True, **QUIET)
    return [perf_counter_ns() - int(done.stdout.split()[0])]


def script_start():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "empty.py")
        for what, text, name, line, target in (
            ("an empty script", "", "mpirun", [*mpirun_line(2, timed=True), sys.executable], 1.0),
            ("one that imports MPI", "from mpi4py import MPI", "mpirun", None, 1.0),
            ("an empty script", "", "torchrun", torchrun_line(2, timed=True), 0.7),
        ):
            script.write_text(text)
            ours = partial(_timed, exec_line(2, timed=True), script)
            peer = partial(_timed, line or [*mpirun_line(2, timed=True), sys.executable], script)
            yield in_turns(f"exec: start to exit of {what}; {name}", ours, peer, target, "ms")


def script_snapshots():
    """Whole runs differ by a tenth, so each step is compared with its neighbours in the same
    run. A turn spans several snapshots, which for the large model are 15 s apart."""

    def excess_percent(options, width, seconds):
        with _training(exec_line(2, *options), width) as (_, beats):
            time.sleep(seconds)
            steps = np.diff([at for at, _ in beats()])[5:]
        usual = np.median(np.lib.stride_tricks.sliding_window_view(steps, 21), axis=1)
        return 100 * (steps[10:-10].sum() / usual.sum() - 1)

    for parameters, width, seconds in ("26,000", SMALL, 20), ("17 million", LARGE, 60):
        sides = [], ["--no-snapshots"]
        turns = [[excess_percent(it, width, seconds) for it in sides] for _ in range(2)]
        with_, without = np.mean(turns, axis=0)
        measure = f"exec: time lost in slow steps, {parameters} parameters; without snapshots"
        yield Row(measure, f"{with_:.2f}%", f"{without:.2f}%", with_ - without, 3, "%")


@contextmanager
def _training(line, width):
    """Gives the launcher's process, and a function that reads the steps' times and pids."""

    def beats():
        return [
            tuple(map(int, row.split())) for row in Path(file.name).read_text().split("\n")[:-1]
        ]

    with tempfile.NamedTemporaryFile() as file:
        command = [*line, HERE / "ddp_peer.py", "-", str(width), str(10**9)]
        with subprocess.Popen(command, env=os.environ | {"BEATS": file.name}, **QUIET) as process:
            try:
                until(beats)
                yield process, beats
            finally:
                process.terminate()


def script_recovery():
    def recover(beats):
        time.sleep(3)
        victim, began = beats()[-1][1], perf_counter_ns()
        os.kill(victim, signal.SIGKILL)
        for _ in range(16):
            time.sleep(0.5)  # reading the file would take a core from the recovery
            if after := [at for at, pid in beats() if at > began and pid != victim]:
                return [after[0] - began]
        return None

    def turn(line):
        for _ in range(20):  # torchrun's restart sometimes hangs, and those tries are left out
            with _training(line, SMALL) as (_, beats):
                if (times := recover(beats)) or "exec" in line:
                    return times
        raise TimeoutError

    ours, peer = partial(turn, exec_line(2)), partial(turn, torchrun_line(2, "--max-restarts=1"))
    yield in_turns(
        "exec: SIGKILL to the next DDP step; torchrun's restart", ours, peer, 0.05, "ms", 3
    )


def script_memory():
    def peak_mib(line):
        def pss(process):
            with suppress(psutil.Error):
                return process.memory_full_info().pss
            return 0

        peak, end = 0, time.monotonic() + 25
        with _training(line, LARGE) as (launcher, _):
            root = psutil.Process(launcher.pid)
            while time.monotonic() < end:
                peak = max(peak, sum(map(pss, [root, *root.children(recursive=True)])))
                time.sleep(0.1)
        return peak / 2**20

    peer = peak_mib(torchrun_line(2))
    for how, options, target in ("with", (), 2), ("without", ("--no-snapshots",), 1):
        ours = peak_mib(exec_line(2, *options))
        measure = f"exec: peak PSS {how} snapshots, 17 million parameters; torchrun"
        yield Row(measure, f"{ours:.0f} MiB", f"{peer:.0f} MiB", ours / peer, target)
