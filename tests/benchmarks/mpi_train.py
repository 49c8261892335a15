"""Under mpirun: `train`'s step, as a user of MPI would write it.

With no argument it takes one step. With a FIFO, each rank reads a letter there for each turn: "m"
for meshd's warp sum, and any other for numpy's. Rank 0 then prints that turn's steps a second.
"""

import sys
from time import perf_counter

import numpy as np
from mpi4py import MPI


def warp_sum(lanes):
    lanes = np.array(lanes)
    for half in (16, 8, 4, 2, 1):
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes.ravel()


def train(steps, warp_sum, world=MPI.COMM_WORLD):
    rank, size, lanes = world.rank, world.size, np.arange(32)
    xs = -1 + (2 * np.arange(256, dtype=np.float32)) / 255
    ys = np.sin(np.pi * xs.astype(np.float64)).astype(np.float32)
    params, losses = np.zeros(4, np.float32), np.zeros(256, np.float32)
    lr, inv = np.float32([0.005]), np.float32([1 / (32 * size)])
    world.Barrier()
    began = perf_counter()
    for step in range(steps):
        batch = (8 * lanes + (size * step + rank)) % 256
        x, y = xs[batch], ys[batch]
        a, b, c, d = params
        x2 = x * x
        x3 = x2 * x
        e = a + b * x + c * x2 + d * x3 - y
        g = 2 * e
        sums = warp_sum([e * e, g, g * x, g * x2, g * x3])
        world.Allreduce(MPI.IN_PLACE, sums)
        params -= lr * sums[1:] * inv
        losses[step % 256] = sums[0] * inv[0]
    return steps / (perf_counter() - began)


if len(sys.argv) == 1:
    train(1, warp_sum)
else:
    import meshd

    with open(sys.argv[1], "rb", buffering=0) as turns:
        while letter := turns.read(1):
            rate = train(8000, meshd.warp_sum if letter == b"m" else warp_sum)
            if MPI.COMM_WORLD.rank == 0:
                print(rate, flush=True)
