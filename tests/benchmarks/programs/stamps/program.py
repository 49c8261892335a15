import time

import meshd


class Stamps(meshd.Program):
    async def step(self):
        self.ctx.push(time.monotonic_ns().to_bytes(8))
