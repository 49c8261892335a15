import numpy as np

import meshd


class Table(meshd.Program):
    def __init__(self, ctx):
        self.ctx = ctx
        self.first = ctx.array("first", 3, np.int64)
        self.table = ctx.array("table", (5, 3), np.int16, split=True)
        self.between = ctx.array("between", 9, np.int64)
        self.bytes = ctx.array("bytes", 1001, np.uint8, split=True)

    async def step(self):
        self.first += 1
        self.between += 2
        self.table += np.arange(15, dtype=np.int16).reshape(5, 3)[self.ctx.rows(5)]
        self.bytes += np.arange(1001).astype(np.uint8)[self.ctx.rows(1001)]
