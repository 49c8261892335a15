"""ONNX models of float32, with one input, one output and a free batch dimension."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from meshd.programs.kit.files import writing
from meshd.programs.kit.network import Node

OPSET, IR_VERSION = 13, 7  # old enough for any runtime in use

OnnxNode = tuple[str, Sequence[str], str]  # an operator's name, its inputs and its output


def onnx_nodes(nodes: Iterable[Node]) -> list[OnnxNode]:
    """For operators whose attributes are all ONNX's defaults."""
    return [(type(operator).__name__, inputs, output) for operator, inputs, output in nodes]


def batch_of(name: str, row_shape: Sequence[int], meaning: str = "") -> onnx.ValueInfoProto:
    shape: list[str | int] = ["batch", *row_shape]
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape, meaning)


def build_onnx(
    name: str, nodes: Iterable[OnnxNode], source: onnx.ValueInfoProto, output: onnx.ValueInfoProto,
    tensors: Mapping[str, ArrayLike],
) -> onnx.ModelProto:  # fmt: skip
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, [made]) for operator, inputs, made in nodes],
        name,
        [source],
        [output],
        [numpy_helper.from_array(np.array(x, np.float32), key) for key, x in tensors.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=opsets, producer_name="meshd"
    )


def save_onnx(path: Path, model: onnx.ModelProto, metadata: Mapping[str, str]) -> None:
    helper.set_model_props(model, dict(metadata))
    with writing(path) as file:
        file.write(model.SerializeToString())
