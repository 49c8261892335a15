"""Epochs of minibatch updates. Each shard gives an equal part of each, from its own rollout."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

import meshd
from meshd.programs.kit.optimisers import Adam
from meshd.programs.kit.shards import Shards
from meshd.programs.kit.weights import Array

from .agent import LOSSES, Agent, Batch
from .settings import Settings


class Learner:
    def __init__(
        self, ctx: meshd.Context, settings: Settings, shards: Shards, agent: Agent
    ) -> None:
        self._ctx, self._settings, self._shards, self._agent = ctx, settings, shards, agent
        self._adam = Adam(ctx.array, agent.weights.vector, epsilon=1e-5)
        self._buffer = shards.buffer(agent.weights.size + len(LOSSES))
        self._gradients = [agent.weights.split(row) for row in self._buffer]

    async def learn(self, batches: list[Batch]) -> None:
        """`batches` has one for each of this member's shards."""
        ctx, settings, shards = self._ctx, self._settings, self._shards
        size, losses, learned = self._agent.weights.size, np.zeros(len(LOSSES)), 0
        for rows, parts in self._minibatches(batches):
            for part, gradient, row in zip(parts, self._gradients, self._buffer, strict=False):
                row[size:] = self._agent.differentiate(part, settings, gradient)
            total = await shards.total(self._buffer)
            gradient_mean = _shortened(total[:size] / rows, settings.max_gradient_norm)
            if self._adam.update(gradient_mean, settings.rate_at(ctx.step)):
                losses += total[size:]
                learned += rows
            else:
                ctx.count("skipped")
        if learned:
            for name, loss in zip(LOSSES, losses, strict=True):
                ctx.metric(name, loss / learned)

    def _minibatches(self, batches: list[Batch]) -> Iterator[tuple[int, list[Batch]]]:
        """For each, its rows in all shards together, and this member's parts."""
        settings, shards = self._settings, self._shards
        length = settings.rollout_steps // shards.count
        count = math.ceil(settings.rollout_steps / settings.batch_size)
        streams = [self._ctx.rng(("order", shard)) for shard in shards.mine]
        for _ in range(settings.epochs):
            shuffled = [
                b.take(rng.permutation(length)) for b, rng in zip(batches, streams, strict=True)
            ]
            for start, stop in pairwise(i * length // count for i in range(count + 1)):
                yield (stop - start) * shards.count, [b.take(slice(start, stop)) for b in shuffled]


def _shortened(gradient: Array, max_norm: float) -> Array:
    norm = float(np.linalg.norm(gradient.astype(np.float64)))  # float32's squares can overflow
    return gradient * (max_norm / norm) if max_norm < norm < math.inf else gradient
