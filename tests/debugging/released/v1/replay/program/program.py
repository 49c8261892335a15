import meshd


class Divides(meshd.Program):
    def __init__(self, ctx):
        self.ctx = ctx
        self.total = ctx.array("total", 1, "float64")

    async def step(self):
        self.total += 1 / (5 - self.ctx.step)
        self.ctx.metric("total", self.total[0])
