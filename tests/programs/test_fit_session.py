import autograd
import autograd.numpy as anp
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import meshd
from meshd.programs.fit import Info, Session
from meshd.programs.fit.learner import Learner
from meshd.programs.fit.model import Model
from meshd.programs.fit.settings import choose_info
from meshd.programs.kit.weights import in_memory

node, rng = helper.make_node, np.random.default_rng(0)
X, Y = rng.standard_normal((5, 2, 3), np.float32), np.eye(3, dtype=np.float32)[[0, 2, 1, 1, 0]]
SHAPES = {"w1": (4, 6), "b1": (4,), "w2": (4, 4), "b2": (1, 4), "w3": (4, 3), "b3": (3,)}
WEIGHTS = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
NODES = [
    node("Constant", [], ["shape"], value_ints=[7, 3, 2]),
    node("Reshape", ["x", "shape"], ["a"]),
    node("Flatten", ["a"], ["b"]),
    node("Gemm", ["b", "w1", "b1"], ["c"], transB=1, alpha=0.5),
    node("Relu", ["c"], ["d"]),
    node("MatMul", ["d", "w2"], ["e"]),
    node("Add", ["b2", "e"], ["f"]),
    node("Tanh", ["f"], ["g"]),
    node("Sigmoid", ["c"], ["h"]),
    node("Add", ["g", "h"], ["i"]),
    node("Gemm", ["i", "w3", "b3"], ["logits"]),
]


def formula(w, softmax):
    c = 0.5 * X.reshape(5, 6) @ w["w1"].T + w["b1"]
    i = anp.tanh(anp.maximum(c, 0) @ w["w2"] + w["b2"]) + 1 / (1 + anp.exp(-c))
    logits = i @ w["w3"] + w["b3"]
    return anp.exp(logits) / anp.exp(logits).sum(1, keepdims=True) if softmax else logits


@pytest.fixture
def write(tmp_path):
    """A model with every operator, for batches of 7, that ends in `last`."""

    def write(last="Softmax", extra=(), metadata=(), weights=WEIGHTS, **attributes):
        graph = helper.make_graph(
            [*NODES, *extra, node(last, ["logits"], ["y"], **attributes)],
            "test",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [7, 2, 3])],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [7, 3])],
            [numpy_helper.from_array(value, name) for name, value in weights.items()],
        )
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        helper.set_model_props(model, dict(metadata))
        onnx.save(model, path := tmp_path / "in.onnx")
        return path

    return write


def prepared(path, **info):
    session = Session()
    session.load(path)
    session.set_info(**info)
    session.prepare()
    return session


def exported(session, folder):
    session.export(path := folder / "out.onnx")
    onnx.checker.check_model(path, full_check=True)
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def run(path, x):
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return runtime.run(None, {runtime.get_inputs()[0].name: x})[0]


@pytest.mark.parametrize("last", ["Softmax", "Identity"])
@pytest.mark.parametrize("reduction", ["sum", "sum_over_batch_size"])
@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
def test_an_update_follows_autograds_gradient(write, tmp_path, loss, reduction, last):
    def objective(w):
        y = formula(w, last == "Softmax" or loss == "cross_entropy")
        rows = ((y - Y) ** 2).mean(1) if loss == "mse" else -(Y * anp.log(y)).sum(1)
        return rows.sum() if reduction == "sum" else rows.mean()

    session = prepared(write(last), loss=loss, reduction=reduction, learning_rate=1)
    assert session.train(X, Y)
    assert session.loss() == pytest.approx(objective(WEIGHTS), rel=1e-5)
    after = exported(session, tmp_path)
    for name, gradient in autograd.grad(objective)(WEIGHTS).items():
        np.testing.assert_allclose(WEIGHTS[name] - after[name], gradient, atol=1e-5)


def test_onnxruntime_runs_an_export_on_any_batch(write, tmp_path):
    session = prepared(write(), learning_rate=0.1)
    session.train(X, Y)
    after = exported(session, tmp_path)
    np.testing.assert_allclose(run(tmp_path / "out.onnx", X), formula(after, True), atol=1e-6)
    assert exported(prepared(tmp_path / "out.onnx"), tmp_path).keys() == after.keys()


@pytest.mark.parametrize(("count", "trained"), [(2, "w3 b3"), (5, "w3 b3"), (6, "b2 w3 b3")])
def test_only_the_last_operators_are_trained_and_have_state(write, tmp_path, count, trained):
    session = prepared(write(), trainable_ops=count, optimizer="adam")
    session.train(X, Y)
    after = exported(session, tmp_path)
    assert [name for name in WEIGHTS if (after[name] != WEIGHTS[name]).any()] == trained.split()
    learner = Learner(Model.load(write()), session.get_info(), in_memory)
    assert learner.weights.size == sum(WEIGHTS[name].size for name in trained.split())


def test_weights_that_cannot_be_trained_are_reported(write):
    stray = {"extra": [node("Relu", ["lost"], ["z"])], "weights": WEIGHTS | {"lost": Y}}
    with pytest.warns(UserWarning, match="'lost' cannot reach the loss"):
        prepared(write(**stray))
    with pytest.warns(UserWarning, match="no weight is trained"):
        prepared(write(), trainable_ops=1).train(X, Y)


def test_the_info_comes_from_the_model_then_the_user_and_counts_updates(write, tmp_path):
    path = write(metadata={"learning_rate": "-1", "optimizer": "adam", "steps": "4", "by": "me"})
    with pytest.raises(meshd.InputError, match="'learning_rate' cannot be -1"):
        prepared(path)
    session = prepared(path, learning_rate=0.5)
    assert session.train(X, Y)
    assert not session.train(X, Y, update=False) and not session.train(X * np.inf, Y)
    assert session.get_info() == Info(learning_rate=0.5, optimizer="adam", steps=5)
    session.export(tmp_path / "out.onnx")
    assert prepared(tmp_path / "out.onnx").get_info() == session.get_info()

    metadata = Model.load(tmp_path / "out.onnx").metadata
    assert metadata["by"] == "me" and "epochs" not in metadata
    config = {"learning_rate": 0.001, "optimizer": "sgd"}
    assert choose_info(config, {"optimizer"}, metadata) == Info(learning_rate=0.5, steps=5)
    assert choose_info({"batch_size": 7}, set(), {}) == Info(batch_size=7)  # an edited manifest's


def test_a_call_out_of_order_says_which_is_due(write):
    def refused(due, call, *args):
        with pytest.raises(meshd.InputError, match=rf"{due}\(\) is due"):
            call(*args)

    session = Session()
    for call in (session.get_info, session.set_info, session.prepare, session.loss):
        refused("load", call)
    session.load(write())
    refused("prepare", session.train, X, Y)
    refused("prepare", session.export, "never.onnx")
    session.prepare()
    for call in (session.set_info, session.prepare, session.loss):
        refused("train", call)
    with pytest.raises(meshd.InputError, match=r"1 to 32 rows .* of 6 values"):
        session.train(Y, Y)


def test_a_model_that_cannot_be_trained_is_refused_with_the_cause(write, tmp_path):
    with pytest.raises(meshd.InputError, match="cannot train Elu"):
        Model.load(write("Elu"))
    with pytest.raises(meshd.InputError, match="Softmax that makes 'y': it mixes a batch's rows"):
        Model.load(write(axis=0))
    whole = write().read_bytes()
    for length in (0, 1, 100, len(whole) - 1):
        (path := tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(meshd.InputError, match="no valid ONNX model"):
            Model.load(path)


@pytest.mark.learn
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("free_batch", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_model_from_pytorch_is_tuned_as_pytorch_would(tmp_path, dynamo, free_batch):
    torch = pytest.importorskip("torch")
    if dynamo:
        pytest.importorskip("onnxscript")
    nn, x, path = torch.nn, torch.from_numpy(X), tmp_path / "torch.onnx"

    class View(nn.Module):
        def forward(self, x):
            return x.view(-1, 40)

    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(3, 20), View(), nn.ReLU(), nn.Linear(40, 40, bias=False), nn.Tanh(),
        nn.Flatten(), nn.Linear(40, 3),
    ).eval()  # fmt: skip
    free = {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    example = x[: 1 + free_batch]
    torch.onnx.export(
        net, (example,), path, input_names=["x"], dynamo=dynamo, **free if free_batch else {}
    )

    session = prepared(path, loss="cross_entropy", learning_rate=0.1)
    optimiser = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(3):
        session.train(X, Y)
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x), torch.from_numpy(Y)).backward()
        optimiser.step()
    (folder := tmp_path / "alone").mkdir()
    exported(session, folder)
    np.testing.assert_allclose(run(folder / "out.onnx", X), net(x).detach(), atol=1e-5)
