"""Three updates beside Samsung's onert, which is given the same network as a circle file."""

from contextlib import chdir
from importlib import import_module

import numpy as np
import onnx
import pytest
from onnx import helper

from meshd.programs.fit import Session
from meshd.programs.fit.model import Model

pytestmark = pytest.mark.learn

BATCH, INPUTS, HIDDEN, OUTPUTS = 8, 6, 5, 3
RATE = 0.01
NAMES = ["output.0.weight", "output.0.bias", "output.1.weight", "output.1.bias"]


def schema(name):
    return import_module(f"circle_schema.v0_9.circle.{name}")


def table(kind, **fields):
    made = getattr(schema(kind), f"{kind}T")()
    vars(made).update(fields)
    return made


def enum(kind, member):
    return getattr(getattr(schema(kind), kind), member)


def write_circle(path, weights, softmax):
    """Tensors 0 to 3 are the weights, and the rest the input and each operator's output.

    onert wants a batch of 1 here, and widens it itself.
    """
    buffers = [table("Buffer", data=np.frombuffer(w.T.tobytes(), np.uint8)) for w in weights]
    shapes = [w.T.shape for w in weights]
    shapes += [(1, width) for width in (INPUTS, HIDDEN, OUTPUTS, OUTPUTS)[: 3 + softmax]]
    tensors = [
        table("Tensor", name=f"t{at}", shape=shape, buffer=at + 1 if at < 4 else 0)
        for at, shape in enumerate(shapes)
    ]

    def operator(code, inputs, output, kind, **options):
        return table(
            "Operator", opcodeIndex=code, inputs=inputs, outputs=[output],
            builtinOptionsType=enum("BuiltinOptions", kind), builtinOptions=table(kind, **options),
        )  # fmt: skip

    relu = enum("ActivationFunctionType", "RELU")
    operators = [
        operator(0, [4, 0, 1], 5, "FullyConnectedOptions", fusedActivationFunction=relu),
        operator(0, [5, 2, 3], 6, "FullyConnectedOptions"),
        operator(1, [6], 7, "SoftmaxOptions", beta=1.0),
    ][: 2 + softmax]
    codes = [
        table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)
        for code in (enum("BuiltinOperator", name) for name in ("FULLY_CONNECTED", "SOFTMAX"))
    ]
    graph = table(
        "SubGraph", tensors=tensors, inputs=[4], outputs=[6 + softmax], operators=operators
    )
    model = table(
        "Model", subgraphs=[graph], buffers=[table("Buffer"), *buffers], operatorCodes=codes
    )
    builder = import_module("flatbuffers").Builder()
    builder.Finish(model.Pack(builder), b"CIR0")
    path.write_bytes(builder.Output())


def train_onert(path, batches, loss, reduction, optimizer, trainable_ops):
    api = import_module("onert.native.libnnfw_api_pybind")
    session = api.experimental.nnfw_session(str(path), "train")
    info = session.train_get_traininfo()
    info.learning_rate, info.batch_size, info.num_of_trainable_ops = RATE, BATCH, trainable_ops
    losses = {
        "mse": api.loss.MEAN_SQUARED_ERROR,
        "cross_entropy": api.loss.CATEGORICAL_CROSSENTROPY,
    }
    info.loss_info.loss = losses[loss]
    info.loss_info.reduction_type = getattr(api.loss_reduction, reduction.upper())
    info.opt = getattr(api.optimizer, optimizer.upper())
    session.train_set_traininfo(info)
    session.train_prepare()
    for x, y in batches:
        session.train_set_input(0, x)
        session.train_set_expected(0, y)
        session.train(True)
    # onert 0.1.0 reads this name after freeing it. One of under 16 bytes is not on the heap.
    with chdir(path.parent):
        session.train_export_circle("out.circle")
    model = schema("Model").Model.GetRootAs(path.with_name("out.circle").read_bytes())
    return [model.Buffers(at).DataAsNumpy().view(np.float32) for at in range(1, 5)]


@pytest.mark.parametrize("trainable_ops", [-1, 2])
@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
def test_the_weights_follow_onerts(tmp_path, loss, reduction, optimizer, softmax, trainable_ops):
    pytest.importorskip("onert")
    pytest.importorskip("circle_schema")
    rng, path = np.random.default_rng(0), tmp_path / "model.onnx"
    model = Model.new([INPUTS, HIDDEN, OUTPUTS], rng)
    model.save(path, {}, {})
    if softmax:
        proto = onnx.load(path)
        proto.graph.node.append(helper.make_node("Softmax", ["output"], ["p"]))
        proto.graph.output[0].name = "p"
        onnx.save(proto, path)
    write_circle(
        circle := tmp_path / "model.circle", [model.graph.weights[n] for n in NAMES], softmax
    )
    x = rng.standard_normal((3, BATCH, INPUTS), np.float32)
    y = np.eye(OUTPUTS, dtype=np.float32)[rng.integers(OUTPUTS, size=(3, BATCH))]
    batches, info = (
        list(zip(x, y, strict=True)),
        {"loss": loss, "reduction": reduction, "optimizer": optimizer},
    )

    session = Session()
    session.load(path)
    # onert's ReLU is part of the first layer, so without Softmax its last two operators are all.
    ours = -1 if trainable_ops == 2 and not softmax else trainable_ops
    session.set_info(**info, learning_rate=RATE, batch_size=BATCH, trainable_ops=ours)
    session.prepare()
    for batch in batches:
        session.train(*batch)
    session.export(path)

    theirs = train_onert(circle, batches, **info, trainable_ops=trainable_ops)
    trained = Model.load(path).graph.weights
    gap = max(abs(trained[n].T.ravel() - w).max() for n, w in zip(NAMES, theirs, strict=True))
    print(f"onert, {loss}, {reduction}, {optimizer}: {gap:.1e}")
    assert gap < 1e-5
