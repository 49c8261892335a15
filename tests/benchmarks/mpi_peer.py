"""Under mpirun: rank 0 prints the nanoseconds that each call took, as JSON."""

import json
import sys
from time import perf_counter_ns

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
kind, calls, floats = sys.argv[1], *map(int, sys.argv[2:])
times = [0] * calls

if kind == "sum":
    x = np.zeros(floats, np.float32)
    for i in range(calls):
        began = perf_counter_ns()
        world.Allreduce(MPI.IN_PLACE, x)
        times[i] = perf_counter_ns() - began
else:
    word = bytearray(8)  # the quickest buffer for mpi4py
    if world.rank == 0:
        for i in range(calls):
            began = perf_counter_ns()
            world.Send(word, 1)
            world.Recv(word, 1)
            times[i] = perf_counter_ns() - began
    else:
        for _ in range(calls):
            world.Recv(word, 0)
            world.Send(word, 0)

if world.rank == 0:
    print(json.dumps(times))
