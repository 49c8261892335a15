"""A running mean and variance, which every shard adds to in shard order."""

from collections.abc import Iterable

import numpy as np

from meshd.programs.kit.shards import Shards
from meshd.programs.kit.weights import Allocate, Array

CLIP = 10  # deviations
EPSILON = 1e-8


class Moments:
    def __init__(self, allocate: Allocate, name: str, width: int) -> None:
        self.count = allocate(f"{name}.count", 1, np.float64)
        self.mean = allocate(f"{name}.mean", width, np.float64)
        self.variance = allocate(f"{name}.variance", width, np.float64)

    @property
    def deviation(self) -> Array:
        """1 until there are samples."""
        return np.sqrt(self.variance + EPSILON) if self.count[0] else np.ones_like(self.variance)

    def standardise(self, x: Array) -> Array:
        return ((x - self.mean) / self.deviation).astype(np.float32)

    async def add(self, shards: Shards, samples: Iterable[Array]) -> None:
        """`samples` has an array for each of this member's shards."""
        width = len(self.mean)
        buffer = shards.buffer(3, width, dtype=np.float64)
        for summary, part in zip(buffer, samples, strict=False):
            rows = part.reshape(-1, width).astype(np.float64)
            rows = rows[np.isfinite(rows).all(1)]  # one NaN would spoil the statistics for good
            if len(rows):
                summary[0], summary[1], summary[2] = len(rows), rows.mean(0), rows.var(0)
        for counts, mean, variance in await shards.gather(buffer):
            if counts[0]:
                self._merge(counts[0], mean, variance)

    def _merge(self, count: float, mean: Array, variance: Array) -> None:
        self.count += count
        share, shift = count / self.count, mean - self.mean
        self.mean += share * shift
        self.variance += share * (variance - self.variance + (1 - share) * shift * shift)


def clipped(x: Array) -> Array:
    return np.minimum(np.maximum(x, -CLIP), CLIP)
