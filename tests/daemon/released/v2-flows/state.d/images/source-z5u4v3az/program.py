import meshd


class Source(meshd.Program):
    async def step(self):
        self.ctx.push(bytes([self.ctx.step + 1, 0, 0, 0]))
