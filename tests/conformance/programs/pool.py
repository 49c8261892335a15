"""For `-m mpi4py.futures`."""

import sys

from mpi4py.futures import MPIPoolExecutor


def longest_orbit(start):
    def length(n):
        return 1 if n == 1 else 1 + length(3 * n + 1 if n % 2 else n // 2)

    return max(map(length, range(start, start + 300)))


if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        lengths = list(pool.map(longest_orbit, range(1, 300 * int(sys.argv[1]), 300)))
    print(lengths[::10], sum(lengths))
