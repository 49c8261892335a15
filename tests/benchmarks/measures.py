"""Each function yields rows of the table. docs/reference/performance.md explains the methods."""

import itertools
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pipes import pipe_hop, pipe_rate
from time import perf_counter_ns

import numpy as np
import psutil
import trio
from bench import PROGRAMS, TURNS, Row, daemon, in_turns, mpi_turns, warm
from fine_tuning import fine_tuning
from fit import fit
from hosts import ddp_on_hosts, hosts
from jobs import job_memory, jobs
from looking import history, history_memory, page
from messages import alltoall, channels, crowded, heat, holds, sendrecv
from ppo import ppo
from rans import rans
from recovery import recovery, torch_recovery
from rounds import allreduce, growth, small_sums, train
from scripts import (
    script_calls,
    script_memory,
    script_recovery,
    script_snapshots,
    script_start,
    script_steps,
)
from simulator import sim
from spike import spike
from start import start
from state import journal, large, memory

import meshd

CALLS = 30_000


def call():
    def ours():
        times = [0] * CALLS
        for i in range(CALLS):
            began = perf_counter_ns()
            member.call(0, 5)
            times[i] = perf_counter_ns() - began
        return warm(times)

    measure = "call on a busy mailbox; an Open MPI ping-pong"
    with (
        meshd.testing.launch(PROGRAMS / "echo") as (member,),
        mpi_turns("mpi_peer.py", "ping-pong", CALLS, 0) as turn,
    ):
        yield in_turns(measure, ours, lambda: warm(turn()), 0.6, turns=21)


def _cpu_ns(processes):
    total = 0
    for process in processes:
        for thread in process.threads():
            with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
                total += int(file.read().split()[0])
    return total


def _cpu_percent(pid, activity, seconds=4):
    """Of one core, for the daemon and all its workers, while `activity(seconds)` runs."""
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    before, began = _cpu_ns(processes), perf_counter_ns()
    activity(seconds)
    return 100 * (_cpu_ns(processes) - before) / (perf_counter_ns() - began)


def cpu():
    def row(measure, percent, target):
        return Row(measure, f"{percent:.2f}% of a core", "", percent, target, "%")

    def send_tasks(rate, seconds):
        for _ in range(rate * seconds):
            client.task("hello", 0, 1)
            time.sleep(1 / rate)

    with daemon() as (client, pid):
        client.load("hello")
        pids = [member["pid"] for member in client.load("train", n=2)["members"]]
        client.stop("train")
        time.sleep(1)
        yield row("a daemon with 4 resting workers", _cpu_percent(pid, time.sleep), 1)
        for rate in (10, 100):
            percent = _cpu_percent(pid, partial(send_tasks, rate))
            yield row(f"the same at {rate} tasks a second", percent, np.inf)
        os.kill(pids[1], signal.SIGSTOP)
        client.start("train")
        yield row("the same while a member is late", _cpu_percent(pid, time.sleep), 2)


# SIGUSR1 switches the commits that nobody waits for off and on, so that the very same processes,
# on the same cores and pages, are measured both ways.
_SWITCH = """
import math, signal
from meshd.core import pacing
off = False
def switch(*_):
    global off
    off = not off
signal.signal(signal.SIGUSR1, switch)
pacing.Spacing.next_s = property(
    lambda self: math.inf if off else self.due, lambda self, due: setattr(self, "due", due)
)
"""


def commits():
    def rate(seconds):
        os.kill(pid, signal.SIGUSR1)
        first, began = client.status("it")["step"], time.monotonic()
        time.sleep(seconds)
        return (client.status("it")["step"] - first) / (time.monotonic() - began)

    for label, program, seconds, turns in (
        ("train", "train", 0.5, 6 * TURNS),
        ("a PyTorch program", PROGRAMS / "net", 1.0, 4 * TURNS),
        ("a 64 MiB view", PROGRAMS / "ballast", 2.5, 2 * TURNS),
    ):
        with daemon(_SWITCH) as (client, pid):
            client.load(program, n=2, name="it", link="direct")
            time.sleep(1)
            without, with_ = np.transpose([(rate(seconds), rate(seconds)) for _ in range(turns)])
        cost = 100 * (1 - np.median(with_ / without))
        rates = (f"{np.median(side):,.0f} steps/s" for side in (with_, without))
        yield Row(f"the cost of commits, {label}; the same without", *rates, cost, 3, "%")


def task():
    def timed(call):
        times = []
        for _ in range(3000):
            began = perf_counter_ns()
            call()
            times.append(perf_counter_ns() - began)
        return warm(times)

    with ProcessPoolExecutor(1) as pool:
        pool.submit(int).result()
        with daemon() as (client, _):
            client.load("hello")
            ours = partial(timed, lambda: client.task("hello", 0, 5))
            peer = partial(timed, lambda: pool.submit(int).result())
            yield in_turns("task through the socket; ProcessPoolExecutor", ours, peer, 0.7)


def scale():
    def under_load(clients, groups):
        """Every client sends tasks without pause, while one more times a status of all groups."""

        async def pester(name):
            async with meshd.AsyncClient(client._path) as own:
                for arg in itertools.count():
                    if (await own.task(name, 0, arg))["result"] != arg:
                        raise AssertionError("a wrong result")

        async def crowd():
            async with trio.open_nursery() as nursery:
                for index in range(clients):
                    nursery.start_soon(pester, f"g{index % groups}")
                await trio.to_thread.run_sync(observe)
                nursery.cancel_scope.cancel()

        def observe():
            for _ in range(100):
                time.sleep(0.03)
                began = perf_counter_ns()
                client.status()
                times.append((perf_counter_ns() - began) / 1e6)

        times = []
        with daemon() as (client, pid):
            empty = psutil.Process(pid).memory_info().rss
            for index in range(groups):
                client.load(PROGRAMS / "echo", name=f"g{index}")
            trio.run(crowd)
            return np.median(times), (psutil.Process(pid).memory_info().rss - empty) / 2**20

    large, small = under_load(200, 32), under_load(25, 4)
    for what, unit, ours, peer in zip(
        ("status", "added memory"), ("ms", "MiB"), large, small, strict=True
    ):
        measure = f"{what}, 200 busy clients and 32 groups; an eighth of that load"
        yield Row(measure, f"{ours:.1f} {unit}", f"{peer:.1f} {unit}", ours / peer, 8)


MEASURES = (
    small_sums,
    allreduce,
    crowded,
    growth,
    sendrecv,
    alltoall,
    heat,
    channels,
    holds,
    call,
    train,
    start,
    cpu,
    recovery,
    torch_recovery,
    commits,
    memory,
    journal,
    large,
    task,
    scale,
    jobs,
    job_memory,
    pipe_hop,
    pipe_rate,
    history,
    history_memory,
    page,
    sim,
    fit,
    fine_tuning,
    rans,
    ppo,
    spike,
    hosts,
    ddp_on_hosts,
    script_calls,
    script_steps,
    script_start,
    script_snapshots,
    script_recovery,
    script_memory,
)
