import meshd


class Watch(meshd.Program):
    def __init__(self, ctx):
        self.ctx = ctx
        self.seen = ctx.array("seen", 1, "int64")

    async def step(self):
        self.seen += self.ctx.read("tally")["total"]

    def request(self, body):
        self.seen += len(body)
        return b""
