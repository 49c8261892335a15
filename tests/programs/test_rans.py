"""`rans` on real groups."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import meshd
from meshd.programs.rans.flows import kovasznay
from support.daemons import cli, run_json

HILL = Path(__file__).parents[3] / "shared/data/periodic-hill.npz"

# Every key of MindFlow's file, with a smaller run.
MINDFLOW_YAML = """
data: {data_path: ./dataset/flow.npy, batch_size: 50}
model: {in_channels: 2, out_channels: 6, activation: tanh, layers: 4, neurons: 8, residual: true}
optimizer: {initial_lr: 1e-3, weight_decay: 0.001, train_epochs: 5}
summary:
  eval_interval_epochs: 2
  save_checkpoint_epochs: 1
  keep_checkpoint_max: 3
  load_ckpt: false
  load_ckpt_path: ./absent/weights.ckpt
  ckpt_path: ./absent
  summary_dir: ./absent
  visual_dir: ./absent
"""


def digests(status):
    return {member["digest"] for member in status["members"]}


@pytest.mark.slow
def test_one_digest_at_any_size_under_chaos_and_after_resizing(client, tmp_path):
    ends, small = [], ["model.layers=3", "data.batch_size=30"]
    for size in (1, 2, 3):
        client.load("rans", name=f"of{size}", n=size, steps=100, set=small)
        client.start(f"of{size}")
        ends.append(client.wait(f"of{size}"))
    saved = ("--checkpoints", tmp_path / "saved", *(f"--set={s}" for s in small))
    run_json("rans", "--steps", 30, *saved)
    ends.append(chaotic := run_json("rans", "-n", 4, "--steps", 100, "--chaos", 1, *saved))
    assert chaotic["recoveries"] > 0
    assert len(set.union(*map(digests, ends))) == 1
    assert all(end["metrics"] == chaotic["metrics"] for end in ends)
    assert {name for name in chaotic["metrics"] if "error" in name} == {f"error_{f}" for f in "uvp"}


def test_the_simulator_finds_nothing():
    meshd.testing.simulate("rans", 3, seeds=3, config={"model": {"layers": 2, "neurons": 4}})


@pytest.mark.slow
def test_mindflows_files_give_a_usable_model(tmp_path):
    grid = np.concatenate([kovasznay(20, 25), np.ones((20, 25, 2))], -1)  # then rho and nu
    (tmp_path / "dataset").mkdir()
    np.save(tmp_path / "dataset/flow.npy", grid)
    (tmp_path / "rans.yaml").write_text(MINDFLOW_YAML)
    status = run_json("rans", "--config", "rans.yaml", "--out", "out", cwd=tmp_path)

    assert status["step"] == 5 * (10 * 15 // 50)
    with (tmp_path / "out/metrics.csv").open() as file:
        evaluated = [int(row["step"]) for row in csv.DictReader(file) if row["error_u"]]
    assert evaluated == [0, 5, 11, 14]
    inside = grid[5:-5, 5:-5].reshape(-1, 10).astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    (fields,) = session.run(["fields"], {"points": inside[:, :2]})
    for name, predicted, truth in zip("uvp", fields.T, inside.T[2:], strict=False):
        error = np.linalg.norm(predicted - truth) / np.linalg.norm(truth)
        assert error == pytest.approx(status["metrics"][f"error_{name}"], rel=1e-4)
    assert (tmp_path / "out/fields.png").read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "absent").exists()


def test_updates_that_are_not_finite_are_counted():
    done = cli("run", "rans", "--steps", 5, "--set", "optimizer.initial_lr=1e30")
    assert done.returncode == 0 and "skipped 4" in done.stdout and "Warning" not in done.stderr


def learned(daemon, name, settings):
    with meshd.Client(daemon.socket) as client:  # with no timeout
        client.load("rans", name=name, set=settings)
        client.start(name)
        status = client.wait(name)
    return status["step"], {k.removeprefix("error_"): v for k, v in status["metrics"].items()}


@pytest.mark.learn
@pytest.mark.timeout(900)
def test_kovasznay_flow_is_solved_from_its_boundary(daemon):
    steps, errors = learned(daemon, "kovasznay", {})
    assert steps == 10_000
    assert errors["u"] < 0.015 and errors["v"] < 0.04 and errors["p"] < 0.02


@pytest.mark.learn
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not HILL.exists(), reason=f"{HILL} is absent: it has no licence to be shipped")
def test_the_periodic_hill_is_learned_better_with_physics(daemon):
    data = {"data.data_path": str(HILL)}
    steps, errors = learned(daemon, "hill", data)
    assert steps == 20_000
    assert errors["u"] < 0.06 and errors["v"] < 0.3
    assert max(errors["uu"], errors["uv"], errors["vv"]) < 0.15
    _, without = learned(daemon, "without", data | {"physics.weight": 0})
    assert errors["u"] < without["u"] and errors["v"] < without["v"]
