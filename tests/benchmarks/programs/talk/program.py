import numpy as np

import meshd


class Talk(meshd.Program):
    async def step(self):
        ctx, x = self.ctx, np.ones(10_000)
        for shift in range(1, ctx.config["partners"] + 1):
            await ctx.sendrecv(x, (ctx.rank + shift) % ctx.size, (ctx.rank - shift) % ctx.size)
