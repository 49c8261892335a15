"""Ordinary programs print under exec, with and without chaos, what they print under their own
launchers: `beside_peers.py [NAME]...`. Where sums have another order, exec must agree with
itself."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support.peers import exec_line, mpirun_line, torchrun_line

PROGRAMS = Path(__file__).parent / "programs"
CASES = {
    "halo": (4, [PROGRAMS / "halo.py", "30000"]),
    "master": (4, [PROGRAMS / "master.py", "1500"]),
    "pool": (4, ["-m", "mpi4py.futures", PROGRAMS / "pool.py", "600"]),
    **{how: (2, [PROGRAMS / "learners.py", how, "8"]) for how in ("workers", "zero", "fsdp")},
    "trainer": (2, [PROGRAMS / "trainer.py"]),
}


def run(line):
    """What it prints, apart from its rates, and how often it has recovered."""
    with tempfile.TemporaryDirectory() as folder:
        line = ["env", f"TMPDIR={folder}", *line]
        done = subprocess.run(
            line, cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        if done.returncode:
            sys.exit(f"{line} exited {done.returncode}:\n{done.stderr[-3000:]}")
        status = Path(folder, "status")
        recoveries = json.loads(status.read_text())["recoveries"] if status.exists() else 0
    return re.sub(r".*train_runtime.*\n", "", done.stdout), recoveries


def ours(size, script, *options):
    return run([*exec_line(size, "--status", "status", *options), *script])


def main():
    is_good = True
    for name in sys.argv[1:] or CASES:
        size, script = CASES[name]
        is_torch = size == 2
        calm, _ = ours(size, script)  # first, since it may download what the peer cannot reach
        peer = torchrun_line(size) if is_torch else [*mpirun_line(size), sys.executable]
        theirs, _ = run(["HF_HUB_OFFLINE=1", *peer, *script])
        rough, recoveries = ours(size, script, "--chaos", "1")
        verdicts = {
            "as its own launcher": calm == theirs != "",
            f"through {recoveries} recoveries": rough == calm,
        }
        if is_torch:
            verdicts["twice alike at 3 ranks"] = (
                ours(3, script)[0] == ours(3, script, "--chaos", "2")[0]
            )
        print(name, verdicts, flush=True)
        is_good &= all(verdicts.values())
    return not is_good


if __name__ == "__main__":
    sys.exit(main())
