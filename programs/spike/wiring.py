"""A network checked against the chip's limits, and numbered.

Neurons are numbered through all blocks. A spike travels on a *line*: each neuron has one, and after
those, each input has one for each of its connections, which is an axon that the host can address.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import meshd
from meshd.programs.kit.wording import there_are

from . import form

CORE_NEURONS = 1024
CORE_AXONS = 4096
CHIP_CORES = 128
HOST_CORES = 1024  # those that a message can name

_WORD = 2**30
_RANGES = {
    "decay_u": (0, 4095),
    "decay_v": (0, 4096),
    "threshold": (-_WORD, _WORD),
    "refractory": (0, _WORD),
    "vmin": (-_WORD, _WORD),
    "vmax": (-_WORD, _WORD),
    "bias": (-_WORD, _WORD),
}
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Bundle:
    """A connection's synapses. `pairs` has the sources and targets of a sparse one."""

    source: str
    core: int
    lines: range
    weights: Integers
    pairs: Integers | None
    learning: form.Learning | None
    first_axon: int | None  # for the host, if the source is an input


class Wiring:
    def __init__(self, network: form.Form) -> None:
        self.network = network
        if not network.blocks:
            raise meshd.InputError("the network has no blocks")
        _check_names("input or block", [part.name for part in network.inputs + network.blocks])
        _check_names("probe", [probe.name for probe in network.probes])
        self.cores = {block.name: core for core, block in enumerate(network.blocks)}
        self.inputs = {input.name: input for input in network.inputs}
        self.neurons: list[range] = []  # by core, as is the next
        self.parameters = [self._add_block(block) for block in network.blocks]
        self.neuron_count = self.line_count = self.neurons[-1].stop

        for input in network.inputs:
            _check_input(input)
        self._axons_in: Counter[str] = Counter()
        self._axons_out: Counter[str] = Counter()
        self.host_lines: dict[int, list[int]] = {}  # by core, for each axon
        self.bundles = [self._add_connection(connection) for connection in network.connections]
        self.learners = sorted({bundle.core for bundle in self.bundles if bundle.learning})
        for probe in network.probes:
            self._check_probe(probe)

    def block(self, name: str, whose: str) -> range:
        if name not in self.cores:
            raise meshd.InputError(f"{whose}: no block {name[:80]!r}; {there_are(self.cores)}")
        return self.neurons[self.cores[name]]

    def allocate(self, chips: int, allocator: str) -> list[int]:
        """Each core's chip."""
        cores = range(len(self.neurons))
        if allocator not in ("round_robin", "fill"):
            raise meshd.InputError(f"allocator must be 'round_robin' or 'fill', not {allocator!r}")
        if len(cores) > (room := chips * CHIP_CORES):
            raise meshd.InputError(
                f"block {self.network.blocks[room].name!r} finds no core: a chip has {CHIP_CORES} "
                f"cores, so {len(cores)} blocks need -n {math.ceil(len(cores) / CHIP_CORES)}"
            )
        return [core // CHIP_CORES if allocator == "fill" else core % chips for core in cores]

    def _add_block(self, block: form.Block) -> dict[str, Integers]:
        what = f"block {block.name!r}"
        if not 1 <= block.size <= CORE_NEURONS:
            raise meshd.InputError(
                f"{what} has {block.size} neurons, and a core holds 1 to {CORE_NEURONS}"
            )
        start = self.neurons[-1].stop if self.neurons else 0
        self.neurons.append(range(start, start + block.size))
        parameters = {}
        for key, bounds in _RANGES.items():
            value = getattr(block, key)
            values = value if isinstance(value, list) else [value] * block.size
            parameters[key] = _integers(values, (block.size,), bounds, f"{what}: {key}")
        if (parameters["vmin"] > parameters["vmax"]).any():
            raise meshd.InputError(f"{what}: vmin is above vmax")
        return parameters

    def _add_connection(self, connection: form.Connection) -> Bundle:
        source, target = connection.source, connection.target
        what = f"the connection from {source[:80]!r} to {target[:80]!r}"
        targets, core = self.block(target, what), self.cores[target]
        if input := self.inputs.get(source):
            lines = range(self.line_count, self.line_count + input.size)
        else:
            lines = self.block(source, what)

        shape, pairs = (len(lines), len(targets)), None
        if connection.sources is not None or connection.targets is not None:
            count = (len(connection.weights),)
            ends = zip(("sources", "targets"), shape, strict=True)
            pairs = np.stack([
                _integers(getattr(connection, key) or [], count, (0, size - 1), f"{what}: {key}")
                for key, size in ends
            ])  # fmt: skip
        weights = _integers(
            connection.weights,
            shape if pairs is None else count,
            (-_WORD, _WORD),
            f"{what}: weights",
        )
        axons = len(lines) if pairs is None or input else len(np.unique(pairs[0]))
        _use_axons(self._axons_in, target, axons, "input")
        first_axon = None
        if input:
            self.line_count = lines.stop
            first_axon = len(self.host_lines.setdefault(core, []))
            self.host_lines[core] += lines
        else:
            _use_axons(self._axons_out, source, axons, "output")

        if learning := connection.learning:
            if pairs is not None or len(targets) % 2 or core >= HOST_CORES:
                raise meshd.InputError(
                    f"{what} learns, so it must be dense, and end in one of the first {HOST_CORES} "
                    "blocks, with an on and an off neuron for each dimension"
                )
            if not (0 <= learning.rate < _WORD and 1 <= learning.decay <= 4096):
                raise meshd.InputError(
                    f"{what}: learning needs a rate from 0, and a decay of 1 to 4096"
                )
        return Bundle(source, core, lines, weights, pairs, learning, first_axon)

    def _check_probe(self, probe: form.Probe) -> None:
        what = f"probe {probe.name!r}"
        size = len(self.block(probe.block, what))
        if probe.key not in ("current", "voltage", "spiked"):
            raise meshd.InputError(f"{what} reads current, voltage or spiked, not {probe.key!r}")
        rows = probe.weights
        if rows is not None and (len(rows) != size or len(_shape(rows)) != 2 or not rows[0]):
            raise meshd.InputError(
                f"{what}: weights need equal rows, one for each of {size} neurons"
            )
        if not 0 <= probe.filter < math.inf:
            raise meshd.InputError(f"{what}: the filter's time constant cannot be {probe.filter}")


def _check_names(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1 or not 0 < len(name) <= 200 or not name.isprintable():
            raise meshd.InputError(
                f"each {kind} needs a name of its own, of 1 to 200 characters: {name[:80]!r}"
            )


def _check_input(input: form.Input) -> None:
    if not 1 <= input.size <= CORE_AXONS:
        raise meshd.InputError(
            f"input {input.name!r} has size {input.size}, and a core has {CORE_AXONS} axons"
        )
    for spike in input.spikes:
        if len(spike) != 2 or not (1 <= spike[0] < 2**62 and 0 <= spike[1] < input.size):
            raise meshd.InputError(
                f"input {input.name!r} has the spike {list(spike)}; a spike is a step from 1, and "
                f"an index from 0 to {input.size - 1}"
            )


def _use_axons(used: Counter[str], block: str, count: int, way: str) -> None:
    used[block] += count
    if used[block] > CORE_AXONS:
        raise meshd.InputError(
            f"block {block!r} needs {used[block]} {way} axons, and a core has {CORE_AXONS}"
        )


def _shape(values: list[Any]) -> tuple[int, ...]:
    """Empty if the rows are of different lengths."""
    try:
        return np.shape(values)
    except ValueError:
        return ()


def _integers(values: Any, shape: tuple[int, ...], bounds: tuple[int, int], what: str) -> Integers:
    try:
        array = np.array(values)
    except ValueError:
        raise meshd.InputError(f"{what} must have the shape {shape}, and has uneven rows") from None
    if array.shape != shape:
        raise meshd.InputError(f"{what} must have the shape {shape}, not {array.shape}")
    if (outside := array[(array < bounds[0]) | (array > bounds[1])]).size:
        raise meshd.InputError(f"{what} must be from {bounds[0]} to {bounds[1]}, not {outside[0]}")
    return array.astype(np.int64)
