"""Gives a model back the parameters that PyTorch's exporters drop or merge.

That changes no output, but the file as it is would train as another model. The TorchScript exporter
keeps one of several equal parameters, and makes the others of it with Identity. The dynamo exporter
lets layers share it, and drops a bias of zeros, but notes on each node the parameters that it had.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from meshd.programs.kit.wording import listed

_NAMELESS = "onnx::"  # begins the name of a tensor that TorchScript made of a parameter
_CALL = "pkg.torch.onnx.fx_node"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"


def restore(model: onnx.ModelProto, check_weights: Callable[[int], None]) -> list[str]:
    """Changes `model`, and gives warnings of what the file does not tell."""
    if model.producer_name != "pytorch":
        return []
    graph = model.graph
    weights = _Weights(graph, check_weights)
    for node in list(graph.node):
        if _repeats_weight(node, weights.stored) and not node.output[0].startswith(_NAMELESS):
            weights.add(node.output[0], weights.stored[node.input[0]])
            graph.node.remove(node)

    signature = _property(graph, _SIGNATURE)
    parameters = dict(re.findall(r"^(\w+): PARAMETER target='(.*)'", signature, re.MULTILINE))
    if not parameters or not any(_property(node, _CALL) for node in graph.node):
        return _doubts(graph, weights.stored)

    owners: dict[str, str] = {}  # the parameter that each tensor stands for
    copies: dict[tuple[str, str], str] = {}  # by tensor and parameter
    _restore_biases(graph, weights)
    for node in graph.node:
        for at, parameter in _parameters_of(node, weights.stored):
            tensor = node.input[at]
            if owners.setdefault(tensor, parameter) != parameter:
                if (tensor, parameter) not in copies:
                    name = weights.unused(parameters.get(parameter, parameter))
                    weights.add(name, weights.stored[tensor])
                    copies[tensor, parameter], owners[name] = name, parameter
                node.input[at] = copies[tensor, parameter]
    tensors = list(owners.values())
    if lost := [name for parameter, name in parameters.items() if tensors.count(parameter) != 1]:
        return [
            f"the file has no one tensor for PyTorch's {listed(lost)}. If the exporter dropped, "
            "merged or split them, the model trains otherwise than in PyTorch"
        ]
    return []


class _Weights:
    def __init__(self, graph: onnx.GraphProto, check: Callable[[int], None]) -> None:
        self._graph, self._check = graph, check
        self.stored = {t.name: t for t in graph.initializer if t.data_type == t.FLOAT}
        self._count = sum(math.prod(tensor.dims) for tensor in graph.initializer)
        self._names = {name for node in graph.node for name in (*node.input, *node.output)}
        self._names.update(tensor.name for tensor in graph.initializer)

    def unused(self, name: str) -> str:
        while name in self._names:
            name += "'"
        self._names.add(name)
        return name

    def add(self, name: str, like: onnx.TensorProto) -> None:
        self._count += math.prod(like.dims)
        self._check(self._count)
        self.stored[name] = tensor = self._graph.initializer.add()
        tensor.CopyFrom(like)
        tensor.name = name


def _repeats_weight(node: onnx.NodeProto, stored: dict[str, onnx.TensorProto]) -> bool:
    return node.op_type == "Identity" and node.input[0] in stored


def _property(part: onnx.GraphProto | onnx.NodeProto, key: str) -> str:
    return next((entry.value for entry in part.metadata_props if entry.key == key), "")


def _arguments(node: onnx.NodeProto) -> tuple[bool, list[str]]:
    """Whether PyTorch's call was a linear layer, and the names of its arguments."""
    function, _, arguments = _property(node, _CALL).partition("(args = ")
    return "aten.linear." in function, re.findall(r"%(\w+)", arguments)


def _restore_biases(graph: onnx.GraphProto, weights: _Weights) -> None:
    calls_with_add = {_property(node, _CALL) for node in graph.node if node.op_type == "Add"}
    biases: dict[str, str] = {}
    for position, node in reversed(list(enumerate(graph.node))):
        linear, arguments = _arguments(node)
        if not linear or len(arguments) != 3 or not arguments[2].startswith("p_"):
            continue
        if node.op_type not in ("Gemm", "MatMul") or _property(node, _CALL) in calls_with_add:
            continue
        if any(node.input[2:]) or (weight := weights.stored.get(node.input[1])) is None:
            continue
        if arguments[2] not in biases:
            transposed = any(a.name == "transB" and a.i for a in node.attribute)
            zeros = np.zeros(weight.dims[0 if transposed else -1], np.float32)
            biases[arguments[2]] = weights.unused(arguments[2].removeprefix("p_"))
            weights.add(biases[arguments[2]], numpy_helper.from_array(zeros))
        if node.op_type == "Gemm":
            node.input[2:] = [biases[arguments[2]]]
        else:
            product = weights.unused(f"{node.output[0]}:product")
            add = helper.make_node("Add", [product, biases[arguments[2]]], node.output)
            add.metadata_props.extend(node.metadata_props)
            node.output[0] = product
            graph.node.insert(position + 1, add)


def _parameters_of(
    node: onnx.NodeProto, stored: dict[str, onnx.TensorProto]
) -> list[tuple[int, str]]:
    """Which of the node's inputs stand for which of PyTorch's parameters."""
    linear, arguments = _arguments(node)
    places = [at for at, name in enumerate(node.input) if name in stored]
    if linear:
        arguments = {"MatMul": arguments[1:2], "Add": arguments[2:]}.get(
            node.op_type, arguments[1:]
        )
    elif "aten.addmm." in _property(node, _CALL):
        arguments = arguments[1:] + arguments[:1]  # Gemm has the bias last
    names = [name for name in arguments if name.startswith("p_")]
    return list(zip(places, names, strict=True)) if len(places) == len(names) else []


def _doubts(graph: onnx.GraphProto, stored: dict[str, onnx.TensorProto]) -> list[str]:
    """For a file without the dynamo exporter's notes."""
    found = []
    if repeated := [node.input[0] for node in graph.node if _repeats_weight(node, stored)]:
        found.append(
            f"several layers share the weights {listed(repeated)}. If PyTorch's exporter merged "
            "equal ones, the model trains otherwise than in PyTorch: export it with dynamo=True"
        )
    makers = {node.output[0]: node for node in graph.node}
    weights_beside: dict[str, set[str]] = defaultdict(set)
    for node in graph.node:
        if node.op_type == "Gemm" and any(node.input[2:]):
            weights_beside[node.input[2]].add(node.input[1])
        elif node.op_type == "Add":
            for bias, other in (node.input, node.input[::-1]):
                if other in makers and makers[other].op_type == "MatMul":
                    weights_beside[bias].add(makers[other].input[1])
    if shared := [
        name for name, them in weights_beside.items() if len(them) > 1 and name in stored
    ]:
        found.append(
            f"several layers share the bias {listed(shared)}. If PyTorch's exporter merged equal "
            "ones, the model trains otherwise than in PyTorch: export it with unequal biases"
        )
    if bare := [n.output[0] for n in graph.node if n.op_type == "Gemm" and not any(n.input[2:])]:
        found.append(
            f"the layers that make {listed(bare)} have no bias. If PyTorch's exporter dropped one "
            "of zeros, the model trains otherwise than in PyTorch: export it with other values"
        )
    return found
