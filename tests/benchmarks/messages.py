"""Messages, uneven collectives, a stencil and holds on request, on one host."""

import os
import subprocess
import sys
import time
from functools import partial
from time import perf_counter_ns

import numpy as np
import psutil
from bench import PROGRAMS, Row, daemon, in_turns, mpi_turns, warm
from rounds import rates, steps_per_s, timed_calls

from meshd.worker.process import ENVIRONMENT


def sendrecv():
    for size, floats, calls, target in (
        ("20 B", 5, 30_000, 0.7),
        ("8 KiB", 2**11, 5000, 0.9),
        ("4 MiB", 2**20, 100, 1.2),
    ):
        yield timed_calls(f"sendrecv with `out`, {size}", "sendrecv", floats, calls, 2, target)[0]


def alltoall():
    yield timed_calls("alltoall of 64 KiB parts", "alltoall", 2**14, 500, 4, 1.0)[0]


def crowded():
    """The mean is what a run's length follows: a median hides the time slices that are lost."""
    measure = "allreduce, 20 B, beside a busy process"
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield timed_calls(f"{measure}, median", "allreduce", 5, 30_000, 2, 1.0)[0]
            yield timed_calls(f"{measure}, mean", "allreduce", 5, 100_000, 2, 1.0, mean=True)[0]
        finally:
            busy.kill()


def heat():
    """The peer gets our allocator settings too: without them it spends its time on page faults."""
    allocator = {name: value for name, value in ENVIRONMENT.items() if name.startswith("MALLOC")}
    with daemon() as (client, _), mpi_turns("mpi_heat.py", environment=allocator) as peer:
        client.load("heat", n=2, steps=10**9)
        client.stop("heat")
        turns = [(steps_per_s(client, "heat", 0.5), peer()) for _ in range(41)]
    measure = "heat, 512 x 512, 2 members; the same loop under Open MPI"
    yield rates(measure, *np.transpose(turns[1:]), 0.95)


def holds():
    def tasks(name, op, arg, gap_s):
        if name != "hello":
            client.start(name)
        times = []
        for _ in range(30 if gap_s else 500):
            time.sleep(gap_s)
            began = perf_counter_ns()
            client.task(name, op, arg)
            times.append(perf_counter_ns() - began)
        if name != "hello":
            client.stop(name)
        return warm(times)

    same_rate = int(np.float32(0.005).view(np.uint32))
    with daemon() as (client, _):
        client.load("hello")
        client.load("train", n=2)
        client.load("heat", n=2, steps=10**12, set={"rows": 64, "columns": 64})
        for name in ("train", "heat"):
            client.stop(name)
        for name, label, target in (("train", "train", 5), ("heat", "heat of 64 x 64", 10)):
            for gap_s, pace in ((0.0, "back to back"), (0.02, "20 ms apart")):
                ours = partial(tasks, name, 3, same_rate, gap_s)
                measure = f"tasks on a running {label}, 2 members, {pace}; on hello"
                yield in_turns(measure, ours, partial(tasks, "hello", 0, 5, gap_s), target)


def channels():
    def shared_mib(talking):
        with daemon() as (client, pid):
            client.load(PROGRAMS / "talk", n=64, steps=1, set={"partners": talking})
            client.wait("talk")
            paths = (f"/proc/{pid}/fd/{fd}" for fd in range(psutil.Process(pid).num_fds() * 2))
            pages = (it for it in paths if os.path.exists(it) and "exchange" in os.readlink(it))
            return sum({it.st_ino: it.st_blocks for it in map(os.stat, pages)}.values()) / 2048

    silent, ring, all_pairs = map(shared_mib, (0, 1, 63))
    sizes = (f"{mib - silent:.1f} MiB" for mib in (ring, all_pairs))
    share = (ring - silent) / (all_pairs - silent)
    yield Row("the channels of a ring of 64; of all its pairs", *sizes, share, 0.05)
