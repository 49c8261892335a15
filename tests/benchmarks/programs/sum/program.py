from time import perf_counter_ns

import numpy as np

import meshd


class Sum(meshd.Program):
    def __init__(self, ctx):
        self.ctx = ctx
        self.times = ctx.array("times", ctx.config["calls"], np.int64, local=True)

    async def step(self):
        ctx, times = self.ctx, [0] * len(self.times)
        x = np.zeros(ctx.config["floats"], np.float32)
        for i in range(len(times)):
            began = perf_counter_ns()
            await ctx.allreduce(x, out=x)
            times[i] = perf_counter_ns() - began
        self.times[:] = times
