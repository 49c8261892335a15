"""From an ONNX graph to the kit's nodes, for a batch of any length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import meshd
from meshd.programs.kit import operators as ops
from meshd.programs.kit.network import Node
from meshd.programs.kit.weights import Array, Shape

MAX_BATCH_VALUES = 2**28  # that one pass through the network holds

_PLAIN: dict[str, ops.Operator] = {
    "MatMul": ops.MatMul(),
    "Add": ops.Add(),
    "Relu": ops.Relu(),
    "Tanh": ops.Tanh(),
    "Sigmoid": ops.Sigmoid(),
    "Identity": ops.Reshape(),
}
OPERATORS = ("Gemm", *_PLAIN, "Softmax", "Flatten", "Reshape", "Cast")


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    source: str
    output: str
    weights: dict[str, Array]  # the initializers, which can be trained
    constants: dict[str, Array]  # from Constant nodes, which cannot
    row_shapes: dict[str, Shape]  # of each value that has the batch as its first axis

    def width(self, name: str) -> int:
        return math.prod(self.row_shapes[name])

    @property
    def max_rows(self) -> int:
        return MAX_BATCH_VALUES // sum(map(self.width, self.row_shapes))

    def last_node(self) -> Node | None:
        """The one that the model ends in, apart from changes of shape."""
        makers = {node.output: node for node in self.nodes}
        node = makers.get(self.output)
        while node and isinstance(node.operator, ops.Reshape):
            node = makers.get(node.inputs[0])
        return node

    @property
    def ends_in_activation(self) -> bool:
        node = self.last_node()
        return bool(node and not isinstance(node.operator, ops.Gemm | ops.MatMul | ops.Add))


def refuse_other_operators(graph: onnx.GraphProto) -> None:
    used = {
        f"{node.domain}.{node.op_type}".removeprefix("ai.onnx").lstrip(".") for node in graph.node
    }
    if others := sorted(used - {*OPERATORS, "Constant"}):
        hint = ". If PyTorch made it, export a fixed batch size" if "Shape" in others else ""
        raise meshd.InputError(
            f"fit cannot train {', '.join(others)}; its operators are {', '.join(OPERATORS)}{hint}"
        )


def read_graph(model: onnx.ModelProto) -> Graph:
    """`model` has passed ONNX's checker. Shapes are found by running it on zeros."""
    graph = model.graph
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    constants = {n.output[0]: _constant(n) for n in graph.node if n.op_type == "Constant"}
    source, shape = _source(graph, stored)
    values = {**stored, **constants, source: np.zeros(shape, np.float32)}
    row_shapes, nodes = {source: shape[1:]}, []

    for proto in graph.node:
        if proto.op_type == "Constant":
            continue
        names, output = tuple(filter(None, proto.input)), proto.output[0]
        try:
            operator = _operator(proto, [values[name] for name in names], opset)
            names = names[:1] if proto.op_type == "Reshape" else names
            nodes.append(Node(operator, names, output))
            values[output] = operator.forward([values[name] for name in names])
            if any(name in row_shapes for name in names):
                row_shapes[output] = values[output].shape[1:]
                _check_rows_stay_apart(nodes[-1], values, row_shapes)
        except (ValueError, IndexError) as error:
            raise meshd.InputError(f"the {proto.op_type} that makes {output!r}: {error}") from None

    output = graph.output[0].name
    if output not in row_shapes:
        raise meshd.InputError("its output does not depend on its input")
    return Graph(nodes, source, output, _floats(stored), _floats(constants), row_shapes)


def _floats(tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {name: tensor for name, tensor in tensors.items() if tensor.dtype == np.float32}


def _constant(node: onnx.NodeProto) -> Array:
    value = helper.get_attribute_value(node.attribute[0])
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.array(value, np.float32 if "float" in node.attribute[0].name else None)


def _source(graph: onnx.GraphProto, stored: Mapping[str, Array]) -> tuple[str, Shape]:
    """The input's name, and its shape for the batch that the model was made for."""
    inputs = [value for value in graph.input if value.name not in stored]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise meshd.InputError(
            f"it has {len(inputs)} inputs and {len(graph.output)} outputs; fit needs one of each"
        )
    tensor = inputs[0].type.tensor_type
    if tensor.elem_type != onnx.TensorProto.FLOAT:
        raise meshd.InputError("its input is not float32: export it in single precision")
    lengths = [dimension.dim_value for dimension in tensor.shape.dim]
    if len(lengths) < 2 or min(lengths[1:]) < 1:
        raise meshd.InputError("its input must have a batch axis, then axes of fixed length")
    shape = (lengths[0] if lengths[0] > 0 else 2, *lengths[1:])
    if math.prod(shape) > MAX_BATCH_VALUES:
        raise meshd.InputError(f"its input {shape} has over {MAX_BATCH_VALUES:,} values")
    return inputs[0].name, shape


def _operator(node: onnx.NodeProto, inputs: list[Array], opset: int) -> ops.Operator:
    given: dict[str, Any] = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    x = inputs[0]
    match node.op_type:
        case "Gemm":
            transposes = bool(given.get("transA")), bool(given.get("transB"))
            return ops.Gemm(given.get("alpha", 1.0), given.get("beta", 1.0), *transposes)
        case "Softmax":
            axis = given.get("axis", -1 if opset >= 13 else 1) % x.ndim
            if opset < 13 and axis != x.ndim - 1:
                raise ValueError("it spans several axes; export with opset 13 or later")
            return ops.Softmax(axis)
        case "Cast":
            if x.dtype != np.float32 or given["to"] != onnx.TensorProto.FLOAT:
                raise ValueError("fit takes a Cast only from float32 to float32")
            return ops.Reshape()
        case "Flatten":
            axis = given.get("axis", 1)
            return _reshape(x, [math.prod(x.shape[:axis]), -1])
        case "Reshape":
            return _reshape(x, [int(n) or x.shape[axis] for axis, n in enumerate(inputs[1])])
    return _PLAIN[node.op_type]


def _reshape(x: Array, lengths: list[int]) -> ops.Reshape:
    shape = x.reshape(lengths).shape
    if shape[:1] != x.shape[:1]:
        raise ValueError(f"it makes {shape} of {x.shape}, and must keep the first axis")
    return ops.Reshape(shape[1:])


def _check_rows_stay_apart(
    node: Node, values: Mapping[str, Array], row_shapes: Mapping[str, Shape]
) -> None:
    """Shards are right only if no row's result depends on another row, or on how many there are."""
    apart = node.operator != ops.Softmax(0)
    for rows in (2, 3):
        inputs = [
            np.zeros((rows, *row_shapes[name]), np.float32) if name in row_shapes else values[name]
            for name in node.inputs
        ]
        try:
            apart &= node.operator.forward(inputs).shape == (rows, *row_shapes[node.output])
        except ValueError:
            apart = False
    if not apart:
        raise ValueError("it mixes a batch's rows, or depends on their number")
