import meshd


class Tally(meshd.Program):
    def __init__(self, ctx):
        self.ctx = ctx
        self.total = ctx.array("total", 1, "int64")
        self.own = ctx.array("own", 1, "int64", local=True)

    async def step(self):
        self.total += await self.ctx.allreduce(self.ctx.config["by"])
        self.own += self.ctx.rank
        self.ctx.metric("total", self.total[0])

    def task(self, op, arg):
        self.total += arg
        self.ctx.count("adds")
