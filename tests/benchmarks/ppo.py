"""`ppo` beside Stable-Baselines3, with the same networks, rollout, minibatch and epochs."""

import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from bench import Row, daemon

import meshd

ENV, ENVS, HORIZON, BATCH_SIZE, EPOCHS, GAMMA, RATE = "Pendulum-v1", 8, 512, 64, 10, 0.9, 1e-3
TURNS = 3


def _ours(members, horizon=HORIZON, warm_up=1, steps=2):
    """Seconds a rollout with its updates, and the largest worker's peak memory in MiB."""
    settings = {
        "env": ENV, "envs": ENVS, "horizon": horizon, "batch_size": BATCH_SIZE, "epochs": EPOCHS,
        "gamma": GAMMA, "learning_rate": RATE, "layers": [64, 64], "eval_episodes": 0,
    }  # fmt: skip
    with daemon() as (client, _), tempfile.TemporaryDirectory() as folder:
        # A copy that waits for `advance`, so that whole steps can be timed.
        shutil.copytree(Path(meshd.__file__).parent / "programs/ppo", folder, dirs_exist_ok=True)
        manifest = Path(folder, "program.toml")
        manifest.write_text(f'policy = "on_demand"\n{manifest.read_text()}')
        client.load(folder, n=members, set=settings)
        time.sleep(0.7)  # until the next spare is warm
        if warm_up:
            client.advance("ppo", warm_up)
        began = time.perf_counter()
        client.advance("ppo", steps)
        seconds = (time.perf_counter() - began) / steps
        return seconds, max(_peak_mib(member["pid"]) for member in client.status("ppo")["members"])


def _peak_mib(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def _serve_peer():
    """Answers each thread count on stdin with the seconds of a rollout with its updates."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def model(horizon):
        envs = VecNormalize(make_vec_env(ENV, ENVS, seed=0), gamma=GAMMA)
        return PPO("MlpPolicy", envs, RATE, horizon, BATCH_SIZE, EPOCHS, GAMMA, device="cpu")

    model(8).learn(1)  # for torch's lazy imports
    peer = model(HORIZON)
    for threads in sys.stdin:
        torch.set_num_threads(int(threads))
        began = time.perf_counter()
        peer.learn(ENVS * HORIZON, reset_num_timesteps=False)
        print(time.perf_counter() - began, flush=True)


def ppo():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], **pipes) as process:

        def peer(threads):
            print(threads, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        threads = min((1, 2), key=peer)
        turns = [(*_ours(1), _ours(2)[0], peer(threads)) for _ in range(TURNS)]
    one, mib, two, theirs = np.transpose(turns)

    def speed(seconds):
        return f"{ENVS * HORIZON / np.median(seconds):,.0f} steps/s"

    def faster(measure, ours, other, target):
        ratio = np.median(other / ours)
        return Row(measure, speed(ours), speed(other), ratio, target, at_least=True)

    against = f"Stable-Baselines3 at its best thread count, {threads}"
    yield faster(f"ppo on {ENV}, 2 members; {against}", two, theirs, 3)
    yield faster("the same with 1 member", one, theirs, math.inf)
    yield faster("ppo, 2 members; 1 member", two, one, math.inf)

    large = _ours(1, 10 * HORIZON, warm_up=0, steps=1)
    small = np.median(one), np.median(mib)
    for what, unit, ten, once in zip(("time", "memory"), ("s", "MiB"), large, small, strict=True):
        measure = f"ppo, {what} for ten times the rollout; for one"
        yield Row(measure, f"{ten:.1f} {unit}", f"{once:.1f} {unit}", ten / once, math.inf)


if __name__ == "__main__":
    _serve_peer()
