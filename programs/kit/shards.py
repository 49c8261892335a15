"""The same bits at any group size.

A matrix product's bits depend on how its rows are batched, and a sum's on its order. So work is cut
into a fixed number of shards, members take them in turn, and results meet in shard order. Key data
order and random streams by shard, never by rank.
"""

from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import DTypeLike

import meshd
from meshd.programs.kit.weights import Array

ShardCount = Annotated[int, Meta(ge=1, le=64)]  # as a setting; a smaller batch lowers it


class Shards:
    def __init__(self, ctx: meshd.Context, count: int) -> None:
        self.count = count
        self.mine = range(ctx.rank, count, ctx.size)  # empty if members outnumber shards
        self._ctx = ctx

    def rows(self, shard: int, length: int) -> slice:
        """A shard's part of a batch. It can be empty, if the batch is short."""
        return slice(shard * length // self.count, (shard + 1) * length // self.count)

    def buffer(self, *shape: int, dtype: DTypeLike = np.float32) -> Array:
        """Room for a result of this shape from each of `mine`, in that order."""
        return np.zeros((-(-self.count // self._ctx.size), *shape), dtype)

    async def gather(self, buffer: Array) -> Array:
        """Every shard's result, in shard order, from each member's `buffer`."""
        return np.stack(await self._in_order(buffer))

    async def total(self, buffer: Array) -> Array:
        """The sum of every shard's result, in shard order."""
        if self.count == self._ctx.size:
            return await self._ctx.allreduce(buffer[0])
        first, *others = await self._in_order(buffer)
        total = np.array(first)
        with np.errstate(all="ignore"):  # a gradient that is not finite is dealt with later
            for part in others:
                total += part
        return total

    async def _in_order(self, buffer: Array) -> list[Array]:
        size = self._ctx.size
        by_rank = await self._ctx.allgather(buffer) if size > 1 else buffer[None]
        return [by_rank[shard % size, shard // size] for shard in range(self.count)]
