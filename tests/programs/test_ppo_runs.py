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


def test_any_size_gives_the_same_bits_and_the_simulator_finds_nothing():
    reports = [
        meshd.testing.simulate("ppo", size, steps=4, seeds=seeds, config=SMALL)
        for size, seeds in ((1, 1), (2, 8), (3, 1), (4, 1))
    ]
    assert reports[1].faults["kill"] > 0
    assert all((r.digest, r.metrics) == (reports[0].digest, reports[0].metrics) for r in reports)


def test_chaos_and_resuming_at_another_size_change_no_bit(tmp_path):
    plain = run("--out", tmp_path / "out", **SMALL)
    assert (plain["step"], plain["metrics"]["env_steps"]) == (6, 288)
    assert {"episode_return", "eval_return", "kl"} < plain["metrics"].keys()
    assert (tmp_path / "out/policy.png").read_bytes().startswith(b"\x89PNG")
    assert mean_return(tmp_path / "out", "Pendulum-v1", episodes=1) < 0

    run("--steps", 2, "--checkpoints", tmp_path / "saved", **SMALL)
    resumed = run("-n", 2, "--chaos", 1, "--checkpoints", tmp_path / "saved", **SMALL)
    assert resumed["recoveries"] > 0 and digest(resumed) == digest(plain)


def mean_return(folder, name, episodes=100):
    policy, env = onnxruntime.InferenceSession(folder / "policy.onnx"), gymnasium.make(name)
    total = 0
    for seed in range(10_000, 10_000 + episodes):
        (observation, _), ended = env.reset(seed=seed), False
        while not ended:
            (actions,) = policy.run(None, {"observations": np.float32([observation])})
            observation, reward, terminated, truncated, _ = env.step(actions[0])
            total, ended = total + reward, terminated or truncated
    return total / episodes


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
def test_mujoco_is_replayed_bit_for_bit():
    settings = SMALL | {"env": "InvertedPendulum-v5", "env_steps": 10_000}
    shaken = run("-n", 4, "--chaos", 2, **settings)
    assert shaken["recoveries"] > 0 and digest(shaken) == digest(run(**settings))
