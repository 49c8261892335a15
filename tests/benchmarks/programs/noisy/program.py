"""Three metrics that never settle. With `pause_s`, it leaves the cores to others."""

import time

import meshd


class Noisy(meshd.Program):
    async def step(self):
        step = self.ctx.step
        for name, period in (("a", 1009), ("b", 7919), ("c", 104_729)):
            self.ctx.metric(name, step * step % period)
        if step > 5000 and self.ctx.config["pause_s"]:
            time.sleep(self.ctx.config["pause_s"])
