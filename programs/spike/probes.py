"""From the words that chips report to each probe's output."""

import math

import numpy as np

from meshd.programs.kit.weights import Array

from . import form
from .wiring import Wiring


class Readout:
    """Its filter's state carries over from one read to the next."""

    def __init__(self, probe: form.Probe, taps: list[tuple[int, slice]]) -> None:
        """`taps` has each block's core, and its place among the reported words."""
        self.probe, self.taps = probe, taps
        self.words = slice(taps[0][1].start, taps[-1][1].stop)
        self._neurons, self._scale, self._weights, self._offset = (
            None if it is None else np.array(it)
            for it in (probe.neurons, probe.scale, probe.weights, probe.offset)
        )
        self._state: Array | float = 0.0

    def read(self, rows: Array) -> Array:
        """Row by row, so that the bits do not depend on how many steps are read at a time."""
        values, weights = rows[:, self.words], self._weights
        if self._neurons is not None:
            values = values.take(self._neurons, 1)
        if self._scale is not None:
            values = values * self._scale
        if weights is not None:
            values = np.array([row @ weights for row in values]).reshape(-1, weights.shape[1])
        if self._offset is not None:
            values = values + self._offset
        if self.probe.filter:
            kept, values = math.exp(-1 / self.probe.filter), values.astype(float)
            for row in values:
                row[:] = self._state = kept * self._state + (1 - kept) * row
        return values


def readouts(wiring: Wiring) -> dict[str, Readout]:
    made, start = {}, 0
    for probe in wiring.network.probes:
        taps = []
        for core in map(wiring.cores.__getitem__, probe.blocks):
            taps.append((core, slice(start, start := start + len(wiring.neurons[core]))))
        made[probe.name] = Readout(probe, taps)
    return made


def probed_words(wiring: Wiring) -> int:
    return max((readout.words.stop for readout in readouts(wiring).values()), default=0)
