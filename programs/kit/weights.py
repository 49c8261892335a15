"""Trainable tensors, side by side in one vector, so that an update is a few whole-array calls."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Allocate = Callable[[str, int | Shape, DTypeLike], Array]  # `ctx.array`, or `in_memory`


def in_memory(name: str, shape: int | Shape, dtype: DTypeLike) -> Array:
    return np.zeros(shape, dtype)


class Weights:
    def __init__(
        self, allocate: Allocate, shapes: Mapping[str, Shape], dtype: DTypeLike = np.float32
    ) -> None:
        self._shapes = dict(shapes)
        self.size = sum(map(math.prod, shapes.values()))
        self.vector = allocate("weights", self.size, dtype)
        self.tensors = self.split(self.vector)

    def split(self, vector: Array) -> dict[str, Array]:
        """Views of the start of any vector, such as a gradient, in the weights' shapes. A stack of
        vectors gives stacks."""
        tensors, start = {}, 0
        for name, shape in self._shapes.items():
            part = vector[..., start : (start := start + math.prod(shape))]
            tensors[name] = part.reshape(vector.shape[:-1] + shape)
        return tensors


def glorot(rng: np.random.Generator, shape: Shape) -> Array:
    bound = math.sqrt(6 / sum(shape))
    return rng.uniform(-bound, bound, shape)
