import time

import numpy as np

import meshd


class Timer(meshd.Program):
    def __init__(self, ctx):
        self.hops = ctx.array("hops", 500, np.int64)
        self.count = ctx.array("count", 1, np.int64)

    def consume(self, record):
        hop_ns = time.monotonic_ns() - int.from_bytes(record)
        self.hops[self.count[0]] = hop_ns
        self.count += 1
