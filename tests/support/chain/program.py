"""Its state is a hash of every round and task, so one stale, torn, lost or repeated shows."""

import random
import time

import numpy as np

import meshd

MODULUS = 2**61 - 1


class Chain(meshd.Program):
    def __init__(self, ctx):
        self.ctx = ctx
        self.hash = ctx.array("hash", 1, np.uint64)
        self.own = ctx.array("own", ctx.rank + 1, np.uint64, local=True)

    async def step(self):
        ctx, pause_every = self.ctx, self.ctx.config["pause_every"]
        words = np.empty(24, np.uint64)  # several cache lines, to give tearing a chance
        for _ in range(ctx.config["rounds"]):
            if pause_every and random.random() * pause_every < 1:
                time.sleep(random.random() / 2000)
            state = self.hash.item()
            words.fill(state >> ctx.rank)
            (total,) = set((await ctx.allreduce(words)).tolist())
            self.hash[0] = (state * 1_000_003 + total + ctx.step + 1) % MODULUS
        self.own[0] = (self.own.item(0) * 31 + self.hash.item() + ctx.rank) % MODULUS
        ctx.count("links", 2)
        ctx.metric("low", self.hash.item() % 1000)

    def task(self, op, arg):
        self.hash[0] = (self.hash.item() * 7 + arg) % MODULUS
        return self.hash.item() % 2**32
