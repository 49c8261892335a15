"""Its state is a hash of every message and task, so one stale, torn, lost or repeated shows."""

import random
import time
import zlib

import numpy as np

import meshd


class Gossip(meshd.Program):
    def __init__(self, ctx):
        self.ctx = ctx
        self.hashes = ctx.array("hashes", ctx.size, np.uint32, split=True)

    def words(self, count):
        if (every := self.ctx.config["pause_every"]) and random.random() * every < 1:
            time.sleep(random.random() / 2000)
        return np.arange(count, dtype=np.uint32) + self.hashes

    def hear(self, *arrays):
        for array in arrays:
            self.hashes[0] = zlib.crc32(array.tobytes(), self.hashes.item())

    async def init(self):
        ctx = self.ctx
        self.hear(await ctx.scatter([np.arange(rank) for rank in range(ctx.size)]))

    async def step(self):
        ctx, rank, size = self.ctx, self.ctx.rank, self.ctx.size
        right, left = (rank + 1) % size, (rank - 1) % size
        is_large = ctx.step % ctx.config["large_every"] == 0
        await ctx.send(self.words(100_000 if is_large else ctx.step % 50), right, tag=1)
        await ctx.send(self.words(3), right, tag=2)
        self.hear(await ctx.recv(left, tag=2), await ctx.recv(left, tag=1))
        self.hear(await ctx.sendrecv(self.words(24), left, right, out=np.empty(24, np.uint32)))
        if ctx.step % 3 == 0:
            self.hear(*await ctx.alltoall([self.words(rank + other) for other in range(size)]))
        if ctx.step % 5 == 0:
            alike = ctx.subgroup(range(rank % 2, size, 2)[::-1])
            self.hear(await alike.allreduce(self.words(5)), await ctx.allreduce(self.words(2)))

    def task(self, op, arg):
        self.hear(np.array(arg))
        return self.hashes.item()
