"""Which rows a step trains on. It follows from the seed and the step alone."""

from functools import lru_cache

import numpy as np

import meshd
from meshd.programs.kit.weights import Array

from .settings import Settings


class Batches:
    def __init__(self, ctx: meshd.Context, settings: Settings, rows: int, batch_size: int) -> None:
        held_out = round(settings.validation_split * rows)
        if settings.validation_split and not 0 < held_out < rows:
            raise meshd.InputError(
                f"validation_split={settings.validation_split} holds out {held_out} of {rows} "
                "rows, and each part needs one: change it, or add rows"
            )
        drawn = ctx.rng("split", step=0).permutation(rows)
        self.validation, self.training = np.sort(drawn[:held_out]), np.sort(drawn[held_out:])
        self.per_epoch = -(-len(self.training) // batch_size)
        self._batch_size = batch_size

        @lru_cache(maxsize=1)
        def order(epoch: int) -> Array:
            if not settings.shuffle:
                return self.training
            return ctx.rng("order", step=epoch).permutation(self.training)

        self._order = order

    def rows(self, step: int) -> Array:
        """An epoch's last batch can be short."""
        epoch, batch = divmod(step, self.per_epoch)
        return self._order(epoch)[batch * self._batch_size : (batch + 1) * self._batch_size]
