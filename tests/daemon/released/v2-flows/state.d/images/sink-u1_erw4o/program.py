import meshd


class Sink(meshd.Program):
    def __init__(self, ctx):
        self.digits = ctx.array("digits", 1, "int64")

    def consume(self, record):
        self.digits[0] = 10 * self.digits[0] + record[0]
