"""Each gives a loss summed over a batch's rows, and that sum's gradient by the outputs.

With `stacked`, the first axis runs over several batches, and there is a sum for each.
"""

from typing import Any

import numpy as np

from meshd.programs.kit.weights import Array


def _dot(a: Array, b: Array, stacked: bool) -> Any:
    return np.array(list(map(np.vdot, a, b)), np.float64) if stacked else float(np.vdot(a, b))


def squared_error(outputs: Array, targets: Array, *, stacked: bool = False) -> tuple[Any, Array]:
    """For each row, the mean over its outputs."""
    error, width = outputs - targets, outputs.shape[-1]
    return _dot(error, error, stacked) / width, error * (2 / width)


def cross_entropy(logits: Array, targets: Array, *, stacked: bool = False) -> tuple[Any, Array]:
    """For each row, -Σ y log softmax(logits)."""
    shifted = logits - logits.max(-1, keepdims=True)
    odds = np.exp(shifted)
    total = odds.sum(-1, keepdims=True)
    loss = -_dot(targets, shifted - np.log(total), stacked)
    return loss, odds * (targets.sum(-1, keepdims=True) / total) - targets
