"""Models as real exporters wrote them. `test_fit_peers.py` runs the exporters themselves.

dynamo, torchscript: PyTorch 2.13's Linear(2, 2), Tanh, Linear(2, 2), with biases of zeros.
regressor: skl2onnx 1.20's MLPRegressor, which has learnt a + 2 b.
pipeline: its SimpleImputer, StandardScaler and MLPClassifier, with "oak" for a > 1000, else "ash".
"""

from pathlib import Path

import autograd
import autograd.numpy as anp
import numpy as np
import onnx
import onnxruntime
import pytest

import meshd
from meshd.programs.fit import Session
from meshd.programs.fit.model import Model
from support.tables import dataset, saved

EXPORTED = Path(__file__).parent / "exported"
X = np.random.default_rng(1).standard_normal((8, 2), np.float32)


def tuned(name, folder, x, y, steps):
    """The outputs for `x` of the exported model."""
    session = Session()
    session.load(EXPORTED / f"{name}.onnx")
    session.set_info(learning_rate=0.05)
    session.prepare()
    for _ in range(steps):
        session.train(x, y)
    session.export(path := folder / "out.onnx")
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return runtime.run(None, {runtime.get_inputs()[0].name: x})[0]


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_biases_of_zeros_are_each_trained(tmp_path, exporter):
    def network(w):
        return anp.tanh(X @ w[0].T + w[1]) @ w[2].T + w[3]

    stored = Model.load(EXPORTED / f"{exporter}.onnx", restore=False).graph.weights
    assert len(stored) < 4
    weights = [stored["0.weight"], np.zeros(2), stored["2.weight"], np.zeros(2)]
    for _ in range(3):
        gradients = autograd.grad(lambda w: anp.mean((network(w) - X**2) ** 2))(weights)
        weights = [w - 0.05 * gradient for w, gradient in zip(weights, gradients, strict=True)]
    np.testing.assert_allclose(tuned(exporter, tmp_path, X, X**2, 3), network(weights), atol=1e-6)


def test_a_dropped_bias_is_warned_of_once_the_exporters_notes_are_gone(tmp_path):
    model = onnx.load(EXPORTED / "dynamo.onnx")
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, path := tmp_path / "bare.onnx")
    (warning,) = Model.load(path).warnings
    assert "have no bias" in warning


def test_a_regressor_from_scikit_learn_keeps_what_it_knew_and_learns_more(tmp_path):
    y = X @ [[1], [2]]
    np.testing.assert_allclose(tuned("regressor", tmp_path, X, y, 0), y, atol=0.01)
    np.testing.assert_allclose(tuned("regressor", tmp_path, X, y + 1, 200), y + 1, atol=0.01)


def test_a_cast_to_another_type_is_refused(tmp_path):
    model = onnx.load(EXPORTED / "regressor.onnx")
    first = model.graph.node[0]
    narrowing = onnx.helper.make_node("Cast", first.input, ["whole"], to=onnx.TensorProto.INT32)
    first.input[0] = "whole"
    model.graph.node.insert(0, narrowing)
    onnx.save(model, path := tmp_path / "whole.onnx")
    with pytest.raises(meshd.InputError, match="only from float32 to float32"):
        Model.load(path)


def test_a_pipeline_keeps_its_filling_scaling_and_classes(tmp_path):
    x = np.float32([[900, 1000], [1100, np.nan]])
    np.testing.assert_allclose(tuned("pipeline", tmp_path, x, np.eye(2), 2), np.eye(2), atol=0.01)
    model, table = Model.load(tmp_path / "out.onnx"), saved(tmp_path, "a,b,kind\n1100,1000,oak\n")
    data = dataset(model, data=table, target="kind", scale=True)
    assert data.classes == ["ash", "oak"] and data.encoding == model.encoding
    assert not data.warnings
