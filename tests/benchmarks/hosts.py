"""A round between two daemons over TLS, beside gloo and Open MPI over TCP."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from bench import HERE, PROGRAMS, in_turns, mpi_turns, warm

from support.clusters import Cluster


def gloo(calls, floats):
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder, "meet"), str(calls), str(floats)
        command = [sys.executable, HERE / "gloo_peer.py", *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen([*command, "1"], env=environment, stdout=subprocess.DEVNULL):
            done = subprocess.run(
                [*command, "0"], env=environment, stdout=subprocess.PIPE, check=True
            )
    return warm(json.loads(done.stdout))


def open_mpi(calls, floats):
    with mpi_turns("mpi_peer.py", "allreduce", calls, floats, transport="TCP") as turn:
        return warm(turn())


def hosts():
    def ours(name):
        client.advance(name, 1)
        return warm(client.get(name, "times")["values"])

    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        client = cluster.form("ab")[0].client
        for size, floats, calls, target in (("20 B", 5, 2000, 0.5), ("4 MiB", 1 << 20, 40, 2)):
            name = f"sum{floats}"
            client.load(PROGRAMS / "calls", n=2, name=name, set={"calls": calls, "floats": floats})
            time.sleep(1)  # until the next spares are warm
            measure = f"allreduce, {size}, two daemons over TLS"
            peers = (
                ("gloo", partial(gloo, calls, floats), target),
                ("Open MPI over TCP", partial(open_mpi, calls, floats), math.inf),
            )
            for peer, theirs, bound in peers:
                yield in_turns(f"{measure}; {peer}", partial(ours, name), theirs, bound, turns=3)
