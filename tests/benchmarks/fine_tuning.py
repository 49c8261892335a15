"""`meshd.torch` with checkpoints, beside DDP without any. It downloads distilgpt2."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from bench import HERE, PROGRAMS, Row

from support.peers import torchrun_line

_STEPS = 40  # long enough for several commits and checkpoints
_WARM_STEPS = 3


def _shared_bytes():
    """Of all memfds on the machine. Nobody maps the commit store, so PSS would miss it."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["Shmem"].split()[0]) * 1024


def _private_bytes(process):
    with suppress(psutil.Error, OSError):
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))
    return 0


def _train(command):
    """Returns the peak of private and shared memory in bytes, and the mean seconds of a step."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    before, peak = _shared_bytes(), 0
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(command, stdout=output, env=environment) as launcher:
            root = psutil.Process(launcher.pid)
            while launcher.poll() is None:
                private = sum(map(_private_bytes, [root, *root.children(recursive=True)]))
                peak = max(peak, private + _shared_bytes() - before)
                time.sleep(0.1)
        if launcher.returncode:
            raise subprocess.CalledProcessError(launcher.returncode, command)
        output.seek(0)
        clocks = [int(line.split()[-1]) for line in output if "clock" in line]
    return peak, np.diff(clocks[_WARM_STEPS:]).mean() / 1e9


def fine_tuning():
    from huggingface_hub import snapshot_download

    snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    turns = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            flags = "-n", "2", "--steps", str(_STEPS), "--checkpoints", folder
            ours = _train([sys.executable, "-m", "meshd", "run", PROGRAMS / "fine_tune", *flags])
        turns.append((ours, _train([*torchrun_line(2), HERE / "fine_tune_peer.py", str(_STEPS)])))
    (our_bytes, our_s), (peer_bytes, peer_s) = np.median(turns, axis=0)
    memory, step = np.median([np.divide(*turn) for turn in turns], axis=0)
    title = "fine-tuning distilgpt2, 2 members, with checkpoints"
    spelled = (f"{it / 2**30:.1f} GiB" for it in (our_bytes, peer_bytes))
    yield Row(f"{title}: peak memory; DDP", *spelled, memory, 1.8)
    yield Row(f"{title}: a step; DDP", f"{our_s:.2f} s", f"{peer_s:.2f} s", step, 1.0)
