"""`fit` beside PyTorch, on digits: 64 hidden units, Adam, cross-entropy, shuffled batches of 64."""

import math
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from bench import Row, daemon

BATCH = 64
TURNS = 5
TURN_S = 0.4
EPOCHS = 20  # where time is taken from start to end
SETTINGS = {
    "target": "digit", "layers": [64], "loss": "cross_entropy", "optimizer": "adam",
    "batch_size": BATCH,
}  # fmt: skip


def fit():
    from sklearn.datasets import load_digits

    x, digit = load_digits(return_X_y=True)
    table = np.c_[x / 16, digit][: len(x) // BATCH * BATCH]  # so that every step is a full batch
    with tempfile.TemporaryDirectory() as folder, daemon() as (client, _):
        small, large = (_save(Path(folder), table, copies) for copies in (1, 10))
        yield from _against_pytorch(client, small, table)
        yield _second_member(client, small)
        yield from _ten_times(client, small, large)


def _save(folder, table, copies):
    path = folder / f"digits{copies}.csv"
    header = ",".join([*(f"p{i}" for i in range(64)), "digit"])
    np.savetxt(path, np.tile(table, (copies, 1)), "%g", ",", header=header, comments="")
    return str(path)


def _rates(client, groups, peers=()):
    """Median samples a second of each group, then of each peer, run one at a time in turns."""
    names = [f"fit{at}" for at in range(len(groups))]
    for name, (members, settings) in zip(names, groups, strict=True):
        client.load(
            "fit", name=name, n=members, link="direct", set=SETTINGS | settings | {"epochs": 10**6}
        )
        client.stop(name)
    sides = [*(partial(_group_rate, client, name) for name in names), *peers]
    rates = np.median([[side() for side in sides] for _ in range(TURNS)], axis=0)
    for name in names:
        client.unload(name)
    return rates


def _group_rate(client, name):
    client.start(name)
    time.sleep(TURN_S / 4)
    first, began = client.status(name)["step"], time.perf_counter()
    time.sleep(TURN_S)
    steps, seconds = client.status(name)["step"] - first, time.perf_counter() - began
    client.stop(name)
    return steps * BATCH / seconds


def _pytorch_rate(table, threads):
    import torch
    from torch import nn

    torch.set_num_threads(threads)
    x, digit = torch.tensor(table[:, :-1]).float(), torch.tensor(table[:, -1]).long()
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser = torch.optim.Adam(net.parameters(), 1e-3, eps=1e-7, fused=True)
    samples, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < TURN_S:
        for rows in torch.randperm(len(x)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(x[rows]), digit[rows]).backward()
            optimiser.step()
        samples += len(x)
    return samples / seconds


def _spell(rate):
    return f"{rate:,.0f} samples/s"


def _against_pytorch(client, data, table):
    groups = [
        (1, {"data": data, "shards": 1}),
        (2, {"data": data, "shards": 2}),
        (1, {"data": data}),
    ]
    rates = _rates(client, groups, [partial(_pytorch_rate, table, threads) for threads in (1, 2)])
    peer = rates[3:].max()
    for what, ours, target in (
        ("best settings", rates[:2].max(), 1.0),
        ("defaults", rates[2], 1.5),
    ):
        measure = f"fit, digits, {what}; PyTorch at its best thread count"
        yield Row(measure, _spell(ours), _spell(peer), ours / peer, target, at_least=True)


def _second_member(client, data):
    two, one = _rates(client, [(2, {"data": data}), (1, {"data": data})])
    measure = "fit, digits, 4 shards, two members; one member"
    return Row(measure, _spell(two), _spell(one), two / one, math.inf, at_least=True)


def _ten_times(client, small, large):
    def cost(data):
        began = time.perf_counter()
        (member,) = client.load("fit", set=SETTINGS | {"data": data, "epochs": EPOCHS})["members"]
        memory = psutil.Process(member["pid"]).memory_info().rss / 2**20
        client.wait("fit")
        seconds = time.perf_counter() - began
        client.unload("fit")
        return seconds, memory

    kinds = (f"time to load and train {EPOCHS} epochs", "s"), ("a member's memory", "MiB")
    for (what, unit), more, less in zip(kinds, cost(large), cost(small), strict=True):
        measure = f"fit, {what}, ten times the rows; digits"
        yield Row(measure, f"{more:.1f} {unit}", f"{less:.1f} {unit}", more / less, math.inf)
