"""An `Encoding` as ONNX operators around a network, so that the file takes raw rows.

A note in the metadata describes them, and `unwrap` takes them off again for further training.
"""

from typing import Any

import msgspec
import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

import meshd
from meshd.programs.kit.onnx_file import batch_of

from .encoding import Encoding

NOTE = "fit_encoding"
ML = "ai.onnx.ml"
MIN_OPSET = 9  # for IsNaN and Where. A network's own operators mean the same in 7, 8 and 9

_PREFIX = "fit:"
_FEATURES, _SCALED = f"{_PREFIX}features", f"{_PREFIX}scaled"  # the network's own ends


class _Note(msgspec.Struct):
    encoding: Encoding
    source: str
    source_shape: list[int]  # of a row
    output: str
    output_shape: list[int]


def wrap(model: onnx.ModelProto, encoding: Encoding) -> dict[str, str]:
    """Changes `model`, which has one input and one output, and gives the metadata to add."""
    if not encoding.changes_inputs and not encoding.target_scaling:
        return {}
    graph = model.graph
    source, output = graph.input[0], graph.output[0]
    note = _Note(encoding, source.name, _row_shape(source), output.name, _row_shape(output))
    _rename(graph, {note.source: _FEATURES, note.output: _SCALED})
    nodes = [*_before(note), *graph.node, *_after(note)]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)

    if numbers := len(encoding.number_columns):
        graph.input.append(batch_of(note.source, [numbers]))
    if texts := len(encoding.text_columns):
        name, shape = f"{note.source}_text", ("batch", texts)
        graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.STRING, shape))
        if all(entry.domain != ML for entry in model.opset_import):
            model.opset_import.append(helper.make_opsetid(ML, 1))
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = max(entry.version, MIN_OPSET)
    return {NOTE: msgspec.json.encode(note).decode()}


def unwrap(model: onnx.ModelProto) -> Encoding | None:
    """Leaves the bare network in `model`."""
    if not (entry := next((it for it in model.metadata_props if it.key == NOTE), None)):
        return None
    graph = model.graph
    ours = [node for node in graph.node if node.name.startswith(_PREFIX)]
    try:
        note = msgspec.json.decode(entry.value, type=_Note)
    except msgspec.DecodeError as error:
        raise meshd.InputError(f"its metadata {NOTE!r} is damaged: {error}") from None
    if ours != [*_before(note), *_after(note)]:
        raise meshd.InputError(
            "the operators that prepare its rows have been changed: use the file that fit wrote"
        )
    network = [node for node in graph.node if not node.name.startswith(_PREFIX)]
    del graph.node[:], graph.input[:]
    graph.node.extend(network)
    graph.input.append(batch_of(note.source, note.source_shape))
    _rename(graph, {_FEATURES: note.source, _SCALED: note.output})
    model.metadata_props.remove(entry)
    return note.encoding


class _Nodes(list[onnx.NodeProto]):
    def __init__(self, part: str) -> None:
        self._part = part

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = f"{_PREFIX}{self._part}.{len(self)}"
        self.append(helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))


def _before(note: _Note) -> list[onnx.NodeProto]:
    encoding, nodes, parts = note.encoding, _Nodes("before"), []
    if encoding.number_columns:
        x = note.source
        if encoding.fills is not None:
            x = nodes.add("Where", nodes.add("IsNaN", x), nodes.constant(encoding.fills), x)
        if scaling := encoding.scaling:
            x = nodes.add("Sub", x, nodes.constant(scaling.offsets))
            x = nodes.add("Mul", x, nodes.constant(scaling.factors))
        parts.append(x)
    for position, at in enumerate(encoding.text_columns):
        x = nodes.add("Gather", f"{note.source}_text", nodes.constant(position, np.int64), axis=1)
        # With `zeros`, other text counts as missing. Without, the runtime refuses it.
        categories, zeros = encoding.categories[at], int(encoding.fills is not None)
        parts.append(nodes.add("OneHotEncoder", x, domain=ML, cats_strings=categories, zeros=zeros))
    shape = nodes.constant([-1, *note.source_shape], np.int64)
    nodes.add("Reshape", nodes.add("Concat", *parts, axis=1), shape, output=_FEATURES)
    return nodes


def _after(note: _Note) -> list[onnx.NodeProto]:
    nodes = _Nodes("after")
    if scaling := note.encoding.target_scaling:
        factors, offsets = (
            nodes.constant(np.reshape(values, note.output_shape))
            for values in (scaling.factors, scaling.offsets)
        )
        nodes.add("Add", nodes.add("Div", _SCALED, factors), offsets, output=note.output)
    else:
        nodes.add("Identity", _SCALED, output=note.output)
    return nodes


def _row_shape(value: onnx.ValueInfoProto) -> list[int]:
    return [dimension.dim_value for dimension in value.type.tensor_type.shape.dim[1:]]


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
