import numpy as np

import meshd


class Holder(meshd.Program):
    """One replicated array of any size, which every step changes. It takes tasks and requests."""

    def __init__(self, ctx):
        self.calls = ctx.array("calls", 1, np.uint64)
        self.ballast = ctx.array("ballast", ctx.config["mib"] << 17, np.uint64)

    async def step(self):
        self.ballast[::512] += 1

    def task(self, op, arg):
        self.calls += 1

    def request(self, body):
        self.calls += 1
        return b""
