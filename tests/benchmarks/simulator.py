"""A simulated seed beside its members' bare arithmetic."""

import itertools
import sys
from pathlib import Path
from time import perf_counter_ns

import numpy as np
from bench import in_turns

from meshd import native
from meshd.program.spec import LoadRequest
from meshd.programs.train.program import Train
from meshd.sim.plan import kinds_for
from meshd.sim.search.search import Search
from meshd.sim.search.subject import open_subject

MEMBERS, STEPS, SEEDS_PER_TURN = 3, 200, 30


class Alone:
    """A context with no runtime behind it."""

    size, step = MEMBERS, 0

    def __init__(self, rank):
        self.rank = rank

    def array(self, name, shape, dtype, at):
        return np.zeros(shape, dtype)

    async def allreduce(self, x):
        return x

    def metric(self, name, value):
        pass


def arithmetic():
    async def run(member):
        for member.ctx.step in range(STEPS):
            await member.step()

    began = perf_counter_ns()
    native.flush_subnormals(True)
    for rank in range(MEMBERS):
        (member := Train(Alone(rank))).init()
        next(run(member).__await__(), None)
    native.flush_subnormals(False)
    return perf_counter_ns() - began


def sim():
    def mean_seed():
        began = perf_counter_ns()
        for seed in itertools.islice(seeds, SEEDS_PER_TURN):
            search.try_seed(seed)
        return [(perf_counter_ns() - began) / SEEDS_PER_TURN]

    seeds, sys.dont_write_bytecode = itertools.count(), False
    with open_subject(LoadRequest("train", Path.cwd(), MEMBERS, STEPS)) as subject:
        search = Search(subject, kinds_for(1), {})
        measure = "a simulated seed of train, 3 members, 200 steps; their arithmetic alone"
        row = in_turns(measure, mean_seed, lambda: [arithmetic() for _ in range(15)], 4, "ms")
    yield row
