"""A NIR graph, quantised for the chip. A spike is a value of 1 that lasts one step."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import meshd
from meshd.programs.kit.extras import need
from meshd.programs.kit.weights import Array

from . import form
from .quantising import THRESHOLD, decay, decays, whole
from .wiring import CORE_AXONS

_NEURONS, _LINEAR = ("LIF", "CubaLIF"), ("Affine", "Linear")
_SUPPORTED = ("Input", "Output", *_LINEAR, *_NEURONS)


class _Signal(NamedTuple):
    """What reaches a node: each source's spikes times a matrix `[from][to]`, and a constant."""

    weights: dict[str, Array]
    bias: Array


def read_nir(path: Path, dt: float) -> tuple[form.Form, dict[str, float]]:
    need("spike", "nir")
    import nir  # type: ignore[import-untyped]

    try:
        graph = nir.read(path, type_check=False)
        nodes, edges = dict(graph.nodes), list(graph.edges)
    except Exception as error:  # h5py and nir raise a dozen kinds for a file that is no graph
        raise meshd.InputError(f"cannot read it as a NIR graph: {error!r}") from None
    converter = _Converter(nodes, edges, dt)
    return converter.convert(), converter.errors


class _Converter:
    def __init__(self, nodes: dict[str, Any], edges: list[tuple[str, str]], dt: float) -> None:
        self.errors = {"weights": 0.0, "time constants": 0.0}
        self._nodes, self._dt = nodes, dt
        self._kinds = {name: type(node).__name__ for name, node in nodes.items()}
        self._feeds: dict[str, list[str]] = defaultdict(list)
        for name, kind in self._kinds.items():
            if kind not in _SUPPORTED:
                raise meshd.InputError(
                    f"node {name!r} is a {kind}, and a chip runs only {', '.join(_SUPPORTED)}"
                )
        for source, target in edges:
            if source not in nodes or target not in nodes:
                raise meshd.InputError(f"the edge from {source!r} to {target!r} names no node")
            self._feeds[target].append(source)

    def convert(self) -> form.Form:
        network = form.Form([])
        for name, kind in self._kinds.items():
            if kind == "Input":
                network.inputs.append(form.Input(name, self._size(name)))
            elif kind in _NEURONS:
                block, *connections = self._neurons(name)
                network.blocks.append(block)
                network.connections += connections
            elif kind == "Output":
                network.probes.append(self._probe(name))
        return network

    def _size(self, name: str) -> int:
        """Of what a node takes in."""
        node, kind = self._nodes[name], self._kinds[name]
        if kind in _LINEAR and np.ndim(node.weight) != 2:
            raise meshd.InputError(f"node {name!r} has weights of shape {np.shape(node.weight)}")
        return int(np.prod(next(iter(node.input_type.values()))))

    def _into(self, name: str, path: tuple[str, ...] = ()) -> _Signal:
        if name in path:
            raise meshd.InputError(f"node {name!r} is in a loop that has no neurons")
        size = self._size(name)
        total = _Signal({}, np.zeros(size))
        for feed in self._feeds[name]:
            weights, bias = self._out_of(
                feed, (*path, name) if self._kinds[name] in _LINEAR else ()
            )
            if len(bias) != size:
                raise meshd.InputError(
                    f"node {feed!r} gives {len(bias)} values, and {name!r} takes {size}"
                )
            total.bias[:] += bias
            for source, matrix in weights.items():
                total.weights[source] = total.weights.get(source, 0) + matrix
        return total

    def _out_of(self, name: str, path: tuple[str, ...]) -> _Signal:
        if self._kinds[name] not in _LINEAR:
            if (size := self._size(name)) > CORE_AXONS:
                raise meshd.InputError(
                    f"node {name!r} has {size} values, past a core's {CORE_AXONS} axons"
                )
            return _Signal({name: np.eye(size)}, np.zeros(size))
        (weights, bias), node = self._into(name, path), self._nodes[name]
        matrix = np.asarray(node.weight, float).T
        own_bias = np.ravel(getattr(node, "bias", 0.0))
        if len(own_bias) not in (1, matrix.shape[1]):
            raise meshd.InputError(
                f"node {name!r} has {matrix.shape[1]} outputs and {len(own_bias)} biases"
            )
        return _Signal(
            {source: before @ matrix for source, before in weights.items()},
            bias @ matrix + own_bias,
        )

    def _neurons(self, name: str) -> Iterator[Any]:
        """The block, and then its connections. Voltages are counted from `v_reset`."""
        node, size, signal = self._nodes[name], self._size(name), self._into(name)

        def each(attribute: str, default: float = 0.0) -> Array:
            value = getattr(node, attribute, None)
            return np.broadcast_to(np.ravel(default if value is None else value), size).astype(
                float
            )

        tau_syn, tau_mem = each("tau_syn"), each("tau_mem") + each("tau")
        threshold = each("v_threshold") - each("v_reset")
        if not ((tau_mem > 0).all() and (tau_syn >= 0).all() and (threshold > 0).all()):
            raise meshd.InputError(
                f"node {name!r} needs time constants above 0, and v_threshold above v_reset"
            )
        lost_u, lost_v = decay(self._dt, tau_syn), decay(self._dt, tau_mem)
        gain = lost_v * each("r") * each("w_in", 1.0)
        weights = {source: matrix * gain * lost_u for source, matrix in signal.weights.items()}
        bias = gain * signal.bias + lost_v * (each("v_leak") - each("v_reset"))
        largest = sum((np.abs(it).sum(0) for it in weights.values()), np.abs(bias))  # if all spike
        scale = 1 / np.maximum(threshold / THRESHOLD, largest / (form.MAX_SUM - CORE_AXONS))

        chosen = decays(lost_u, lost_v)
        self._note("time constants", (np.add(chosen["decay_u"], 1) / 4096 - lost_u) / lost_u)
        self._note("time constants", (np.divide(chosen["decay_v"], 4096) - lost_v) / lost_v)
        yield form.Block(
            name, size, **chosen, threshold=whole(scale * threshold, f"{name!r}: v_threshold"),
            vmin=-form.VOLTAGE_BOUND, bias=whole(scale * bias, f"{name!r}: the bias"),
        )  # fmt: skip
        for source, matrix in weights.items():
            rounded = whole(exact := scale * matrix, f"the weights into {name!r}")
            self._note("weights", (rounded - exact) / (np.abs(exact).max() or 1))
            yield form.Connection(source, name, rounded)

    def _note(self, what: str, relative: Array) -> None:
        self.errors[what] = max(self.errors[what], float(np.abs(relative).max()))

    def _probe(self, name: str) -> form.Probe:
        weights, bias = self._into(name)
        if [self._kinds[source] in _NEURONS for source in weights] != [True] or bias.any():
            raise meshd.InputError(
                f"output {name!r} must read one node of neurons, directly or through weights "
                "without a bias"
            )
        ((block, matrix),) = weights.items()
        return form.Probe(
            name, block, "spiked", None if self._feeds[name] == [block] else matrix.tolist()
        )
