"""Each step times many calls of one kind. mpi_peer.py does the same."""

from functools import cache
from time import perf_counter_ns

import numpy as np

import meshd


@cache
def aligned(floats, use):
    """A copy's speed depends on its huge pages, and so on where the allocator happens to put it."""
    memory = np.empty(4 * floats + 3 * 2**21, np.uint8)
    x = memory[-memory.ctypes.data % 2**21 :][: 4 * floats].view(np.float32)
    x[:] = 0
    return x


async def allreduce(ctx, times, x):
    for i in range(len(times)):
        began = perf_counter_ns()
        await ctx.allreduce(x, out=x)
        times[i] = perf_counter_ns() - began


async def allreduce_anew(ctx, times, x):
    for i in range(len(times)):
        began = perf_counter_ns()
        await ctx.allreduce(x)
        times[i] = perf_counter_ns() - began


async def sendrecv(ctx, times, x):
    other, out = 1 - ctx.rank, aligned(len(x), "out")
    for i in range(len(times)):
        began = perf_counter_ns()
        await ctx.sendrecv(x, other, other, out=out)
        times[i] = perf_counter_ns() - began


async def alltoall(ctx, times, x):
    parts = list(aligned(len(x) * ctx.size, "parts").reshape(ctx.size, -1))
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
        x = aligned(ctx.config["floats"], "x")
        await globals()[ctx.config["kind"]](ctx, times, x)
        self.times[:] = times
