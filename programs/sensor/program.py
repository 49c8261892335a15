"""A thermometer in a room that warms and cools over each day. One step is one minute."""

import math

import numpy as np

import meshd

MINUTES_A_DAY = 24 * 60


class Sensor(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        ctx.default_steps(7 * MINUTES_A_DAY)

    async def step(self) -> None:
        minute = self.ctx.step
        celsius = 20 - 3 * math.cos(2 * math.pi * minute / MINUTES_A_DAY)
        celsius += self.ctx.rng().normal(0, self.ctx.config["noise"])
        self.ctx.push(np.array([minute, celsius], np.float64))
