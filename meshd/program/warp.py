"""The warp sum, which adds in the order that a device's lanes do."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meshd.native import WARP_LANES, warp_sums


def warp_sum(lanes: ArrayLike) -> Any:
    """Sum a last axis of 32 lanes in float32: add the upper half to the lower until one is left."""
    lanes = np.asarray(lanes, np.float32, order="C")
    if lanes.shape[-1:] != (WARP_LANES,):
        raise ValueError(f"warp_sum needs a last axis of {WARP_LANES} lanes, not {lanes.shape}")
    sums = np.empty(lanes.shape[:-1], np.float32)
    warp_sums(lanes, sums)
    return sums[()]
