"""The model as ONNX, in the data's own units: `points[batch, 2]` to `fields[batch, 6]`."""

from pathlib import Path

from meshd.programs.kit.onnx_file import OnnxNode, batch_of, build_onnx, save_onnx
from meshd.programs.kit.weights import Array

from .grids import FIELDS
from .model import FlowModel


def save_model(path: Path, model: FlowModel) -> None:
    nodes: list[OnnxNode] = []
    tensors: dict[str, Array] = {}

    def then(operator: str, output: str, **constants: Array) -> None:
        own = {f"{output}.{name}": value for name, value in constants.items()}
        tensors.update(own)
        nodes.append((operator, [nodes[-1][-1] if nodes else "points", *own], output))

    then("Sub", "centred", centre=model.scaling.centre)
    then("Mul", "inputs", stretch=model.scaling.stretch)
    for index, (matrix, bias) in enumerate(model.layers()):
        if index:
            then("Tanh", f"tanh{index}")
        then("Gemm", f"dense{index}", weight=matrix, bias=bias)
    then("Mul", "scaled", deviation=model.scaling.deviation)
    then("Add", "fields", mean=model.scaling.mean)

    points = batch_of("points", [2], "x, y")
    fields = batch_of("fields", [len(FIELDS)], ", ".join(FIELDS))
    save_onnx(path, build_onnx("rans", nodes, points, fields, tensors), {})
