"""A NIR graph, quantised for the chip. A spike is a value of 1 that lasts one step."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed

from . import form
from .conventions import Conventions, Findings
from .nir_file import about, read_graph
from .nir_graph import Graph
from .nir_neurons import Dynamics, doubts, dynamics, step_length
from .quantising import THRESHOLD, decays, whole
from .sparse import Sparse
from .splitting import Parts, split
from .wiring import CORE_AXONS

_SUM_ROOM = form.MAX_SUM - CORE_AXONS  # rounding adds at most 1 for each axon
_BURST_ROOM = 4  # spikes from every source in one step
_HELD_STEPS = 4096  # of the largest input, that a neuron with no leak and no threshold adds up
_COARSE = 0.05  # a relative error in a time constant that is worth a warning


def read_nir(path: Path, conventions: Conventions) -> tuple[form.Form, Findings]:
    nodes, edges = read_graph(path)
    converter = _Converter(Graph(nodes, edges), conventions)
    converter.findings.warnings += [
        f"the edge from {source!r} to {target!r} is there {count} times, and each one counts"
        for (source, target), count in Counter(edges).items()
        if count > 1
    ]
    return converter.convert(), converter.findings


class _Converter:
    def __init__(self, graph: Graph, conventions: Conventions) -> None:
        self.findings = Findings({"weights": 0.0, "time constants": 0.0})
        self._graph, self._conventions = graph, conventions
        nodes = {name: graph.nodes[name] for name in graph.neurons}
        dt = step_length(nodes, conventions)
        self._dynamics = {
            name: dynamics(name, node, graph.shape(name), conventions, dt)
            for name, node in nodes.items()
        }
        # A library passes a spike through all layers in one step, and a chip through one. So to
        # follow a library, each layer starts a step after the one before.
        self._depths = graph.depths() if conventions.exporter else {}
        self._scales: dict[str, Array] = {}  # from each neuron's voltage to the chip's
        self._weights: dict[tuple[str, str], Sparse] = {}  # the chip's, by source and target

        self.findings.warnings += doubts(nodes, conventions)
        self.findings.input_shapes = [graph.shape(name) for name in graph.inputs]
        self.findings.notes.append(
            f"the graph runs with dt={conventions.dt:g}, rule={conventions.rule} and "
            f"reset={conventions.reset}, which a NIR file does not record"
        )
        if dt != conventions.dt:
            self.findings.notes.append(
                "Norse has multiplied the time constants by the dt of its `to_nir`, which is taken "
                f"to be {conventions.dt:g}"
            )
        if len(graph.inputs) > 1:
            self.findings.notes.append(f"the inputs are, in order, {listed(graph.inputs)}")
        if math.prod(graph.batch) > 1:
            self.findings.notes.append(
                f"the leading axes {graph.batch} of the input are taken for batch or time"
            )

    def convert(self) -> form.Form:
        graph = self._graph
        parameters = {name: self._quantise(name) for name in graph.neurons}
        parts = split({name: graph.shape(name) for name in graph.neurons}, self._weights)
        network = form.Form([], [form.Input(name, graph.size(name)) for name in graph.inputs])
        for name in sorted(graph.neurons, key=lambda name: self._depths.get(name, 0)):
            network.blocks += self._blocks(name, parameters[name], parts[name])
        for (source, target), matrix in self._weights.items():
            senders = parts.get(source) or Parts([np.arange(graph.size(source))])
            network.connections += _connections(source, senders, target, parts[target], matrix)
        network.probes += [self._probe(name, parts) for name in graph.outputs]
        return network

    def _quantise(self, name: str) -> dict[str, Array]:
        """Returns the node's parameters for each neuron, and keeps its scale and its weights."""
        neuron, signal = self._dynamics[name], self._graph.into[name]
        weights = {}
        for source, matrix in signal.weights.items():
            self._check_source(source, name)
            values = matrix.values * neuron.gain[matrix.targets] * neuron.share[matrix.targets]
            weights[source] = replace(matrix, values=values)
        bias, bias_u = neuron.gain * signal.bias + neuron.drift, np.zeros(len(signal.bias))
        if self._conventions.exporter:
            bias, bias_u = neuron.drift, neuron.gain * neuron.share * signal.bias
        largest = np.abs(bias) + np.abs(bias_u)  # if all sources spike
        for matrix in weights.values():
            largest += np.bincount(matrix.targets, np.abs(matrix.values), len(largest))
        self._scales[name] = scale = self._scale(neuron, largest)

        for source, matrix in weights.items():
            exact = scale[matrix.targets] * matrix.values
            rounded = np.array(whole(exact, f"the weights into {name!r}"), np.int64)
            self._note("weights", (rounded - exact) / (np.abs(exact).max(initial=0) or 1))
            kept = rounded != 0
            self._weights[source, name] = Sparse(
                matrix.shape, matrix.sources[kept], matrix.targets[kept], rounded[kept]
            )
        parameters = self._decays(name) | {
            "bias": scale * bias,
            "bias_u": scale * bias_u,
            "initial_v": scale * neuron.initial_v,
        }
        if neuron.threshold is not None:
            # Sinabs spikes on reaching the threshold, which a chip does only under `multispike`.
            conventions = self._conventions
            early = conventions.exporter == "sinabs" and conventions.reset != "multispike"
            parameters["threshold"] = scale * neuron.threshold - early
        return parameters

    def _check_source(self, source: str, target: str) -> None:
        if source in self._dynamics and self._dynamics[source].threshold is None:
            raise meshd.InputError(
                f"node {target!r} reads the voltage of the {self._graph.nodes[source].kind} node "
                f"{source!r}, and a chip passes on only spikes: only an Output can read a voltage"
            )
        if self._depths and source != target:
            late = self._depths[source] + 1 - self._depths[target]
            if late:
                self.findings.warnings.append(
                    f"the spikes of node {source!r} reach {target!r} {late} step{'s' * (late > 1)} "
                    "late, compared with its shortest way from the input; "
                    f"{self._conventions.exporter} may give other spikes"
                )

    def _scale(self, neuron: Dynamics, largest: Array) -> Array:
        """Leaves room for all of a neuron's sources to spike at once and, unless the conventions
        are plain, to keep on doing so."""
        conventions = self._conventions
        if conventions.reset == "multispike":
            largest = _BURST_ROOM * largest
        unit = largest / _SUM_ROOM  # the voltage that the chip's 1 stands for
        steady_u = largest / np.maximum(neuron.lost_u, 1 / 4096)
        if not conventions.is_plain or neuron.threshold is None:
            unit = np.maximum(unit, steady_u / (4 * _SUM_ROOM))
        if neuron.threshold is None:
            steady_v = steady_u / np.maximum(neuron.lost_v, 1 / _HELD_STEPS)
            unit = np.maximum(unit, steady_v / (form.MAX_WORD // 2))
            return np.divide(1, unit, out=np.ones_like(unit), where=unit > 0)
        unit = np.maximum(neuron.threshold / THRESHOLD, unit)
        if conventions.is_plain:
            return 1 / unit
        # A threshold that is a power of 2 keeps weights such as a half of it exact.
        _, exponent = np.frexp(neuron.threshold / unit)
        return np.ldexp(1 / neuron.threshold, exponent - 1)

    def _decays(self, name: str) -> dict[str, Array]:
        neuron = self._dynamics[name]
        chosen = {key: np.array(it) for key, it in decays(neuron.lost_u, neuron.lost_v).items()}
        got = np.concatenate([chosen["decay_u"] + 1, chosen["decay_v"]]) / 4096
        wanted = np.concatenate([neuron.lost_u, neuron.lost_v])
        relative = np.divide(got - wanted, wanted, out=np.zeros_like(got), where=wanted > 0)
        if (error := self._note("time constants", relative)) > _COARSE:
            self.findings.warnings.append(
                f"node {name!r} decays so little in a step that a chip, which counts in 4096ths, "
                f"is off by {error:.0%}: check dt, or set exporter"
            )
        return chosen

    def _note(self, what: str, relative: Array) -> float:
        error = float(np.abs(relative).max(initial=0))
        self.findings.errors[what] = max(self.findings.errors[what], error)
        return error

    def _blocks(self, name: str, parameters: dict[str, Array], parts: Parts) -> list[form.Block]:
        bound = form.VOLTAGE_BOUND if self._conventions.narrow_voltage else form.MAX_WORD
        common = {"vmin": -bound, "vmax": bound, "start": 1 + self._depths.get(name, 0)}
        reset = self._conventions.reset
        if "threshold" not in parameters:
            common["threshold"], reset = bound, "zero"
        elif reset == "zero" and self._conventions.exporter == "snntorch":
            # All of its neurons but Leaky also lose the input of the step after a spike.
            graph = self._graph
            is_leaky = graph.nodes[name].kind == "LIF" and name not in graph.into[name].weights
            common["refractory"] = 1 if is_leaky else 2
        blocks = []
        for block, members in zip(parts.names(name), parts.members, strict=True):
            own = {key: whole(it[members], f"{name!r}: {key}") for key, it in parameters.items()}
            own = {key: it[0] if len(set(it)) == 1 else it for key, it in own.items()}
            blocks.append(form.Block(block, len(members), reset=reset, **own | common))
        return blocks

    def _probe(self, name: str, all_parts: dict[str, Parts]) -> form.Probe:
        weights, offset = self._graph.into[name]
        if [source in all_parts for source in weights] != [True]:
            raise meshd.InputError(
                f"output {name!r} must read one node of neurons, directly or through weights"
            )
        ((source, matrix),) = weights.items()
        neuron, parts = self._dynamics[source], all_parts[source]
        probe = form.Probe(name, source, "spiked")
        if len(parts.sizes) > 1:
            probe.block, probe.neurons = parts.names(source), parts.order.tolist()
        if neuron.threshold is None:
            probe.key, probe.scale = "voltage", (1 / self._scales[source]).tolist()
            offset = offset + matrix.apply(neuron.origin)
        if not self._graph.reads_directly(name, source):
            with about(name):
                probe.weights = matrix.dense().tolist()
        if offset.any():
            probe.offset = offset.tolist()
        if lag := self._depths.get(source):
            self.findings.lag = max(self.findings.lag, lag)
            self.findings.notes.append(
                f"row {lag} of the probe {name!r} is {self._conventions.exporter}'s row 0"
            )
        return probe


def _connections(
    source: str, senders: Parts, target: str, receivers: Parts, matrix: Sparse
) -> Iterator[form.Connection]:
    """One for each pair of blocks that has weights."""
    sources, targets = senders.names(source), receivers.names(target)
    pairs = senders.block[matrix.sources] * len(targets) + receivers.block[matrix.targets]
    order = np.argsort(pairs, kind="stable")
    found, starts = np.unique(pairs[order], return_index=True)
    if not len(found) and len(sources) == len(targets) == 1:  # the host may still send to it
        yield form.Connection(source, target, [], [], [])
    for pair, chosen in zip(found.tolist(), np.split(order, starts)[1:], strict=True):
        sender, receiver = divmod(pair, len(targets))
        ends = sources[sender], targets[receiver]
        rows, columns = senders.sizes[sender], receivers.sizes[receiver]
        part = Sparse(
            (rows, columns), senders.place[matrix.sources[chosen]],
            receivers.place[matrix.targets[chosen]], matrix.values[chosen],
        )  # fmt: skip
        # A dense connection takes an axon for every source, with weights or without.
        if 3 * len(chosen) > rows * columns and len(np.unique(part.sources)) == rows:
            yield form.Connection(*ends, part.dense().tolist())
        else:
            yield form.Connection(
                *ends, part.values.tolist(), part.sources.tolist(), part.targets.tolist()
            )
