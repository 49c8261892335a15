import json

import numpy as np
import onnx
import onnxruntime
import pytest
from msgspec.structs import asdict

import meshd
from meshd.programs import fit
from meshd.programs.fit.info import Info
from meshd.programs.fit.learner import Learner
from meshd.programs.fit.model import Model
from meshd.programs.fit.predictions import answer
from meshd.programs.fit.settings import choose_info, count_shards, read_settings
from meshd.programs.kit.weights import in_memory
from support.daemons import cli, run_json
from support.tables import DEFAULTS, dataset, flags

X = np.random.default_rng(0).standard_normal((83, 3), np.float32)
KINDS = np.array(["ash", "elm", "oak"])


@pytest.fixture
def config(tmp_path):
    """An epoch is 5 batches, and the last has fewer rows than there are shards."""
    rows = [f"{a},{b},{c},{KINDS[np.argmax([a, b, c])]}" for a, b, c in X]
    (path := tmp_path / "trees.csv").write_text("\n".join(["a,b,c,kind", *rows]))
    return {
        "data": str(path), "target": "kind", "layers": 8, "batch_size": 16, "learning_rate": 0.03,
        "loss": "cross_entropy", "optimizer": "adam", "validation_split": 0.2,
    }  # fmt: skip


def digest(result):
    (only,) = {member["digest"] for member in result["members"]}
    return only


def outputs(path, x):
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return runtime.run(None, {"input": x})[0]


@pytest.mark.parametrize(
    ("sizes", "seeds"), [((3,), 1), pytest.param((1, 2, 3, 4), 8, marks=pytest.mark.learn)]
)
def test_the_simulator_finds_nothing(config, sizes, seeds):
    for size in sizes:
        report = meshd.testing.simulate("fit", size, steps=12, seeds=seeds, config=config)
        assert report.metrics["epoch"] == 2


@pytest.mark.slow
def test_a_checkpoint_goes_on_at_another_size_to_the_same_bits(config, tmp_path):
    saved = [*flags(config), "--checkpoints", tmp_path / "saved"]
    run_json("fit", *saved, "-n", 1, "--steps", 13)
    resumed = run_json("fit", *saved, "-n", 2, "--chaos", 1)
    assert resumed["step"] == 50 and resumed["metrics"]["validation_accuracy"] > 0.7
    whole = meshd.testing.simulate("fit", 4, steps=50, seeds=1, faults=[], config=config)
    assert digest(resumed) == whole.digest


@pytest.mark.slow
def test_it_predicts_and_exports_while_it_trains(config, daemon, tmp_path):
    daemon.client.load("fit", set=config | {"epochs": 10**6})
    daemon.status_when("fit", lambda status: status["step"] > 100)
    with pytest.raises(meshd.Error, match="rows of 3 finite numbers"):
        daemon.client.req("fit", "1,2")
    answered = json.loads(daemon.cli("req", "fit", "[[3, 0, 0], [0, 0, 3]]").stdout)
    assert answered["classes"] == ["ash", "oak"] and answered["step"] > 100
    daemon.status_when("fit", lambda status: status["step"] > answered["step"])

    daemon.client.export("fit", out := tmp_path / "out")
    assert (out / "predictions.png").exists()
    metadata = Model.load(out / "model.onnx").metadata
    assert json.loads(metadata["classes"]) == KINDS.tolist() and metadata["optimizer"] == "adam"
    assert outputs(out / "model.onnx", 3 * np.eye(3, dtype=np.float32)).argmax(1).tolist() == [
        0,
        1,
        2,
    ]


def test_an_answer_has_onnxruntimes_outputs(config, tmp_path):
    data = dataset(**config)
    learner = Learner(Model.new([3, 8, 3], np.random.default_rng(0)), Info(), in_memory)
    learner.init()
    learner.export(tmp_path / "model.onnx", {})
    expected, rows = outputs(tmp_path / "model.onnx", X[:4]), X[:4].tolist()
    named = [dict(zip("CBA", row[::-1], strict=True)) for row in rows]
    for body in json.dumps(rows), json.dumps(named), "\n".join(str(row)[1:-1] for row in rows):
        answered = json.loads(answer(body.encode(), learner, data, 0))
        np.testing.assert_allclose(answered["outputs"], expected, atol=1e-6)
        assert answered["classes"] == KINDS[expected.argmax(1)].tolist()
    for body in b"", b"[]", b"[1, 2]", b"1,2,x", b"[1, 2, 1e99]", b'{"a": 1}', b"\xff":
        with pytest.raises(meshd.InputError, match="rows of 3 finite numbers"):
            answer(body, learner, data, 0)


@pytest.mark.slow
def test_shards_make_the_updates_of_a_whole_batch(tmp_path):
    y = X[:, :2] ** 2
    np.savez(data := tmp_path / "table.npz", x=X, y=y)
    info = Info(learning_rate=0.1, batch_size=40).metadata()
    Model.new([3, 5, 2], np.random.default_rng(0)).save(model := tmp_path / "in.onnx", {}, info)
    config = {"data": data, "target": "y", "model": model, "epochs": 1, "shuffle": "false"}
    assert run_json("fit", *flags(config), "--out", tmp_path / "out")["step"] == 3

    session = fit.Session()
    session.load(model)
    session.prepare()
    for start in (0, 40, 80):
        session.train(X[start : start + 40], y[start : start + 40])
    session.export(model)
    np.testing.assert_allclose(
        outputs(tmp_path / "out/model.onnx", X), outputs(model, X), atol=1e-5
    )


def test_an_update_that_is_not_finite_is_skipped_and_counted(tmp_path):
    (data := tmp_path / "table.csv").write_text("x,y\n1,1\n1e38,1\n2,2\n")
    config = {"data": data, "target": "y", "layers": [], "batch_size": 1, "epochs": 4}
    result = run_json("fit", *flags(config))
    assert result["members"][0]["counters"]["skipped"] == 4


@pytest.mark.parametrize("layers", [[8, 4], "8,4", "[8, 4]"])
def test_widths_can_be_typed_in_several_ways(layers):
    assert read_settings(DEFAULTS | {"data": "t.csv", "layers": layers}, ()).layers == [8, 4]


def test_shards_are_lowered_to_fit_a_small_batch():
    settings = read_settings(DEFAULTS | {"data": "t.csv", "shards": 8}, ["shards"])
    assert count_shards(settings, Info(batch_size=3), 1) == 3


def test_the_manifest_shows_the_infos_defaults():
    assert asdict(Info()).items() <= (DEFAULTS | {"steps": 0}).items()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": ""}, "--set data=FILE"),
        ({"learning_rate": 0}, "'learning_rate' cannot be 0"),
        ({"learning_rate": np.nan}, "'learning_rate' cannot be nan"),
        ({"batch_size": 0}, "'batch_size' cannot be 0"),
        ({"loss": "hinge"}, "use mse or cross_entropy"),
        ({"trainable_ops": -2}, "'trainable_ops' cannot be -2"),
        ({"layers": "wide"}, "'layers' cannot be"),
        ({"layers": 8, "model": "m.onnx"}, "set only one"),
        ({"validation_split": 1}, "'validation_split' cannot be 1"),
        ({"missing": "guess"}, "use refuse or fill or drop"),
        ({"shards": 65}, "'shards' cannot be 65"),
    ],
)
def test_a_wrong_setting_is_named(given, message):
    config = DEFAULTS | {"data": "t.csv"} | given
    with pytest.raises(meshd.InputError, match=message):
        count_shards(read_settings(config, given), choose_info(config, given, {}), 1)


@pytest.mark.learn
def test_a_checkpoint_is_refused_once_external_data_has_changed(config, tmp_path):
    Model.new([3, 3], np.random.default_rng(0)).save(model := tmp_path / "in.onnx", {}, {})
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="w", size_threshold=0)
    command = [
        "fit",
        *flags(config | {"model": model, "layers": []}),
        "--checkpoints",
        tmp_path / "c",
    ]
    run_json(*command, "--steps", 3)
    (tmp_path / "w").write_bytes(bytes(48))
    assert "weights have changed" in cli("run", *command).stderr


@pytest.mark.learn
@pytest.mark.parametrize("seed", range(3))
def test_digits_reach_96_percent(tmp_path, seed):
    x, digit = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    x, held_out = np.float32(x / 16), np.arange(len(x)) % 5 == 0
    np.savez(data := tmp_path / "digits.npz", x=x[~held_out], digit=digit[~held_out])
    config = {
        "data": data, "target": "digit", "layers": [64], "epochs": 60, "batch_size": 64,
        "loss": "cross_entropy", "optimizer": "adam", "seed": seed,
    }  # fmt: skip
    run_json("fit", *flags(config), "--out", tmp_path / "out")
    predicted = outputs(tmp_path / "out/model.onnx", x[held_out]).argmax(1)
    print(f"digits, seed {seed}: {(accuracy := np.mean(predicted == digit[held_out])):.2%}")
    assert accuracy >= 0.96


@pytest.mark.learn
def test_one_digest_at_any_size(config):
    assert len({digest(run_json("fit", *flags(config), "-n", n)) for n in (1, 2, 3, 4)}) == 1


@pytest.mark.learn
def test_chaos_changes_no_bit(config):
    command = ["fit", *flags(config), "--steps", 1500]
    chaotic = run_json(*command, "-n", 2, "--chaos", 7)
    assert chaotic["recoveries"] and digest(chaotic) == digest(run_json(*command))
