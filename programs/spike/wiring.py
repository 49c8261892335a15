"""A network checked against the chip's limits, and numbered.

Neurons are numbered through all blocks. A spike travels on a *line*: each neuron has one, and after
those, each input has one for each of its connections, which is an axon that the host can address.
An input that is wider than a core's axons has lines only where a sparse connection uses it.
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
from .form import MAX_WORD
from .neurons import RESETS

CORE_NEURONS = 1024
CORE_AXONS = 4096
CHIP_CORES = 128
HOST_CORES = 1024  # those that a message can name
MAX_INPUT_SIZE = 1 << 20

_RANGES = {
    "decay_u": (0, 4095),
    "decay_v": (0, 4096),
    "threshold": (-MAX_WORD, MAX_WORD),
    "refractory": (0, MAX_WORD),
    "vmin": (-MAX_WORD, MAX_WORD),
    "vmax": (-MAX_WORD, MAX_WORD),
    "bias": (-MAX_WORD, MAX_WORD),
    "bias_u": (-MAX_WORD, MAX_WORD),
    "start": (1, MAX_WORD),
    "initial_v": (-MAX_WORD, MAX_WORD),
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
    indices: Integers  # each line's place in the source, in rising order

    def find(self, indices: Integers) -> tuple[NDArray[np.bool_], Integers]:
        """Which of the source's `indices` have a line here, and those lines, counted from 0."""
        found = np.isin(indices, self.indices)
        return found, self.indices.searchsorted(indices[found])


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
        self.spike_type = np.uint8 if has_bursts(network) else np.bool_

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
        if block.reset != "zero" and (parameters["threshold"] < 1).any():
            raise meshd.InputError(f"{what}: the reset {block.reset!r} needs thresholds above 0")
        parameters["reset"] = np.full(block.size, RESETS.index(block.reset))
        return parameters

    def _add_connection(self, connection: form.Connection) -> Bundle:
        source, target = connection.source, connection.target
        what = f"the connection from {source[:80]!r} to {target[:80]!r}"
        targets, core = self.block(target, what), self.cores[target]
        if input := self.inputs.get(source):
            lines = range(self.line_count, self.line_count + input.size)
        elif source in self.cores:
            lines = self.neurons[self.cores[source]]
        else:
            known = there_are([*self.inputs, *self.cores])
            raise meshd.InputError(f"{what}: no input or block {source[:80]!r}; {known}")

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
            (-MAX_WORD, MAX_WORD),
            f"{what}: weights",
        )
        indices = np.arange(len(lines))
        if pairs is not None and input and input.size > CORE_AXONS:
            indices, pairs[0] = np.unique(pairs[0], return_inverse=True)
            lines = lines[: len(indices)]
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
            if not (0 <= learning.rate < MAX_WORD and 1 <= learning.decay <= 4096):
                raise meshd.InputError(
                    f"{what}: learning needs a rate from 0, and a decay of 1 to 4096"
                )
        return Bundle(source, core, lines, weights, pairs, learning, first_axon, indices)

    def _check_probe(self, probe: form.Probe) -> None:
        what = f"probe {probe.name!r}"
        size = sum(len(self.block(name, what)) for name in probe.blocks)
        if not size or probe.neurons == []:
            raise meshd.InputError(f"{what} reads no neurons")
        if probe.neurons is not None:
            _integers(probe.neurons, (len(probe.neurons),), (0, size - 1), f"{what}: neurons")
            size = len(probe.neurons)
        if probe.key not in ("current", "voltage", "spiked"):
            raise meshd.InputError(f"{what} reads current, voltage or spiked, not {probe.key!r}")
        rows = probe.weights
        if rows is not None and (len(rows) != size or len(_shape(rows)) != 2 or not rows[0]):
            raise meshd.InputError(
                f"{what}: weights need equal rows, one for each of {size} neurons"
            )
        for key, wanted in ("scale", size), ("offset", len(rows[0]) if rows else size):
            if (values := getattr(probe, key)) is not None and len(values) != wanted:
                raise meshd.InputError(f"{what}: {key} needs {wanted} numbers, not {len(values)}")
        if not 0 <= probe.filter < math.inf:
            raise meshd.InputError(f"{what}: the filter's time constant cannot be {probe.filter}")


def has_bursts(network: form.Form) -> bool:
    """Whether a neuron may spike more than once in a step."""
    return any(block.reset == "multispike" for block in network.blocks)


def _check_names(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1 or not 0 < len(name) <= 200 or not name.isprintable():
            raise meshd.InputError(
                f"each {kind} needs a name of its own, of 1 to 200 characters: {name[:80]!r}"
            )


def _check_input(input: form.Input) -> None:
    if not 1 <= input.size <= MAX_INPUT_SIZE:
        raise meshd.InputError(
            f"input {input.name!r} has size {input.size}, and the limit is 1 to {MAX_INPUT_SIZE:,}"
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
