"""`heat`'s loop under mpirun. For each letter in a FIFO, rank 0 prints its steps a second."""

import sys
from time import perf_counter

import numpy as np
from mpi4py import MPI

from meshd.programs.heat.program import ROOM, STEPS_PER_METRIC, first_plate

ROWS = COLUMNS = 512
STEPS = 500

world = MPI.COMM_WORLD
u = np.array_split(first_plate(ROWS, COLUMNS), world.size)[world.rank].copy()
above = world.rank - 1 if world.rank else MPI.PROC_NULL
below = world.rank + 1 if world.rank + 1 < world.size else MPI.PROC_NULL
top, bottom = int(above == MPI.PROC_NULL), len(u) - int(below == MPI.PROC_NULL)
padded = np.empty((len(u) + 2, COLUMNS))


def step(number):
    world.Sendrecv(u[0], above, 0, padded[-1], below)
    world.Sendrecv(u[-1], below, 0, padded[0], above)
    padded[1:-1] = u
    p = padded[top : bottom + 2]
    around = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
    u[top:bottom, 1:-1] += 0.2 * (around - 4 * p[1:-1, 1:-1])
    if (number + 1) % STEPS_PER_METRIC == 0:
        world.Allreduce(MPI.IN_PLACE, np.array(u.max(initial=ROOM)), MPI.MAX)


with open(sys.argv[1], "rb", buffering=0) as turns:
    while turns.read(1):
        world.Barrier()
        began = perf_counter()
        for number in range(STEPS):
            step(number)
        if world.rank == 0:
            print(STEPS / (perf_counter() - began), flush=True)
