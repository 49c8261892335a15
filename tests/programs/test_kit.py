import errno
from types import MappingProxyType

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from msgspec import Struct

import meshd
from meshd.programs.kit import losses
from meshd.programs.kit import operators as ops
from meshd.programs.kit.extras import need
from meshd.programs.kit.files import writing
from meshd.programs.kit.network import Network, Node, dense
from meshd.programs.kit.optimisers import Adam, Sgd
from meshd.programs.kit.settings import Positive, checked
from meshd.programs.kit.weights import Weights, in_memory
from support.daemons import run_json


def softmax(x, axis=-1):
    return anp.exp(x) / anp.exp(x).sum(axis, keepdims=True)


CASES = [
    (ops.Gemm(), [(5, 3), (3, 4), (4,)], lambda a, b, c: a @ b + c),
    (ops.Gemm(2, 3, True, True), [(3, 5), (4, 3), (1, 4)], lambda a, b, c: 2 * a.T @ b.T + 3 * c),
    (ops.MatMul(), [(5, 2, 3), (3, 4)], anp.matmul),
    (ops.MatMul(), [(5, 3), (3,)], anp.matmul),
    (ops.Add(), [(5, 1, 3), (2, 1)], anp.add),
    (ops.Relu(), [(5, 3)], lambda x: anp.maximum(x, 0)),
    (ops.Tanh(), [(5, 3)], anp.tanh),
    (ops.Sigmoid(), [(5, 3)], lambda x: 1 / (1 + anp.exp(-x))),
    (ops.Softmax(1), [(5, 3, 2)], lambda x: softmax(x, 1)),
    (ops.Reshape((6,)), [(5, 3, 2)], lambda x: x.reshape(5, 6)),
]


@pytest.mark.parametrize(("operator", "shapes", "formula"), CASES)
def test_each_operator_has_autograds_gradients(operator, shapes, formula):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape) for shape in shapes]
    y = operator.forward(inputs)
    np.testing.assert_allclose(y, formula(*inputs))
    dy = rng.standard_normal(y.shape)
    for index in range(len(inputs)):
        expected = autograd.grad(lambda *x: (formula(*x) * dy).sum(), index)(*inputs)
        np.testing.assert_allclose(operator.backward(index, dy, y, inputs), expected, strict=True)


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (losses.squared_error, lambda y, t: ((y - t) ** 2).mean(1).sum()),
        (losses.cross_entropy, lambda y, t: -(t * anp.log(softmax(y))).sum()),
    ],
)
def test_each_loss_has_autograds_gradient(loss, formula):
    outputs, targets = np.random.default_rng(0).random((2, 5, 3))
    value, gradient = loss(outputs, targets)
    assert value == pytest.approx(formula(outputs, targets))
    np.testing.assert_allclose(gradient, autograd.grad(formula)(outputs, targets))


def test_only_gradients_that_matter_are_computed():
    class Frozen(ops.Tanh):
        backward = None

    nodes = [
        Node(ops.MatMul(), ("x", "frozen"), "a"),
        Node(Frozen(), ("a",), "b"),
        Node(ops.MatMul(), ("b", "w"), "c"),
        Node(ops.MatMul(), ("c", "w"), "d"),
        Node(ops.Add(), ("c", "d"), "y"),
        Node(Frozen(), ("stray",), "unused"),
    ]
    x, frozen, w, stray = np.random.default_rng(0).standard_normal((4, 3, 3))
    network = Network(nodes, "x", "y", {"frozen": frozen, "w": w, "stray": stray}, ["w", "stray"])
    network.backward(network.forward(x), np.ones((3, 3)), into := {"w": np.empty((3, 3))})
    b = np.tanh(x @ frozen)
    np.testing.assert_allclose(into["w"], autograd.grad(lambda w: (b @ w + b @ w @ w).sum())(w))


@pytest.mark.parametrize(("kind", "moved"), [(Sgd, [-0.2, 0.3]), (Adam, [-0.1, 0.1])])
def test_an_update_that_is_not_finite_changes_nothing(kind, moved):
    optimiser = kind(in_memory, weights := np.zeros(2))
    assert not optimiser.update(np.array([1, np.inf]), 0.1)
    assert optimiser.update(np.array([2.0, -3.0]), 0.1)
    np.testing.assert_allclose(weights, moved, rtol=1e-5)


def test_shards_add_up_in_their_own_order_at_any_size(write_program):
    folder = write_program("""
        async def step(self):
            from meshd.programs.kit.shards import Shards
            shards = Shards(self.ctx, 3)
            buffer = shards.buffer(1)
            for row, shard in zip(buffer, shards.mine):
                row[:] = [1e8, 3, -1e8][shard]
            self.ctx.metric("total", (await shards.total(buffer))[0])
            self.ctx.metric("second", (await shards.gather(buffer))[1, 0])
    """)
    for size in (2, 3, 4):
        assert run_json(folder, "-n", size, "--steps", 1)["metrics"] == {"total": 0, "second": 3}


def test_a_wrong_setting_or_a_missing_extra_is_named():
    class Inner(Struct):
        rate: Positive

    class Settings(Struct):
        inner: Inner

    with pytest.raises(meshd.InputError, match=r"'inner\.rate' cannot be inf: .* that is finite"):
        checked({"inner": MappingProxyType({"rate": np.inf})}, Settings)
    with pytest.raises(meshd.InputError, match=r"needs absent, .*`pip install '\.\[fit\]'`"):
        need("fit", "numpy", "absent")


@pytest.mark.parametrize("huge", [1e21, 5e20])  # the second overflows only when it is repeated
def test_a_gradient_that_would_overflow_adam_freezes_no_weight(huge):
    adam = Adam(in_memory, weights := np.zeros(1, np.float32))
    adam.update(np.float32([huge]), 0.1)
    before = weights.item(), adam.updates.item()
    assert not adam.update(np.float32([huge]), 0.1)
    assert (weights.item(), adam.updates.item()) == before
    assert adam.update(np.float32([1]), 0.1) and weights.item() < before[0]


def test_several_missing_modules_are_listed_as_in_a_sentence():
    with pytest.raises(meshd.InputError, match="needs no_a, no_b and no_c, from"):
        need("fit", "no_a", "no_b", "no_c")


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (path := tmp_path / "result").write_bytes(b"earlier")
    with pytest.raises(meshd.InputError, match="result: No space"), writing(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


@pytest.mark.parametrize("seed", range(60))
def test_each_batch_of_a_stack_gets_the_bits_that_it_would_alone(seed):
    rng = np.random.default_rng(seed)
    rows, *widths = (int(it) for it in rng.choice([1, 2, 7, 16, 33, 200], 4))
    nodes, shapes = dense("y", "x", widths, (ops.Relu, ops.Tanh, ops.Sigmoid)[seed % 3]())
    if seed % 5 == 0:
        nodes[0] = nodes[0]._replace(operator=ops.Gemm(2, 3, transpose_b=True))
        shapes["y.0.weight"] = shapes["y.0.weight"][::-1]
    weights = Weights(in_memory, shapes)
    weights.vector[:] = rng.normal(size=weights.size)
    network = Network(nodes, "x", "y", weights.tensors, shapes)
    loss_of = (losses.squared_error, losses.cross_entropy)[seed % 2]
    x, y = (rng.random((3, rows, width), np.float32) for width in (widths[0], widths[-1]))

    def score(x, y, gradient, **options):
        values = network.forward(x)
        loss, dy = loss_of(values["y"], y, **options)
        network.backward(values, dy, weights.split(gradient))
        return loss

    together, alone = np.zeros((2, 3, weights.size), np.float32)
    assert network.takes_stacks
    assert score(x, y, together, stacked=True).tolist() == list(map(score, x, y, alone))
    assert together.tobytes() == alone.tobytes()
