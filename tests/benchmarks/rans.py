"""`rans` against PyTorch with nested autograd, on Kovasznay flow with the default settings."""

import math
import subprocess
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path
from time import perf_counter, sleep

import numpy as np
import psutil
from bench import Row, daemon, until

from meshd.programs.rans.flows import KOVASZNAY, kovasznay

TURNS = 5
PEER_STEPS, WARM_STEPS = 50, 10
BATCH_SIZE, WIDTHS = 256, (2, 32, 32, 32, 32, 6)


def rans():
    with daemon() as (client, _), _start_peer() as peer:
        one, two = (_load(client, f"of{n}", n) for n in (1, 2))
        sides = one, two, partial(_ask, peer, 1), partial(_ask, peer, 2)
        one, two, *peers = np.array([[side() for side in sides] for _ in range(TURNS)]).T
    threads, theirs = max(enumerate(peers, 1), key=lambda pair: np.median(pair[1]))
    members, ours = max(enumerate((one, two), 1), key=lambda pair: np.median(pair[1]))
    measure = f"rans, {members} member(s); PyTorch with nested autograd, {threads} thread(s)"
    yield _faster(measure, ours, theirs, 2)
    yield _faster("rans, 2 members; 1 member", two, one, math.inf)
    yield from _ten_times_the_data()


def _faster(measure, ours, peer, target):
    spelled = (f"{np.median(rates):.0f} steps/s" for rates in (ours, peer))
    return Row(measure, *spelled, np.median(ours / peer), target, at_least=True)


def _load(client, name, members, settings=None):
    """Gives a function that measures the group's steps a second."""
    client.load("rans", name=name, n=members, steps=10**6, set=settings or {})
    client.stop(name)

    def reading():
        return client.status(name)["members"][0]["counters"]["steps"], perf_counter()

    def rate(window_s=1):
        stopped_at, _ = reading()
        client.start(name)
        until(lambda: reading()[0] > stopped_at + WARM_STEPS)
        first = reading()
        sleep(window_s)
        steps, seconds = np.subtract(reading(), first)
        client.stop(name)
        return steps / seconds

    return rate


def _ten_times_the_data():
    step_ms, megabytes = [], []
    with tempfile.TemporaryDirectory() as folder, daemon() as (client, _):
        for name, shape in (("large", (408, 307)), ("small", (129, 97))):
            np.save(path := Path(folder, f"{name}.npy"), kovasznay(*shape))
            step_ms.append(1e3 / _load(client, name, 1, {"data.data_path": str(path)})(4))
            (member,) = client.status(name)["members"]
            megabytes.append(psutil.Process(member["pid"]).memory_info().rss / 1e6)
    for what, unit, (large, small) in (("a step", "ms", step_ms), ("memory", "MB", megabytes)):
        measure = f"rans, {what} at 125,000 points; at 12,500"
        yield Row(measure, f"{large:.1f} {unit}", f"{small:.1f} {unit}", large / small, math.inf)


def _start_peer():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    peer = subprocess.Popen([sys.executable, __file__], text=True, **pipes)
    _ask(peer, 1)  # so that its imports disturb no turn
    return peer


def _ask(peer, threads):
    print(threads, file=peer.stdin, flush=True)
    return float(peer.stdout.readline())


def _serve_as_peer():
    """Answers each line, a thread count, with PyTorch's steps a second."""
    import torch

    grid = torch.from_numpy(kovasznay())
    labelled = torch.cat([grid[0], grid[-1], grid[1:-1, 0], grid[1:-1, -1]])
    inside = grid[1:-1, 1:-1, :2].reshape(-1, 2)
    centre, stretch = torch.tensor([0.25, 0.5]), torch.tensor([4 / 3, 1])
    mean, deviation = labelled[:, 2:].mean(0), labelled[:, 2:].std(0)
    layers = [m for pair in pairwise(WIDTHS) for m in (torch.nn.Linear(*pair), torch.nn.Tanh())]
    network = torch.nn.Sequential(*layers[:-1])
    adam = torch.optim.Adam(network.parameters(), 5e-3, fused=True)

    def fields(points):
        return network((points - centre) * stretch) * deviation + mean

    def step():
        rows = labelled[torch.randint(len(labelled), (BATCH_SIZE,))]
        points = inside[torch.randint(len(inside), (BATCH_SIZE,))].requires_grad_()

        def slopes(field):
            return torch.autograd.grad(field.sum(), points, create_graph=True)[0].unbind(1)

        u, v, *_ = outputs = fields(points).unbind(1)
        (u_x, u_y), (v_x, v_y), (p_x, p_y), (uu_x, _), (uv_x, uv_y), (_, vv_y) = map(
            slopes, outputs
        )
        viscous_u = KOVASZNAY.viscosity * (slopes(u_x)[0] + slopes(u_y)[1])
        viscous_v = KOVASZNAY.viscosity * (slopes(v_x)[0] + slopes(v_y)[1])
        along_x = u * u_x + v * u_y + p_x - viscous_u + uu_x + uv_y
        along_y = u * v_x + v * v_y + p_y - viscous_v + uv_x + vv_y
        error = (fields(rows[:, :2]) - rows[:, 2:])[:, :3] / deviation[:3]
        loss = error.square().mean() + (along_x**2 + along_y**2 + (u_x + v_y) ** 2).mean()
        adam.zero_grad()
        loss.backward()
        adam.step()

    for line in sys.stdin:
        torch.set_num_threads(int(line))
        step()
        began = perf_counter()
        for _ in range(PEER_STEPS):
            step()
        print(PEER_STEPS / (perf_counter() - began), flush=True)


if __name__ == "__main__":
    _serve_as_peer()
