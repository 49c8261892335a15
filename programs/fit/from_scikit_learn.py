"""The network within what skl2onnx writes for an MLP, or for a pipeline that ends in one."""

import json
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from meshd.programs.kit.onnx_file import batch_of

from .encoding import Encoding, Scaling

_LABELLING = {"ArgMax", "ZipMap", "ArrayFeatureExtractor", "Reshape", "Cast", "Identity"}


def adapt(model: onnx.ModelProto) -> Encoding | None:
    """Changes `model`. Whatever is not recognised stays, to be refused by its operator's name."""
    graph = model.graph
    if model.producer_name != "skl2onnx" or len(graph.input) != 1 or not graph.node:
        return None
    stored = {tensor.name: tensor for tensor in graph.initializer}
    if len(graph.output) == 2:
        _keep_probabilities(model, stored)
    elif (last := graph.node[-1]).op_type == "Reshape":
        # A regressor stacks its outputs in one column, whatever their number.
        last.op_type = "Identity"
        del last.input[1:], last.attribute[:]
    used = {name for node in graph.node for name in node.input}
    for name in stored.keys() - used:
        graph.initializer.remove(stored[name])
    return _take_preparation(graph)


def _keep_probabilities(model: onnx.ModelProto, stored: dict[str, onnx.TensorProto]) -> None:
    """A classifier also picks a label. Its classes go into the metadata instead."""
    graph = model.graph
    kinds = [node.op_type for node in graph.node]
    if "ArgMax" not in kinds or "classes" not in stored:
        return
    end = kinds.index("ArgMax")
    if not _LABELLING.issuperset(kinds[end:]):
        return
    probabilities = graph.node[end].input[0]
    del graph.node[end:], graph.output[:]
    if kinds[:end][-3:] == ["Sigmoid", "Sub", "Concat"]:
        # 1 - sigmoid(z) and sigmoid(z) are the softmax of 0 and z, which a loss can fold in.
        z = graph.node[-3].input[0]
        pair, logits = f"{z}:pair", f"{z}:logits"
        del graph.node[-3:]
        zero_and_one = numpy_helper.from_array(np.array([[0, 1]], np.float32))
        graph.node.append(helper.make_node("Constant", [], [pair], value=zero_and_one))
        graph.node.append(helper.make_node("MatMul", [z, pair], [logits]))
        graph.node.append(helper.make_node("Softmax", [logits], [probabilities]))
    classes = numpy_helper.to_array(stored["classes"]).ravel().tolist()
    graph.node.append(helper.make_node("Identity", [probabilities], ["class_probabilities"]))
    graph.output.append(batch_of("class_probabilities", [len(classes)]))
    ours = {"classes": json.dumps(classes, ensure_ascii=False), "loss": "cross_entropy"}
    helper.set_model_props(model, ours | {it.key: it.value for it in model.metadata_props})


def _take_preparation(graph: onnx.GraphProto) -> Encoding | None:
    """A SimpleImputer and a StandardScaler at the start become the model's encoding."""
    source = graph.input[0]
    dimensions = source.type.tensor_type.shape.dim
    if len(dimensions) != 2:
        return None
    width, value = dimensions[1].dim_value, source.name
    fills, scaling = None, None

    def each(values: list[float]) -> list[float]:
        return np.broadcast_to(values, width).tolist()

    for node in graph.node:
        given: dict[str, Any] = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if list(node.input) != [value] or scaling:
            break
        if node.op_type == "Scaler":
            scaling = Scaling(each(given.get("offset", [0])), each(given.get("scale", [1])))
        elif node.op_type == "Imputer" and np.isnan(given.get("replaced_value_float", 0)):
            fills = fills or each(given.get("imputed_value_floats", [0]))
        else:
            break
        value = node.output[0]
        node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    return Encoding([[]] * width, fills, scaling) if fills or scaling else None
