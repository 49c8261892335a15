"""From time constants and real numbers to a chip's integers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import meshd
from meshd.programs.kit.weights import Array

THRESHOLD = 2**17  # leaves a weight room to be 16 thresholds, and a voltage 64


def decay(dt: float, tau_s: ArrayLike) -> Array:
    """The share of a quantity that is lost in one step."""
    with np.errstate(divide="ignore"):
        return -np.expm1(-dt / np.asarray(tau_s, float))


def whole(values: ArrayLike, what: str) -> Any:
    numbers = np.asarray(values, float)
    if not (np.abs(numbers) < 2**62).all():
        raise meshd.InputError(f"{what} must be finite, and of a size that a chip can hold")
    return np.rint(numbers).astype(np.int64).tolist()


def decays(lost_u: ArrayLike, lost_v: ArrayLike) -> dict[str, Any]:
    """A chip takes one 4096th more off the current than it is told to."""
    decay_u = np.maximum(4096 * np.asarray(lost_u) - 1, 0)
    return {
        "decay_u": whole(decay_u, "a time constant"),
        "decay_v": whole(4096 * np.asarray(lost_v), "a time constant"),
    }
