"""A thermostat. Between its two thresholds it leaves the heating as it is."""

import numpy as np

import meshd


class Controller(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        self.heating = ctx.array("heating", 1, np.bool_)

    def consume(self, record: bytes) -> None:
        minute, celsius = np.frombuffer(record, np.float64)
        wanted = celsius < self.ctx.config["off_above" if self.heating[0] else "on_below"]
        if wanted != self.heating[0]:
            self.heating[0] = wanted
            self.ctx.count("switches")
            action = "on" if wanted else "off"
            self.ctx.push(f"minute {minute:.0f}: {celsius:.1f} degrees, heating {action}".encode())
