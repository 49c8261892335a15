"""Warnings of a loss that diverges, or that ends far above that of a constant guess."""

import math

import numpy as np

import meshd
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import warn

from .dataset import Dataset
from .settings import Settings

DIVERGED = 100  # times the loss of outputs that are all 0, and at least this much
POOR = 2  # times the loss of the best constant outputs


class LossCheck:
    def __init__(
        self, ctx: meshd.Context, settings: Settings, loss: str, data: Dataset, training: Array
    ) -> None:
        self._ctx, self._last_epoch = ctx, settings.epochs
        scale = "" if data.encoding.scaling else "add --set scale=true, or "
        self.remedy = f"{scale}lower `learning_rate`"
        of_zeros, self._of_constant = _guesses(loss, data, training)
        self._epoch_limit = DIVERGED * max(of_zeros, 1) * len(training)
        self._warned = False  # which is no state: a recovery at worst repeats the warning

    def after_batch(self, epoch_sum: float, batch_mean: float) -> None:
        """The epoch's sum decides, so that a batch with an outlier raises no alarm."""
        if epoch_sum > self._epoch_limit and not self._warned:
            self._warned = True
            warn(
                self._ctx,
                f"training diverges, or starts far off: the loss of step {self._ctx.step} is "
                f"{batch_mean:.3g} a row, and a constant guess has {self._of_constant:.3g}: "
                f"{self.remedy}",
            )

    def after_epoch(self, epoch: int, mean: float) -> None:
        if epoch == self._last_epoch and mean > POOR * self._of_constant > 0:
            warn(
                self._ctx,
                f"the loss of epoch {epoch} is {mean:.3g} a row, and a constant guess has "
                f"{self._of_constant:.3g}. If it still falls, raise `epochs`. If not, "
                f"{self.remedy}",
            )


def _guesses(loss: str, data: Dataset, rows: Array) -> tuple[float, float]:
    """A row's mean loss if all outputs are 0, and if they are the best constants."""
    if data.classes:
        means = squares = np.bincount(data.labels[rows], minlength=data.outputs) / len(rows)
        variances = means * (1 - means)
    else:
        targets = data.expected(rows).astype(np.float64)
        means, squares, variances = targets.mean(0), (targets**2).mean(0), targets.var(0)
    if loss == "mse":
        return squares.mean(), variances.mean()
    means = means[means > 0]
    return means.sum() * math.log(data.outputs), -np.sum(means * np.log(means / means.sum()))
