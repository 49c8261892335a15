"""`spike` beside nengo-loihi's emulator, on one network of 4,096 neurons."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from bench import HERE, Row, daemon

PEER = Path(sys.prefix, "nengo/bin/python")  # an environment of its own, made by `make bench`
SIZE, FAN_OUT, TURNS = 1024, 100, 5


def write_network(path, blocks):
    """A ring of blocks. Each neuron fires at about 15 Hz, into 100 neurons of the next block."""
    rng, names = np.random.default_rng(0), [f"b{number}" for number in range(blocks)]
    neuron = {"size": SIZE, "decay_u": 740, "decay_v": 200, "threshold": 2**17, "refractory": 2}
    network = {
        "blocks": [
            {"name": name, **neuron, "bias": rng.integers(6000, 8000, SIZE).tolist()}
            for name in names
        ],
        "connections": [
            {
                "from": source,
                "to": target,
                "sources": np.arange(SIZE).repeat(FAN_OUT).tolist(),
                "targets": rng.random((SIZE, SIZE)).argsort()[:, :FAN_OUT].ravel().tolist(),
                "weights": (64 * rng.integers(-8, 9, SIZE * FAN_OUT)).tolist(),
            }
            for source, target in zip(names, names[1:] + names[:1], strict=True)
        ],
        "probes": [{"name": "out", "block": "b0", "key": "spiked"}],
    }
    path.write_text(json.dumps(network))
    return str(path)


def ours(client, name, steps):
    began = time.perf_counter()
    client.advance(name, steps)
    return steps / (time.perf_counter() - began)


def theirs(path):
    command = [PEER, HERE / "nengo_peer.py", path, "300"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def spike():
    with tempfile.TemporaryDirectory() as folder, daemon() as (client, _):
        small, large = (write_network(Path(folder, f"{n}.json"), n) for n in (4, 40))
        for name, path in (("small", small), ("large", large)):
            client.load("spike", name=name, set={"network": path, "history": 100})
        spikes = client.advance("small", 300)["members"][0]["counters"]["spikes"]
        turns = [
            (ours(client, "small", 4000), theirs(small), ours(client, "large", 400))
            for _ in range(TURNS)
        ]
    if spikes != turns[0][1]["spikes"]:
        raise RuntimeError(f"the two did different work: {spikes} and {turns[0][1]} spikes")
    fast, peer, slow = np.median([(a, b["rate"], c) for a, b, c in turns], 0)
    yield Row(
        "spike, 4,096 neurons; nengo-loihi's emulator", f"{fast:,.0f} steps/s",
        f"{peer:,.0f} steps/s", fast / peer, 10, at_least=True,
    )  # fmt: skip
    yield Row(
        "spike, a step of 40,960 neurons; of 4,096", f"{1e6 / slow:.0f} µs", f"{1e6 / fast:.0f} µs",
        fast / slow, math.inf,
    )  # fmt: skip
