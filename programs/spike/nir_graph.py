"""A NIR graph reduced to inputs, neurons and outputs, with one matrix between any two of them."""

import math
from collections import defaultdict, deque
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

import meshd
from meshd.programs.kit.weights import Array, Shape

from .nir_file import Edge, Node, about
from .nir_layers import LAYERS, Layer, check_node_size
from .nir_neurons import NEURONS, neuron_shape
from .sparse import Sparse

_SUPPORTED = ("Input", "Output", *LAYERS, *NEURONS)


class Signal(NamedTuple):
    """What reaches a node: each source's values times a matrix, and a constant."""

    weights: dict[str, Sparse]
    bias: Array


class Graph:
    def __init__(self, nodes: dict[str, Node], edges: list[Edge]) -> None:
        for name, node in nodes.items():
            if node.kind not in _SUPPORTED:
                kinds = ", ".join(kind for kind in _SUPPORTED if kind != "Identity")
                raise meshd.InputError(
                    f"node {name!r} is a {node.kind}, and a chip runs only {kinds}"
                )
        self.nodes = nodes
        self._feeds: dict[str, list[str]] = {name: [] for name in nodes}
        self._readers: dict[str, list[str]] = defaultdict(list)
        for source, target in edges:
            self._feeds[target].append(source)
            self._readers[source].append(target)
        self.inputs = [it for it in self._of_kind("Input") if not self._feeds[it]]
        self.neurons, self.outputs = self._of_kind(*NEURONS), self._of_kind("Output")

        self.batch, self._given, self._layers = self._fit_shapes()
        self._as_is = {
            name: Sparse.diagonal(np.ones(self.size(name))) for name in self.inputs + self.neurons
        }
        self._out_of = {
            name: Signal({name: matrix}, np.zeros(self.size(name)))
            for name, matrix in self._as_is.items()
        }
        for name in self._stateless_in_order():
            with about(name):
                self._out_of[name] = _through(self._layers[name], self._sum_into(name))
        self.into = {name: self._sum_into(name) for name in self.neurons + self.outputs}

    def shape(self, name: str) -> Shape:
        return self._layers[name].shape

    def size(self, name: str) -> int:
        return math.prod(self.shape(name))

    def reads_directly(self, name: str, source: str) -> bool:
        return self.into[name].weights[source] is self._as_is[source]

    def depths(self) -> dict[str, int]:
        """The steps that a spike needs, by the shortest way, from an input to each node."""
        depths = dict.fromkeys(self.inputs, 0)
        reached = deque(self.inputs)
        while reached:
            source = reached.popleft()
            for name in self.neurons:
                if name not in depths and source in self.into[name].weights:
                    depths[name] = depths[source] + 1
                    reached.append(name)
        return dict.fromkeys(self.neurons, 1) | depths

    def _of_kind(self, *kinds: str) -> list[str]:
        return [name for name, node in self.nodes.items() if node.kind in kinds]

    def _fit_shapes(self) -> tuple[Shape, dict[str, Shape], dict[str, Layer]]:
        """Exporters leave their sample's axes of batch and time at the front of each Input and
        Output. Leave out as few as makes the graph fit, and return those too."""
        declared = {}
        for name in self.inputs + self.outputs:
            with about(name):
                declared[name] = self.nodes[name].counts("shape")
        shapes = [declared[name] for name in self.inputs] or [()]
        refusals = []
        for count in range(max(1, min(map(len, shapes))) if self.outputs else 1):
            batch = shapes[0][:count]
            try:
                given, layers = self._follow({it: declared[it][count:] for it in self.inputs})
                for name in self.outputs:
                    if math.prod(declared[name]) != math.prod(batch + given[name]):
                        raise meshd.InputError(
                            f"output {name!r} takes the shape {declared[name]}, and is given the "
                            f"shape {given[name]}"
                        )
            except meshd.InputError as refusal:
                refusals.append(refusal)
            else:
                return batch, given, layers
        raise refusals[0]

    def _follow(self, inputs: dict[str, Shape]) -> tuple[dict[str, Shape], dict[str, Layer]]:
        """The shape that each node is given, and what it makes of that."""
        given: dict[str, Shape] = {}
        layers: dict[str, Layer] = {}
        # What no input reaches may still run, on its biases. Its parameters give its shape.
        for first in self.inputs + self._of_kind("Affine", "Linear") + self.neurons:
            reached = deque([(first, inputs.get(first))])
            while reached:
                name, shape = reached.popleft()
                if name in layers:
                    continue
                with about(name):
                    given[name] = _own_shape(self.nodes[name]) if shape is None else shape
                    layers[name] = _layer(self.nodes[name], given[name])
                    check_node_size(layers[name].shape)
                reached += ((reader, layers[name].shape) for reader in self._readers[name])
        for name, feeds in self._feeds.items():
            if name not in layers:
                raise meshd.InputError(f"no input or neuron leads to node {name!r}")
            for feed in filter(layers.__contains__, feeds):
                gives, takes = math.prod(layers[feed].shape), math.prod(given[name])
                if gives != takes:
                    raise meshd.InputError(
                        f"node {feed!r} gives {gives} values, and {name!r} takes {takes}"
                    )
        return given, layers

    def _stateless_in_order(self) -> list[str]:
        feeds = {name: it for name, it in self._feeds.items() if name not in self._as_is}
        try:
            return [name for name in TopologicalSorter(feeds).static_order() if name in feeds]
        except CycleError as cycle:
            raise meshd.InputError(
                f"node {cycle.args[1][0]!r} is in a loop that has no neurons"
            ) from None

    def _sum_into(self, name: str) -> Signal:
        total = Signal({}, np.zeros(math.prod(self._given[name])))
        for weights, bias in map(self._out_of.__getitem__, self._feeds[name]):
            total.bias[:] += bias
            for source, matrix in weights.items():
                earlier = total.weights.get(source)
                total.weights[source] = earlier.plus(matrix) if earlier else matrix
        return total


def _own_shape(node: Node) -> Shape:
    return neuron_shape(node, None) if node.kind in NEURONS else node.numbers("weight").shape[-1:]


def _layer(node: Node, given: Shape) -> Layer:
    if node.kind in LAYERS:
        return LAYERS[node.kind](node, given)
    return Layer(neuron_shape(node, given) if node.kind in NEURONS else given)


def _through(layer: Layer, signal: Signal) -> Signal:
    if (matrix := layer.matrix) is None:
        return signal
    return Signal(
        {source: before.then(matrix) for source, before in signal.weights.items()},
        matrix.apply(signal.bias) + layer.bias,
    )
