import meshd


class Passes(meshd.Program):
    def consume(self, record):
        self.ctx.push(record)
