"""A master hands out ranges to whichever worker is free, and the workers count primes in them."""

import sys

from mpi4py import MPI

WORK, STOP = 1, 2
world, status = MPI.COMM_WORLD, MPI.Status()

if world.rank == 0:
    todo, counts, working = list(range(int(sys.argv[1]))), {}, world.size - 1
    while working:
        counts.update(world.recv(source=MPI.ANY_SOURCE, status=status))
        world.send(todo.pop() if todo else None, status.source, WORK)
        working -= world.recv(source=status.source, tag=STOP)
    for task in sorted(counts)[:: len(counts) // 10]:
        print(task, counts[task])
    print(sum(counts.values()), "primes")
else:
    done = {}
    while True:
        world.send(done, 0)
        task = world.recv(source=0)
        world.send(task is None, 0, STOP)
        if task is None:
            break
        numbers = range(max(2, task * 500), (task + 1) * 500)
        done = {task: sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in numbers)}
