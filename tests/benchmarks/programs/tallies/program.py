import meshd


class Tallies(meshd.Program):
    def __init__(self, ctx):
        self.ctx, self.last = ctx, ctx.config["last"].to_bytes(16)

    def consume(self, record):
        if record == self.last:
            self.ctx.finish()
