"""A graph of operators over named values, and the gradients of those that are trained."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from meshd.programs.kit.operators import Gemm, Operator
from meshd.programs.kit.weights import Array, Shape


class Node(NamedTuple):
    operator: Operator
    inputs: tuple[str, ...]
    output: str


def affecting(nodes: Sequence[Node], output: str) -> set[str]:
    """The names that `output` depends on, itself among them."""
    names = {output}
    for node in reversed(nodes):
        if node.output in names:
            names.update(node.inputs)
    return names


def dense(
    name: str, source: str, widths: Sequence[int], activation: Operator
) -> tuple[list[Node], dict[str, Shape]]:
    """Layers from the value `source` to the value `name`, and the shapes of their weights."""
    nodes: list[Node] = []
    shapes: dict[str, Shape] = {}
    for index, (fan_in, fan_out) in enumerate(pairwise(widths)):
        layer, last = f"{name}.{index}", index == len(widths) - 2
        own = {f"{layer}.weight": (fan_in, fan_out), f"{layer}.bias": (fan_out,)}
        shapes |= own
        nodes.append(Node(Gemm(), (source, *own), name if last else layer))
        if not last:
            nodes.append(Node(activation, (layer,), source := f"{layer}.active"))
    return nodes, shapes


class Network:
    def __init__(
        self, nodes: Sequence[Node], source: str, output: str, tensors: Mapping[str, Array],
        trained: Collection[str],
    ) -> None:  # fmt: skip
        """`nodes` are in an order that can be run. `tensors` are read in place, at each call."""
        self.source, self.output = source, output
        needed = affecting(nodes, output)
        self._nodes = [node for node in nodes if node.output in needed]
        self._tensors = {name: tensor for name, tensor in tensors.items() if name in needed}
        self._trained = [name for name in trained if name in needed]

        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self.takes_stacks = all(
            node.operator.takes_stacks(list(map(shapes.get, node.inputs))) for node in self._nodes
        )

        # A gradient is computed only along the paths from a trained tensor to the output.
        moving = set(self._trained)
        self._reverse: list[tuple[Node, list[tuple[int, str]]]] = []
        for node in self._nodes:
            if wanted := [
                (index, name) for index, name in enumerate(node.inputs) if name in moving
            ]:
                moving.add(node.output)
                self._reverse.insert(0, (node, wanted))

    def __call__(self, x: Array) -> Array:
        return self.forward(x)[self.output]

    def forward(self, x: Array) -> dict[str, Array]:
        """Every value by name, for `backward`."""
        values = {**self._tensors, self.source: x}
        for operator, inputs, output in self._nodes:
            values[output] = operator.forward([values[name] for name in inputs])
        return values

    def backward(self, values: Mapping[str, Array], dy: Array, into: Mapping[str, Array]) -> None:
        """Write each trained tensor's gradient, given the output's."""
        gradients = {self.output: dy}
        for (operator, names, output), wanted in self._reverse:
            dy, y, inputs = gradients[output], values[output], [values[name] for name in names]
            for index, name in wanted:
                part = operator.backward(index, dy, y, inputs)
                gradients[name] = gradients[name] + part if name in gradients else part
        for name in self._trained:
            into[name][...] = gradients[name]
