"""Kills upon kills, with the reference's bits at the end. `make soak` runs the long form."""

import random
import time

import psutil
import pytest

from support.daemons import CHAIN, digests, kill, pids, until
from support.scalar_chain import check_chain

GROUPS = [(1, "relay"), (2, "relay"), (2, "direct"), (3, "direct"), (4, "relay")]


def footprint(daemon):
    """Of the daemon and of its largest worker."""
    groups = daemon.client.status()["groups"]
    parent = psutil.Process(daemon.process.pid)
    children = [psutil.Process(pid) for group in groups for pid in pids(group)]
    # Each worker has a spare, and there are two fork servers.
    until(lambda: len(parent.children(recursive=True)) == 2 * len(children) + 2)
    return {
        "descriptors": parent.num_fds(),
        "mappings": sum("memfd" in m.path for m in parent.memory_maps(grouped=False)),
        "worker descriptors": max(child.num_fds() for child in children),
        "MiB": parent.memory_info().rss / 2**20,
        "worker MiB": max(child.memory_info().rss for child in children) / 2**20,
    }


def batter(daemon, name, kills, rng, tasks):
    client = daemon.client
    client.start(name)
    while kills > 0:
        status = daemon.status_when(name, lambda status: status["state"] != "recovering")
        assert status["state"] == "running", status["error"]
        # It waits for a hold, so the group makes progress between any two blows.
        arg = rng.randrange(2**32) if name == "chain" else 0x3BA3D70A  # train's own rate
        tasks.append((client.task(name, 3, arg)["step"], arg))
        time.sleep(rng.random() / 20)  # any moment of a round or a commit
        victims = rng.sample(pids(status), min(kills, rng.randint(1, len(pids(status)))))
        for pid in victims:
            kill(pid)
        kills -= len(victims)
        until(lambda victims=victims: not set(victims) & set(pids(client.status(name))))


@pytest.mark.parametrize(
    ("groups", "kills", "daemon_kills"),
    [(GROUPS[1:3], 6, 1), pytest.param(GROUPS, 100, 5, marks=[pytest.mark.soak])],
)
@pytest.mark.parametrize("name", ["chain", "train"])
@pytest.mark.timeout(1800)
@pytest.mark.slow
def test_many_kills_change_no_bit_and_leak_nothing(serve, name, groups, kills, daemon_kills):
    rng = random.Random(0)
    program = {"chain": CHAIN, "train": "train"}[name]
    daemon = serve("--state", "state")
    for size, link in groups:
        tasks = []
        daemon.client.load(program, n=size, link=link)
        footprints = []
        for share in (kills // 5, kills - kills // 5):
            batter(daemon, name, share, rng, tasks)
            daemon.client.stop(name)
            footprints.append(footprint(daemon))
        print(f"\n{name}, {size} members, {link}:", *footprints, sep="\n  ")
        for key, early in footprints[0].items():
            assert footprints[1][key] <= early + (8 if "MiB" in key else 0), key

        for _ in range(daemon_kills):
            daemon.client.start(name)
            arg = rng.randrange(2**32) if name == "chain" else 0x3BA3D70A
            tasks.append((daemon.client.task(name, 3, arg)["step"], arg))
            time.sleep(rng.random() / 4)
            daemon.kill()
            daemon = serve("--state", "state")

        client = daemon.client
        status = client.stop(name)
        assert status["step"] >= tasks[-1][0]
        if name == "chain":
            check_chain(client, tasks=tasks)
        else:
            client.load("train", n=size, steps=status["step"], link="direct", name="calm")
            assert digests(client.wait("calm")) == digests(status)
            client.unload("calm")
        client.unload(name)
