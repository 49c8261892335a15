"""Each step times many calls of one kind. mpi_peer.py does the same."""

from time import perf_counter_ns

import numpy as np

import meshd


async def allreduce(ctx, times, x):
    for i in range(len(times)):
        began = perf_counter_ns()
        await ctx.allreduce(x, out=x)
        times[i] = perf_counter_ns() - began


async def sendrecv(ctx, times, x):
    other, out = 1 - ctx.rank, x.copy()
    for i in range(len(times)):
        began = perf_counter_ns()
        await ctx.sendrecv(x, other, other, out=out)
        times[i] = perf_counter_ns() - began


async def alltoall(ctx, times, x):
    parts = list(np.stack([x] * ctx.size))
    for i in range(len(times)):
        began = perf_counter_ns()
        await ctx.alltoall(parts)
        times[i] = perf_counter_ns() - began


class Calls(meshd.Program):
    def __init__(self, ctx):
        self.ctx = ctx
        self.times = ctx.array("times", ctx.config["calls"], np.int64, local=True)

    async def step(self):
        ctx, times = self.ctx, [0] * len(self.times)
        x = np.full(ctx.config["floats"], 0, np.float32)
        await globals()[ctx.config["kind"]](ctx, times, x)
        self.times[:] = times
