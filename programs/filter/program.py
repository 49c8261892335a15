"""An exponential moving average. Each reading moves it by `gain` of their difference."""

import numpy as np

import meshd


class Filter(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        self.average = ctx.array("average", 1, np.float64)
        self.readings = ctx.array("readings", 1, np.int64)

    def consume(self, record: bytes) -> None:
        minute, celsius = np.frombuffer(record, np.float64)
        gain = self.ctx.config["gain"] if self.readings[0] else 1.0
        self.average += gain * (celsius - self.average)
        self.readings += 1
        self.ctx.push(np.array([minute, self.average[0]]))
