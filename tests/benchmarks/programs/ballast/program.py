import numpy as np

import meshd


class Ballast(meshd.Program):
    """A 64 MiB view, of which each step changes 64 KiB."""

    def __init__(self, ctx):
        self.ctx = ctx
        self.rows = ctx.array("rows", (1024, 16384), np.float32)

    async def step(self):
        row = self.rows[self.ctx.step % len(self.rows)]
        row += await self.ctx.allreduce(np.float32(1))
