"""Rounds and steps on one host, beside Open MPI."""

import os
import time
from functools import partial

import numpy as np
from bench import HERE, PROGRAMS, Row, daemon, in_tens, in_turns, mpi_turns, warm

# Payload, floats, calls, members, link and target.
SUMS = [
    *(("20 B", 5, 60_000 // n, n, "direct", most) for n, most in ((4, 0.7), (8, 0.6))),
    *(
        (size, floats, calls, n, "direct", 0.9)
        for size, floats, calls in (
            ("4 KiB", 2**10, 5000),
            ("256 KiB", 2**16, 500),
            ("4 MiB", 2**20, 100),
        )
        for n in (2, 4)
    ),
    ("4 MiB", 2**20, 30, 8, "direct", 0.7),
    ("20 B", 5, 30_000, 2, "relay", 0.6),
]
SIZES = 2, 4, 8, 16, 32, 64


def timed_calls(measure, kind, floats, calls, members, target, link="direct", turns=21, mean=False):
    """Gives a row, and both sides' median microseconds."""
    summarise = partial(np.mean, keepdims=True) if mean else in_tens

    def ours():
        client.advance("calls", 1)
        times[0].append(summarise(warm(client.get("calls", "times")["values"])))
        return times[0][-1]

    def peer():
        times[1].append(summarise(warm(turn())))
        return times[1][-1]

    times, transport = ([], []), "TCP" if link == "relay" else "shared memory"
    mpi = mpi_turns("mpi_peer.py", kind, calls, floats, ranks=members, transport=transport)
    with daemon() as (client, _), mpi as turn:
        settings = {"kind": kind, "calls": calls, "floats": floats}
        client.load(PROGRAMS / "calls", n=members, link=link, set=settings)
        time.sleep(0.7)  # until the next spare is warm
        measure += f", {members} members, {link}; Open MPI over {transport}"
        row = in_turns(measure, ours, peer, target, turns=turns)
    return row, [np.median(np.concatenate(side)) / 1e3 for side in times]


def small_sums():
    yield timed_calls("allreduce, 20 B, with `out`", "allreduce", 5, 30_000, 2, 0.35)[0]
    yield timed_calls("allreduce, 20 B, without `out`", "allreduce_anew", 5, 30_000, 2, 0.5)[0]


def allreduce():
    for size, floats, calls, members, link, target in SUMS:
        yield timed_calls(f"allreduce, {size}", "allreduce", floats, calls, members, target, link)[
            0
        ]


def growth():
    """Also draws docs/pictures/rounds.png."""
    curves = {}
    for link in ("direct", "relay"):
        rows = (
            timed_calls("a round of 20 B", "allreduce", 5, 16_000 // n, n, np.inf, link, 7)
            for n in SIZES
        )
        curves[link] = []
        for row, medians in rows:
            curves[link].append(medians)
            yield row
    _draw(curves)


def _draw(curves):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for link, transport, colour in (("relay", "TCP", "C1"), ("direct", "shared memory", "C0")):
        ours, theirs = np.transpose(curves[link])
        axes.loglog(SIZES, theirs, "s--", color=colour, alpha=0.6, label=f"Open MPI, {transport}")
        axes.loglog(SIZES, ours, "o-", color=colour, label=f"meshd, {link}")
    axes.set_xticks(SIZES, SIZES)
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="members", ylabel="µs a round")
    axes.set_title(f"A sum of 20 bytes, on {len(os.sched_getaffinity(0))} cores", loc="left")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(HERE.parents[1] / "docs/pictures/rounds.png", dpi=110)


def steps_per_s(client, name, seconds):
    first, began = client.start(name)["step"], time.perf_counter()
    time.sleep(seconds)
    steps, seconds = client.status(name)["step"] - first, time.perf_counter() - began
    client.stop(name)
    return steps / seconds


def rates(measure, ours, theirs, target):
    spelled = (f"{np.median(side):,.0f} steps/s" for side in (ours, theirs))
    return Row(measure, *spelled, np.median(np.divide(ours, theirs)), target, at_least=True)


def train():
    with daemon() as (client, _), mpi_turns("mpi_train.py") as peer:
        for name in ("train-c", "train"):
            client.load(name, n=2, link="direct")
            client.stop(name)
        ours = partial(steps_per_s, client, seconds=0.3)
        turns = [(peer(), ours("train"), peer(b"m"), ours("train-c")) for _ in range(41)]
    in_numpy, python, with_ours, compiled = np.transpose(turns[1:])
    measure = "train, 2 members, direct; its step under Open MPI"
    yield rates(f"{measure}, all in numpy", python, in_numpy, 1)
    yield rates(f"{measure}, with meshd's warp sum", python, with_ours, 1)
    yield rates("train-c, 2 members, direct; train", compiled, python, 20)
