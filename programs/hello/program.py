"""The smallest resident program: it answers op 0 with 3 arg + 7."""

import numpy as np

import meshd


class Hello(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        self.greeting = ctx.array("greeting", 4, np.uint8, at=0x00)
        self.arg = ctx.array("arg", 1, np.uint32, at=0x04)
        self.result = ctx.array("result", 1, np.uint32, at=0x08)

    def init(self) -> None:
        self.greeting[:] = list(b"HELO")

    def task(self, op: int, arg: int) -> int:
        if op != meshd.OP_TASK:
            return meshd.R_BAD_OP
        result = (3 * arg + 7) % 2**32
        self.arg[0], self.result[0] = arg, result
        self.ctx.count("tasks")
        return result
