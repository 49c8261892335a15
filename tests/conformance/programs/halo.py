"""Heat on a periodic Cartesian grid, with rows and columns sent as derived datatypes."""

import sys

import numpy as np
from mpi4py import MPI

steps, n = int(sys.argv[1]), 48
grid = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, 2), periods=[True, True])
rows, columns = n // grid.dims[0], n // grid.dims[1]
u = np.zeros((rows + 2, columns + 2))
top, left = grid.coords[0] * rows, grid.coords[1] * columns
u[1:-1, 1:-1] = np.random.default_rng(0).random((n, n))[top : top + rows, left : left + columns]
column = MPI.DOUBLE.Create_vector(rows, 1, columns + 2).Commit()
row = [
    MPI.DOUBLE.Create_subarray(u.shape, (1, columns), (at, 1)).Commit()
    for at in (0, 1, rows, rows + 1)
]
(up, down), (west, east) = grid.Shift(0, 1), grid.Shift(1, 1)

for step in range(steps):
    requests = [
        grid.Irecv([u, 1, row[0]], up, 0), grid.Irecv([u, 1, row[3]], down, 1),
        grid.Isend([u, 1, row[2]], down, 0), grid.Isend([u, 1, row[1]], up, 1),
    ]  # fmt: skip
    grid.Sendrecv([u[1, -2:], 1, column], east, 2, [u[1, 0:], 1, column], west, 2)
    grid.Sendrecv([u[1, 1:], 1, column], west, 3, [u[1, -1:], 1, column], east, 3)
    MPI.Request.Waitall(requests)
    inner = u[1:-1, 1:-1]
    inner += 1e-3 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner)
    if step % (steps // 10) == 0:
        hottest = grid.reduce((inner.max(), grid.rank), MPI.MAXLOC)
        if grid.rank == 0:
            print(step, *hottest)

blocks = np.empty((grid.size, rows, columns)) if grid.rank == 0 else None
grid.Gather(inner.copy(), blocks)
if grid.rank == 0:
    print(repr(float((blocks**2).sum())))
