"""Each gives a loss summed over a batch's rows, and that sum's gradient by the outputs."""

import numpy as np

from meshd.programs.kit.weights import Array


def squared_error(outputs: Array, targets: Array) -> tuple[float, Array]:
    """For each row, the mean over its outputs."""
    error, width = outputs - targets, outputs.shape[-1]
    return float(np.vdot(error, error)) / width, error * (2 / width)


def cross_entropy(logits: Array, targets: Array) -> tuple[float, Array]:
    """For each row, -Σ y log softmax(logits)."""
    shifted = logits - logits.max(-1, keepdims=True)
    odds = np.exp(shifted)
    total = odds.sum(-1, keepdims=True)
    loss = -np.vdot(targets, shifted - np.log(total))
    return float(loss), odds * (targets.sum(-1, keepdims=True) / total) - targets
