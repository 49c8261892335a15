"""Jobs, beside ProcessPoolExecutor and the ideal."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from bench import PROGRAMS, Row, daemon


def _nothing(item):
    pass


def _pool_rate(count=20_000):
    began = time.monotonic()
    with ProcessPoolExecutor(2) as pool:
        assert sum(1 for _ in pool.map(_nothing, range(count))) == count
    return count / (time.monotonic() - began)


def _run_rate(count=500_000):
    """Of the whole command, from its start until results.jsonl is written."""
    with tempfile.TemporaryDirectory() as folder:
        flags = "-n2", f"--items={count}", f"--checkpoints={folder}/saved", f"--out={folder}"
        command, began = (
            [sys.executable, "-m", "meshd", "run", PROGRAMS / "items"],
            time.monotonic(),
        )
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
        return count / (time.monotonic() - began)


def jobs():
    ours, peer = np.transpose([(_run_rate(), _pool_rate()) for _ in range(5)])
    rates = (f"{np.median(side):,.0f} items/s" for side in (ours, peer))
    measure = "empty items, 2 members, with checkpoints; ProcessPoolExecutor.map"
    yield Row(measure, *rates, np.median(ours / peer), 10, at_least=True)

    with daemon() as (client, _):
        client.load(PROGRAMS / "items", n=2, set={"seconds": 0.01})
        rates = []
        for _ in range(3):
            began = time.monotonic()
            client.job_wait(client.job_submit("items", 1000)["job"])
            rates.append(1000 / (time.monotonic() - began))
    rate = np.median(rates)
    measure = "items of 10 ms, 2 members; the ideal"
    yield Row(measure, f"{rate:.1f} items/s", "200 items/s", rate / 200, 0.95, at_least=True)


def job_memory():
    def peak_mib(count):
        with daemon() as (client, pid):
            client.load(PROGRAMS / "items", n=2)
            assert sum(1 for _ in client.map("items", count)) == count
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024

    large, small = peak_mib(1_000_000), peak_mib(100_000)
    measure = "the daemon's peak memory, a million items; a hundred thousand"
    yield Row(measure, f"{large:.0f} MiB", f"{small:.0f} MiB", large / small, 2)
