"""The network sees coordinates in [-1, 1], and gives each field in deviations from its mean."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from meshd.programs.kit.weights import Array

from .flows import Flow

SPEED_POWERS = np.array([1, 1, 2, 2, 2, 2])  # pressure and stresses go as a speed squared
NEGLIGIBLE = 1e-5  # of a field's typical size


@dataclass(frozen=True)
class Scaling:
    centre: Array
    stretch: Array
    mean: Array
    deviation: Array

    @classmethod
    def of(cls, flow: Flow) -> Self:
        low, high = flow.points.min(0), flow.points.max(0)
        labels = np.ma.masked_invalid(flow.truth[flow.labelled].astype(np.float64))
        mean, deviation = labels.mean(0).filled(0), labels.std(0).filled(0)

        # Labels that are absent or constant, as on a wall, say nothing of a field's size.
        speed = np.hypot(*deviation[:2]) or np.hypot(*mean[:2]) or 1.0
        typical = speed**SPEED_POWERS
        deviation = np.where(deviation > NEGLIGIBLE * typical, deviation, typical)
        if flow.laminar:
            deviation[3:] = 0
        return cls((low + high) / 2, 2 / (high - low), *np.array([mean, deviation], np.float32))

    def inputs(self, points: Array) -> Array:
        return (points - self.centre) * self.stretch

    def fields(self, outputs: Array) -> Array:
        return outputs * self.deviation + self.mean
