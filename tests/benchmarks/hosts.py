"""Two daemons on loopback, beside Open MPI over plain TCP and gloo."""

import json
import math
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench import HERE, PROGRAMS, in_turns, mpi_turns, warm
from scripts import LARGE

from support.clusters import Cluster
from support.peers import torchrun_line

_SUMS = {
    "TLS": (("20 B", 5, 5000, 1.5), ("4 MiB", 1 << 20, 40, 5)),
    "unencrypted": (("20 B", 5, 5000, math.inf), ("4 MiB", 1 << 20, 40, 1.5)),
}


@contextmanager
def _two_hosts(security):
    flags = ["--unencrypted"] * (security == "unencrypted")
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        yield cluster.form("ab", *flags)[0].client, Path(folder)


def _our_sums(client, name):
    client.advance(name, 1)
    return warm(client.get(name, "times")["values"])


def hosts():
    for security, sums in _SUMS.items():
        with _two_hosts(security) as (client, _):
            for size, floats, calls, target in sums:
                name, settings = f"sum{floats}", {"calls": calls, "floats": floats}
                client.load(PROGRAMS / "calls", n=2, name=name, set=settings)
                time.sleep(1)  # until the next spares are warm
                with mpi_turns("mpi_peer.py", "allreduce", calls, floats, transport="TCP") as peer:
                    yield in_turns(
                        f"allreduce, {size}, two daemons, {security}; Open MPI over TCP",
                        partial(_our_sums, client, name), lambda turn=peer: warm(turn()), target,
                    )  # fmt: skip


def ddp_on_hosts():
    def ours():
        position = client.logs("ddp")["next"]
        fifo.write(b"..")
        while True:
            answer = client.logs("ddp", after=position)
            if times := [it["text"] for it in answer["lines"] if it["text"].startswith("[")]:
                return json.loads(times[0])
            position = answer["next"]

    gloo = torchrun_line(2, "--no-python", timed=True)
    with _two_hosts("unencrypted") as (client, folder):
        os.mkfifo(turns := folder / "turns")
        script = [os.fsencode(str(it)) for it in (HERE / "ddp_peer.py", turns, LARGE, 8)]
        environment = [b"=".join(item) for item in os.environb.items()]
        python, cwd = [os.fsencode(sys.executable)], os.fsencode(folder)
        client.exec(python, script, cwd, environment=environment, n=2, name="ddp")
        with (
            turns.open("wb", buffering=0) as fifo,
            mpi_turns("ddp_peer.py", LARGE, 8, line=gloo) as peer,
        ):
            ours()
            measure = "a DDP step, 17 million parameters, two daemons, unencrypted; gloo"
            yield in_turns(measure, ours, peer, 1.0, "ms")
