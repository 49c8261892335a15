"""One chip: the cores that were allocated to it, and its share of each step's round."""

import numpy as np

from meshd.programs.kit.weights import Allocate, Array

from .neurons import Neurons
from .probes import probed_words, readouts
from .synapses import Synapses
from .wiring import Wiring


class Report:
    """What a step's round carries. Each chip fills in its own neurons and leaves the others zero,
    so the sum over chips is the whole."""

    def __init__(self, wiring: Wiring) -> None:
        probed = probed_words(wiring)
        self.words = np.zeros(1 + probed + -(-wiring.neuron_count // 4), np.int32)
        self.overflows, self.probed = self.words[:1], self.words[1 : 1 + probed]
        self.spiked: Array = self.words[1 + probed :].view(wiring.spike_type)[: wiring.neuron_count]


def lines_of(spiked: Array) -> Array:
    """A neuron's line, once for each of its spikes."""
    lines = spiked.nonzero()[0]
    return lines if spiked.dtype == np.bool_ else lines.repeat(spiked[lines])


def count_spikes(spiked: Array) -> int:
    return int(np.count_nonzero(spiked) if spiked.dtype == np.bool_ else spiked.sum())


class Chip:
    def __init__(self, wiring: Wiring, cores: list[int], allocate: Allocate) -> None:
        places, start = {}, 0
        for core in cores:
            places[core] = slice(start, start := start + len(wiring.neurons[core]))
        nothing = np.empty(0, np.int64)
        self._numbers = np.concatenate([nothing, *(wiring.neurons[core] for core in cores)])
        parameters = {
            key: np.concatenate([nothing, *(wiring.parameters[core][key] for core in cores)])
            for key in wiring.parameters[0]
        }
        self._neurons = Neurons(parameters, allocate)
        bundles = {n: bundle for n, bundle in enumerate(wiring.bundles) if bundle.core in places}
        self.synapses = Synapses(bundles, places, wiring.line_count, allocate)

        self.report = Report(wiring)
        self._taps: list[tuple[Array, Array]] = []
        for readout in readouts(wiring).values():
            for core, words in readout.taps:
                if core not in places:
                    continue
                neurons = wiring.neurons[core]
                source = {
                    "current": self._neurons.current[places[core]],
                    "voltage": self._neurons.voltage[places[core]],
                    "spiked": self.report.spiked[neurons.start : neurons.stop],
                }[readout.probe.key]
                self._taps.append((source, self.report.probed[words]))

    def step(self, step: int, lines: Array) -> None:
        """Take the spikes that arrive, and write `report` afresh."""
        spiking, counts, overflows = self._neurons.step(step, self.synapses.deliver(lines))
        report = self.report
        report.words.fill(0)
        report.overflows[0] = overflows
        report.spiked[self._numbers[spiking]] = counts
        for source, words in self._taps:
            words[:] = source
