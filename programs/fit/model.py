"""ONNX files: loading one, making a new one, and saving one with other weights."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper

import meshd
from meshd.programs.kit.files import check_file_size, reading
from meshd.programs.kit.network import dense
from meshd.programs.kit.onnx_file import batch_of, build_onnx, onnx_nodes, save_onnx
from meshd.programs.kit.operators import Relu
from meshd.programs.kit.weights import Array, glorot

from . import from_pytorch, from_scikit_learn
from .encoding import Encoding
from .encoding_nodes import unwrap, wrap
from .graph import read_graph, refuse_other_operators

MAX_FILE_BYTES = 2**28
MAX_WEIGHTS = 2**25
MAX_NODES = 4096
MIN_OPSET = 7  # where broadcasting became numpy's

_INVALID = (
    DecodeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


class Model:
    """A network, and the `encoding` that stands between it and a table's raw rows."""

    def __init__(self, proto: onnx.ModelProto, encoding: Encoding | None = None) -> None:
        self._proto = proto
        self.graph = read_graph(proto)
        inputs, outputs = map(self.graph.width, (self.graph.source, self.graph.output))
        self.encoding = encoding or Encoding.plain(inputs)
        self.encoding.check(inputs, outputs)
        self.warnings: list[str] = []
        self.metadata = {entry.key: entry.value for entry in proto.metadata_props}

    @classmethod
    def load(cls, path: Path, *, restore: bool = True) -> "Model":
        """With `restore`, it gets back the parameters that PyTorch's exporters drop or merge."""
        try:
            with reading(path):
                proto = _read(path)
                encoding = unwrap(proto) or from_scikit_learn.adapt(proto)
                refuse_other_operators(proto.graph)
                if len(proto.graph.node) > MAX_NODES:
                    raise meshd.InputError(
                        f"it has over {MAX_NODES:,} operators, which is the limit"
                    )
                warnings = from_pytorch.restore(proto, _check_weights) if restore else []
                model = cls(proto, encoding)
                model.warnings = warnings
                return model
        except _INVALID as error:
            raise meshd.InputError(f"{path} is no valid ONNX model: {error}".strip()) from None

    @classmethod
    def new(cls, widths: Sequence[int], rng: np.random.Generator) -> "Model":
        """Dense layers with ReLU between them."""
        nodes, shapes = dense("output", "input", widths, Relu())
        _check_weights(sum(map(math.prod, shapes.values())))
        weights = {
            name: glorot(rng, shape) if len(shape) == 2 else np.zeros(shape)
            for name, shape in shapes.items()
        }
        source, output = batch_of("input", widths[:1]), batch_of("output", widths[-1:])
        return cls(build_onnx("fit", onnx_nodes(nodes), source, output, weights))

    def save(self, path: Path, trained: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        for tensor in proto.graph.initializer:
            if tensor.name in trained:
                tensor.CopyFrom(numpy_helper.from_array(trained[tensor.name], tensor.name))
        self._free_the_batch(proto.graph)
        proto.ir_version = max(proto.ir_version, 4)  # before which weights had to be inputs too
        note = wrap(proto, self.encoding)
        save_onnx(path, proto, {**self.metadata, **metadata, **note})

    def _free_the_batch(self, proto: onnx.GraphProto) -> None:
        shapes = self.graph.row_shapes
        for field in (proto.input, proto.output, proto.value_info):
            del field[:]
        proto.input.append(batch_of(self.graph.source, shapes[self.graph.source]))
        proto.output.append(batch_of(self.graph.output, shapes[self.graph.output]))

        stale = set()
        for node in proto.node:
            if node.op_type in ("Reshape", "Flatten") and node.output[0] in shapes:
                del node.attribute[:]  # the defaults keep the first axis
                if node.op_type == "Reshape":
                    stale.add(node.input[1])
                    node.input[1] = f"{node.output[0]}:shape"
                    shape = np.array([-1, *shapes[node.output[0]]], np.int64)
                    if all(tensor.name != node.input[1] for tensor in proto.initializer):
                        proto.initializer.append(numpy_helper.from_array(shape, node.input[1]))
        stale -= {name for node in proto.node for name in node.input}
        for tensor in [tensor for tensor in proto.initializer if tensor.name in stale]:
            proto.initializer.remove(tensor)
        for node in [node for node in proto.node if node.output[0] in stale]:
            proto.node.remove(node)


def _read(path: Path) -> onnx.ModelProto:
    check_file_size(path, MAX_FILE_BYTES, "use a smaller model")
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    if any(o.version < MIN_OPSET for o in proto.opset_import if o.domain in ("", "ai.onnx")):
        raise meshd.InputError(f"export it with opset {MIN_OPSET} or later")
    _check_weights(sum(math.prod(tensor.dims) for tensor in proto.graph.initializer))
    onnx.load_external_data_for_model(proto, str(path.parent))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def _check_weights(count: int) -> None:
    if count > MAX_WEIGHTS:
        raise meshd.InputError(
            f"the model has {count:,} weights, and the limit is {MAX_WEIGHTS:,}: use smaller layers"
        )
