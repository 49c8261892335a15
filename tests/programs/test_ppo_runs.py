"""ppo in whole groups."""

import json
import shutil
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest

import meshd
from support.daemons import MESHD, cli, run_json

RELEASED = Path(__file__).parent / "released" / "ppo"

# Episodes straddle steps, so every launch but the first has something to replay.
SMALL = {
    "envs": 6, "shards": 3, "horizon": 8, "max_episode_steps": 13, "batch_size": 20, "epochs": 2,
    "layers": [8], "eval_every": 2, "eval_episodes": 2, "env_steps": 300,
}  # fmt: skip


def run(*flags, **settings):
    return run_json("ppo", *flags, *(f"--set={key}={value}" for key, value in settings.items()))


def digest(status):
    (only,) = {member["digest"] for member in status["members"]}
    return only


@pytest.mark.slow
def test_no_size_fault_or_resumption_changes_a_bit(tmp_path):
    three = meshd.testing.simulate("ppo", 3, steps=6, seeds=3, config=SMALL)
    four = meshd.testing.simulate("ppo", 4, steps=6, seeds=1, config=SMALL)
    run("--steps", 2, "--checkpoints", tmp_path, **SMALL)
    two = run("-n", 2, "--chaos", 1, "--checkpoints", tmp_path, **SMALL)

    assert three.faults["kill"] > 0 and two["recoveries"] > 0
    assert digest(two) == three.digest == four.digest
    assert two["metrics"] == three.metrics == four.metrics
    assert (two["step"], two["metrics"]["env_steps"]) == (6, 288)
    assert {"episode_return", "eval_return", "kl"} < two["metrics"].keys()


@pytest.fixture
def carts(monkeypatch):
    """Lets workers import the environments of `support.carts`."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")


def test_an_environment_that_keeps_state_across_resets_is_replayed(carts):
    settings = SMALL | {"env": "support.carts:Worn-v0"}
    one = meshd.testing.simulate("ppo", 1, steps=5, seeds=1, config=settings)
    three = meshd.testing.simulate("ppo", 3, steps=5, seeds=2, config=settings)
    assert three.faults["kill"] > 0
    assert (one.digest, one.metrics) == (three.digest, three.metrics)


def test_a_fault_on_one_member_ends_the_run_with_its_name(carts):
    settings = SMALL | {"env": "support.carts:Failing-v0"}
    done = cli("run", "ppo", "-n", 2, *(f"--set={key}={value}" for key, value in settings.items()))
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "step 4 of an evaluation episode (reset seed 10001): the reward is inf" in done.stderr


@pytest.mark.slow
def test_a_checkpoint_of_the_release_ends_as_its_unbroken_run(carts, tmp_path):
    """Release 0.1.0 wrote both files, with SMALL on Cart-v0: after 2 steps, and after all 6."""
    shutil.copytree(RELEASED / "checkpoints", tmp_path / "checkpoints")
    flags = ("--checkpoints", tmp_path / "checkpoints", "--out", tmp_path)
    status = run("-n", 2, *flags, **SMALL, env="support.carts:Cart-v0")
    assert status["step"] == 6
    with np.load(RELEASED / "state.npz") as expected, np.load(tmp_path / "state.npz") as state:
        assert state.files == expected.files
        assert (state["episode.seed"] == expected["episode.seed"]).all()
        for name in expected.files:  # the last bits of a product depend on the processor
            np.testing.assert_allclose(state[name], expected[name], 1e-3, 1e-5, err_msg=name)


def mean_return(folder, name):
    policy, env = onnxruntime.InferenceSession(folder / "policy.onnx"), gymnasium.make(name)
    total = 0
    for seed in range(10_000, 10_100):
        (observation, _), ended = env.reset(seed=seed), False
        while not ended:
            (actions,) = policy.run(None, {"observations": np.float32([observation])})
            observation, reward, terminated, truncated, _ = env.step(actions[0])
            total, ended = total + reward, terminated or truncated
    return total / 100


@pytest.mark.learn
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("env", "seed", "floor"),
    [*(("Pendulum-v1", seed, -200) for seed in (1, 2, 3)), ("InvertedPendulum-v5", 0, 950)],
)
def test_the_defaults_reach_the_yardstick(tmp_path, env, seed, floor):
    command = [*MESHD, "run", "ppo", f"--set=env={env}", f"--set=seed={seed}", "--json"]
    status = json.loads(subprocess.check_output([*command, "--out", tmp_path]))
    assert 195_000 < status["metrics"]["env_steps"] <= 200_000
    print(f"{env}, seed {seed}: {(mean := mean_return(tmp_path, env)):.1f}")
    assert mean >= floor


@pytest.mark.learn
def test_mujoco_is_replayed_bit_for_bit_at_every_size():
    settings = SMALL | {"env": "InvertedPendulum-v5", "env_steps": 5000}
    expected = digest(run(**settings))
    for size in (1, 2, 3, 4):
        shaken = run("-n", size, "--chaos", size, **settings)
        assert shaken["recoveries"] > 0 and digest(shaken) == expected


@pytest.mark.learn
@pytest.mark.parametrize(
    "env", ["BipedalWalker-v3", "BipedalWalkerHardcore-v3", "LunarLanderContinuous-v3"]
)
def test_box2d_is_replayed_bit_for_bit_at_every_size(tmp_path, env):
    settings = SMALL | {"env": env, "horizon": 100, "max_episode_steps": 170, "env_steps": 4800}
    expected = digest(run("-n", 1, **settings))
    shaken = run("-n", 2, "--chaos", 1, **settings)
    assert shaken["recoveries"] > 0 and digest(shaken) == expected
    run("-n", 2, "--steps", 4, "--checkpoints", tmp_path, **settings)
    assert digest(run("-n", 3, "--checkpoints", tmp_path, **settings)) == expected
