"""Each field's relative L2 error, from sums that can be taken a shard at a time."""

import math

import numpy as np

from meshd.programs.kit.weights import Array

from .grids import FIELDS

SUMS_SHAPE = (2, len(FIELDS))


def squared_sums(prediction: Array, truth: Array) -> Array:
    """Of the error and of the truth, wherever that is known."""
    both = np.where(np.isnan(truth), 0, [prediction - truth, truth]).astype(np.float64)
    return np.einsum("spf,spf->sf", both, both)


def relative_errors(sums: Array) -> dict[str, float]:
    """A field that is unknown or zero throughout has none."""
    return {
        name: math.sqrt(error / truth)
        for name, error, truth in zip(FIELDS, *sums.tolist(), strict=True)
        if truth > 0
    }
