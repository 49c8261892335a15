"""From a SIGKILL until the group works again, beside starting Python and importing its library."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from time import perf_counter_ns

from bench import PROGRAMS, daemon, in_turns, until


def _kill(client, ranks):
    """Returns the status before, the time of the kill, and the step that the group had reached."""
    before = until(lambda: (now := client.status("it"))["state"] == "running" and now)
    began = perf_counter_ns()
    for rank in ranks:
        with suppress(ProcessLookupError):  # the daemon has been quicker
            os.kill(before["members"][rank]["pid"], signal.SIGKILL)
    return before, began, max(before["step"], client.status("it")["step"])


def _recoveries(client, *, ranks=(0, 1), beyond=True, twice=False):
    def progressed():
        now = client.status("it")
        recovered = now["recoveries"] > before["recoveries"] and now["state"] == "running"
        return recovered and now["step"] > (reached if beyond else now["committed_step"])

    times = []
    for _ in range(3):
        time.sleep(random.uniform(0.5, 1.5))  # any moment between two commits
        earlier = 0
        if twice:
            earlier = _kill(client, ranks)[2]
            time.sleep(0.1)
        before, began, reached = _kill(client, ranks)
        reached = max(reached, earlier)
        until(progressed)
        times.append(perf_counter_ns() - began)
    return times


def _import(client, library):
    client.stop("it")
    time.sleep(0.5)
    began = perf_counter_ns()
    subprocess.run([sys.executable, "-c", f"import {library}"], check=True)
    took = perf_counter_ns() - began
    client.start("it")
    return [took]


def recovery():
    new_step = "to a step never reached before"
    with daemon() as (client, _):
        client.load("train", n=2, name="it")
        for what, how, target in (
            ("SIGKILL of one member to stepping again", {"ranks": [0], "beyond": False}, 0.5),
            (f"SIGKILL of all members {new_step}", {}, 0.3),
            (f"a second SIGKILL 100 ms later {new_step}", {"twice": True}, 0.3),
        ):
            ours, peer = partial(_recoveries, client, **how), partial(_import, client, "numpy")
            yield in_turns(f"train, {what}; python -c 'import numpy'", ours, peer, target, "ms")


def torch_recovery():
    new_step = "to a step never reached before"
    with daemon() as (client, _):
        client.load(PROGRAMS / "net", n=2, name="it")
        until(lambda: client.status("it")["step"] > 2000)
        measure = f"a PyTorch program, SIGKILL of all members {new_step}; python -c 'import torch'"
        ours, peer = partial(_recoveries, client), partial(_import, client, "torch")
        yield in_turns(measure, ours, peer, 0.2, "ms")
