"""Evaluates the cubic that `train` is fitting, while it trains."""

import numpy as np

import meshd

POINTS = 64


class Infer(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        self.params = ctx.array("params", 4, np.float32, at=0x00)
        self.runs = ctx.array("runs", 1, np.uint32, at=0x10)
        self.train_step = ctx.array("train_step", 1, np.uint32, at=0x14)
        self.x = ctx.array("x", POINTS, np.float32, at=0x100)
        self.y = ctx.array("y", POINTS, np.float32, at=0x300)

    def init(self) -> None:
        self.x[:] = -1 + (2 * np.arange(POINTS, dtype=np.float32)) / 63

    def task(self, op: int, arg: int) -> int:
        if op != meshd.OP_TASK:
            return meshd.R_BAD_OP
        train = self.ctx.read("train")
        if train is None:
            return 0
        a, b, c, d = self.params[:] = train["params"]
        x, x2 = self.x, self.x * self.x
        self.y[:] = a + b * x + c * x2 + d * (x2 * x)
        self.runs += 1
        self.train_step[0] = train.step % 2**32
        self.ctx.count("runs")
        return POINTS
