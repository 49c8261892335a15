"""Under mpirun or exec, a turn for each letter in a FIFO: rank 0 prints each call's nanoseconds as
JSON."""

import json
import sys
from functools import cache
from time import perf_counter_ns

import numpy as np
from mpi4py import MPI


@cache
def aligned(floats, use):
    """A copy's speed depends on its huge pages, and so on where the allocator happens to put it."""
    memory = np.empty(4 * floats + 3 * 2**21, np.uint8)
    x = memory[-memory.ctypes.data % 2**21 :][: 4 * floats].view(np.float32)
    x[:] = 0
    return x


def sums(world, times, x):
    for i in range(len(times)):
        began = perf_counter_ns()
        world.Allreduce(MPI.IN_PLACE, x)
        times[i] = perf_counter_ns() - began


def swaps(world, times, x):
    other, out = 1 - world.rank, aligned(len(x), "out")
    for i in range(len(times)):
        began = perf_counter_ns()
        world.Sendrecv(x, other, 0, out, other)
        times[i] = perf_counter_ns() - began


def pickled_broadcasts(world, times, _):
    """The root changes each time, or it would run ahead and time only its own pickling."""
    settings = {"step": 7, "rate": 0.01, "name": "train", "sizes": [64, 128]}
    for i in range(len(times)):
        began = perf_counter_ns()
        world.bcast(settings, i % 2)
        times[i] = perf_counter_ns() - began


def all_to_alls(world, times, x):
    parts = aligned(len(x) * world.size, "parts")
    out = parts.copy()
    for i in range(len(times)):
        began = perf_counter_ns()
        world.Alltoall(parts, out)
        times[i] = perf_counter_ns() - began


def ping_pongs(world, times, _):
    word = bytearray(8)  # the quickest buffer for mpi4py
    if world.rank == 0:
        for i in range(len(times)):
            began = perf_counter_ns()
            world.Send(word, 1)
            world.Recv(word, 1)
            times[i] = perf_counter_ns() - began
    else:
        for _ in times:
            world.Recv(word, 0)
            world.Send(word, 0)


def sums_apart(world, times, x):
    out = aligned(len(x), "out")
    for i in range(len(times)):
        began = perf_counter_ns()
        world.Allreduce(x, out)
        times[i] = perf_counter_ns() - began


KINDS = {
    "allreduce": sums,
    "allreduce_anew": sums,
    "allreduce apart": sums_apart,
    "sendrecv": swaps,
    "alltoall": all_to_alls,
    "ping-pong": ping_pongs,
    "bcast": pickled_broadcasts,
}

fifo, kind, calls, floats = sys.argv[1:]
with open(fifo, "rb", buffering=0) as turns:
    while turns.read(1):
        times, x = [0] * int(calls), aligned(int(floats), "x")
        KINDS[kind](MPI.COMM_WORLD, times, x)
        if MPI.COMM_WORLD.rank == 0:
            print(json.dumps(times), flush=True)
