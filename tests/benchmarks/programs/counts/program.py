import meshd


class Counts(meshd.Program):
    async def step(self):
        self.ctx.push(self.ctx.step.to_bytes(16))
