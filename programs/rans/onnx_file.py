"""The model as ONNX, in the data's own units: `points[n, 2]` to `fields[n, 6]`."""

from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from meshd.programs.kit.weights import Array

from .grids import FIELDS
from .model import FlowModel

OPSET, IR_VERSION = 13, 7  # old enough for any runtime in use


def as_onnx(model: FlowModel) -> ModelProto:
    nodes: list[NodeProto] = []
    tensors: list[TensorProto] = []

    def then(operator: str, output: str, **constants: Array) -> None:
        source = nodes[-1].output[0] if nodes else "points"
        own = [numpy_helper.from_array(v, f"{output}.{name}") for name, v in constants.items()]
        tensors.extend(own)
        nodes.append(helper.make_node(operator, [source, *(t.name for t in own)], [output]))

    then("Sub", "centred", centre=model.scaling.centre)
    then("Mul", "inputs", stretch=model.scaling.stretch)
    for index, (matrix, bias) in enumerate(model.layers()):
        if index:
            then("Tanh", f"tanh{index}")
        then("Gemm", f"dense{index}", weight=matrix, bias=bias)
    then("Mul", "scaled", deviation=model.scaling.deviation)
    then("Add", "fields", mean=model.scaling.mean)

    points = helper.make_tensor_value_info("points", TensorProto.FLOAT, ["n", 2], "x, y")
    fields = helper.make_tensor_value_info(
        "fields", TensorProto.FLOAT, ["n", len(FIELDS)], ", ".join(FIELDS)
    )
    return helper.make_model(
        helper.make_graph(nodes, "rans", [points], [fields], tensors),
        producer_name="meshd",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
