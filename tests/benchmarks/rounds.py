"""Rounds and steps on one host, beside Open MPI."""

import time
from functools import partial

import numpy as np
from bench import PROGRAMS, Row, daemon, in_turns, open_mpi, warm

# Payload, floats, calls, members, link and target.
SUMS = [
    *(("20 B", 5, 60_000 // n, n, "direct", most) for n, most in ((2, 0.5), (4, 0.7), (8, 0.6))),
    *(
        (size, floats, calls, n, "direct", 0.9)
        for size, floats, calls in (
            ("4 KiB", 2**10, 5000),
            ("256 KiB", 2**16, 500),
            ("4 MiB", 2**20, 50),
        )
        for n in (2, 4)
    ),
    ("20 B", 5, 30_000, 2, "relay", 0.6),
]


def allreduce():
    def ours():
        client.advance("sum", 1)
        return warm(client.get("sum", "times")["values"])

    for size, floats, calls, members, link, target in SUMS:
        transport = "TCP" if link == "relay" else "shared memory"
        measure = f"allreduce, {size}, {members} members, {link}; Open MPI over {transport}"
        with daemon() as (client, _):
            client.load(
                PROGRAMS / "sum", n=members, link=link, set={"calls": calls, "floats": floats}
            )
            time.sleep(0.7)  # until the next spare is warm
            peer = partial(open_mpi, "sum", calls, transport, floats, members)
            yield in_turns(measure, ours, peer, target, turns=3)


def compiled():
    def rate(name):
        first, began = client.start(name)["step"], time.perf_counter()
        time.sleep(1)
        steps, seconds = client.status(name)["step"] - first, time.perf_counter() - began
        client.stop(name)
        return steps / seconds

    with daemon() as (client, _):
        for name in ("train-c", "train"):
            client.load(name, n=2, link="direct")
            client.stop(name)
        time.sleep(0.7)
        fast, slow = np.median([(rate("train-c"), rate("train")) for _ in range(3)], 0)
    ours, theirs = f"{fast:,.0f} steps/s", f"{slow:,.0f} steps/s"
    yield Row("train-c, 2 members, direct; train", ours, theirs, fast / slow, 20, at_least=True)
