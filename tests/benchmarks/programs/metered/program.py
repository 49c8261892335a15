"""`train`, which records its metric in every other block of steps, and times the blocks."""

import time

import numpy as np

from meshd.programs.train import program as train

BLOCK_STEPS, BLOCKS = 200, 1000


class Metered(train.Train):
    def __init__(self, ctx):
        super().__init__(ctx)
        self.began_ns = ctx.array("began_ns", BLOCKS, np.int64, local=True)
        self.ways = ctx.metric, lambda name, value: None
        ctx.default_steps(BLOCK_STEPS * BLOCKS)

    async def step(self):
        block, within = divmod(self.ctx.step, BLOCK_STEPS)
        if not within:
            self.began_ns[block], self.ctx.metric = time.perf_counter_ns(), self.ways[block % 2]
        await super().step()
