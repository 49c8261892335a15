"""ppo in whole groups."""

import json
import subprocess

import gymnasium
import numpy as np
import onnxruntime
import pytest

import meshd
from support.daemons import MESHD, run_json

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
