"""From the words that chips report to each probe's output."""

import math

import numpy as np

from meshd.programs.kit.weights import Array

from . import form
from .wiring import Wiring


class Readout:
    """Its filter's state carries over from one read to the next."""

    def __init__(self, probe: form.Probe, words: slice) -> None:
        self.probe = probe
        self.words = words
        self._weights = None if probe.weights is None else np.array(probe.weights)
        self._state: Array | float = 0.0

    def read(self, rows: Array) -> Array:
        """Row by row, so that the bits do not depend on how many steps are read at a time."""
        values, weights = rows[:, self.words], self._weights
        if weights is not None:
            values = np.array([row @ weights for row in values]).reshape(-1, weights.shape[1])
        if self.probe.filter:
            kept, values = math.exp(-1 / self.probe.filter), values.astype(float)
            for row in values:
                row[:] = self._state = kept * self._state + (1 - kept) * row
        return values


def readouts(wiring: Wiring) -> dict[str, Readout]:
    made, start = {}, 0
    for probe in wiring.network.probes:
        size = len(wiring.neurons[wiring.cores[probe.block]])
        made[probe.name] = Readout(probe, slice(start, start := start + size))
    return made


def probed_words(wiring: Wiring) -> int:
    return max((readout.words.stop for readout in readouts(wiring).values()), default=0)
