"""One step from a cold start, beside Open MPI: the time and the memory."""

import subprocess
import sys
from pathlib import Path
from time import perf_counter_ns, sleep

import numpy as np
import psutil
from bench import Row, in_turns, mpirun

RUN = Path(sys.executable).with_name("meshd"), "run", "train", "-n", "2", "--steps", "1"


def _peak_mib(process):
    """The largest sum of proportional set sizes that a process and its children are seen with."""
    root, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        try:
            family = [root, *root.children(recursive=True)]
            peak = max(peak, sum(one.memory_full_info().pss for one in family))
        except psutil.Error:
            continue  # one of them has just ended
        sleep(0.002)
    return peak / 2**20


def start():
    def our_time():
        began = perf_counter_ns()
        subprocess.run(RUN, stdout=subprocess.DEVNULL, check=True)
        return [perf_counter_ns() - began]

    def peer_time():
        with mpirun("mpi_train.py") as (mpi, began):
            mpi.stdout.read()
        return [perf_counter_ns() - began]

    def our_memory():
        with subprocess.Popen(RUN, stdout=subprocess.DEVNULL) as process:
            return _peak_mib(process)

    def peer_memory():
        with mpirun("mpi_train.py") as (mpi, _):
            return _peak_mib(mpi)

    measure = "`meshd run train -n 2 --steps 1`, {}; the same step under mpirun"
    yield in_turns(measure.format("time"), our_time, peer_time, 1, "ms", turns=15)
    ours, peer = np.median([(our_memory(), peer_memory()) for _ in range(7)], 0)
    yield Row(measure.format("peak PSS"), f"{ours:.1f} MiB", f"{peer:.1f} MiB", ours / peer, 1)
