"""Fits a + b x + c x² + d x³ to sin(πx) by SGD, with 32 samples a step on each member."""

import numpy as np
from numpy.typing import NDArray

import meshd

SAMPLES = 256
LANES = np.arange(32)
OP_SET_LR = 3


class Train(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        self.params = ctx.array("params", 4, np.float32, at=0x00)
        self.lr = ctx.array("lr", 1, np.float32, at=0x10)
        self.steps_per_task = ctx.array("steps_per_task", 1, np.uint32, at=0x14)
        self.inv = ctx.array("inv", 1, np.float32, at=0x18)
        self.x = ctx.array("x", SAMPLES, np.float32, at=0x100)
        self.y = ctx.array("y", SAMPLES, np.float32, at=0x500)
        self.loss = ctx.array("loss", SAMPLES, np.float32, at=0x900)

    def init(self) -> None:
        i = np.arange(SAMPLES, dtype=np.float32)
        self.x[:] = -1 + (2 * i) / 255
        self.y[:] = sin_pi(self.x.astype(np.float64))
        self.lr[:] = 0.005
        self.steps_per_task[:] = 64
        self.inv[:] = np.float32(1) / np.float32(32 * self.ctx.size)

    async def step(self) -> None:
        ctx = self.ctx
        batch = (8 * LANES + (ctx.size * ctx.step + ctx.rank)) % SAMPLES
        x, y = self.x[batch], self.y[batch]
        a, b, c, d = self.params

        x2 = x * x
        x3 = x2 * x
        e = a + b * x + c * x2 + d * x3 - y
        g = 2 * e
        sums = await ctx.allreduce(meshd.warp_sum([e * e, g, g * x, g * x2, g * x3]))

        self.params -= self.lr * sums[1:] * self.inv
        self.loss[ctx.step % SAMPLES] = loss = sums[0] * self.inv[0]
        ctx.metric("loss", loss)

    def task(self, op: int, arg: int) -> int:
        if op != OP_SET_LR:
            return meshd.R_BAD_OP
        self.lr.view(np.uint32)[:] = arg
        return meshd.R_NONE


def sin_pi(x: NDArray[np.float64]) -> NDArray[np.float64]:
    """sin(πx) on [-1, 1] by its series, since libm's last bit differs between machines."""
    u = np.pi * np.where(x > 0.5, 1 - x, np.where(x < -0.5, -1 - x, x))
    s = np.ones_like(u)
    for k in range(11, 0, -1):
        s = 1 - (u * u) / (2 * k * (2 * k + 1)) * s
    return u * s
