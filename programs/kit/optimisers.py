"""Updates of a vector of weights. Their own state is allocated beside it."""

import math
from abc import ABC, abstractmethod

import numpy as np

from meshd.programs.kit.weights import Allocate, Array


class Optimiser(ABC):
    def __init__(self, allocate: Allocate, weights: Array) -> None:
        self.weights = weights
        self.updates = allocate("updates", 1, np.int64)

    def update(self, gradient: Array, rate: float) -> bool:
        """False, with nothing changed, if the gradient is not finite or would overflow the
        optimiser's state. All members have the same gradient, so all skip alike."""
        if not (np.isfinite(gradient).all() and self._apply(gradient, rate)):
            return False
        self.updates += 1
        return True

    @abstractmethod
    def _apply(self, gradient: Array, rate: float) -> bool: ...


class Sgd(Optimiser):
    def _apply(self, gradient: Array, rate: float) -> bool:
        self.weights -= rate * gradient
        return True


class Adam(Optimiser):
    BETA1, BETA2 = 0.9, 0.999

    def __init__(self, allocate: Allocate, weights: Array, epsilon: float = 1e-7) -> None:
        super().__init__(allocate, weights)
        self._epsilon = epsilon
        self._m = allocate("adam.m", len(weights), weights.dtype)
        self._v = allocate("adam.v", len(weights), weights.dtype)

    def _apply(self, gradient: Array, rate: float) -> bool:
        m, v, t = self._m, self._v * self.BETA2, self.updates.item() + 1
        with np.errstate(over="ignore"):
            v += (1 - self.BETA2) * gradient * gradient
        if not np.isfinite(v).all():  # it would stay infinite, and its weight would never move
            return False
        self._v[:] = v
        m *= self.BETA1
        m += (1 - self.BETA1) * gradient
        rate *= math.sqrt(1 - self.BETA2**t) / (1 - self.BETA1**t)
        self.weights -= rate * m / (np.sqrt(v) + self._epsilon)
        return True
