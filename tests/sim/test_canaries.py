"""The simulator can fail: each of these bugs is planted in a copy of the runtime, and found."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import meshd
from support.daemons import cli

CANARIES = {
    "a relay that copies only the newest round": (
        "native/relay.c",
        "uint64_t round = relay->delivered[source] + 1; /* the next one,",
        "uint64_t round = lane_in(relay, source, source)->counter;"
        "relay->delivered[source] = round - 1; /*",
        "runtime",
    ),
    "a counter released before its slot": (
        "native/round.c",
        "round_fill(member, collective);\n        collective->next = TO_RELEASE;\n"
        "        return FILLED;\n    case TO_RELEASE:\n        round_release(member);",
        "round_release(member); collective->next = TO_RELEASE; return RELEASED;"
        "case TO_RELEASE: member->round--; round_fill(member, collective); member->round++;",
        "runtime",
    ),
    "a resumed round computed and applied twice": (
        "worker/stepper.py",
        "step, self.parked = self.parked or self.new_step(), None\n"
        "            try:\n"
        "                check_parked(step.send(None))\n"
        "            except StopIteration:\n",
        "resumed = self.parked\n"
        "            step, self.parked = self.parked or self.new_step(), None\n"
        "            try:\n"
        "                check_parked(step.send(None))\n"
        "            except StopIteration:\n"
        "                if resumed:\n"
        "                    continue\n",
        "result",
    ),
    "a recovery to different commits": (
        "daemon/crew.py",
        "self._buffers.get(commit.buffer, rank)",
        "(self._buffers._regions.get((commit.buffer ^ rank, rank))"
        " or self._buffers.get(commit.buffer, rank))",
        "runtime",
    ),
    "an acknowledged task lost in a recovery": (
        "core/lockstep.py",
        "deque(self._journal.after(self._published_tasks))",
        "deque(e for e in self._journal.after(self._published_tasks) if e.serial in self._callers)",
        "runtime",
    ),
    "an answer before the deputy holds it": (
        "cluster/lead.py",
        "        await self._lead.replicate()\n",
        "        if not self._lead.dispatcher or self._lead.loading:\n"
        "            await self._lead.replicate()\n",
        "runtime",
    ),
}


@pytest.mark.parametrize("canary", CANARIES)
@pytest.mark.slow
def test_it_is_found(canary, tmp_path):
    file, sound, planted, kind = CANARIES[canary]
    copy = shutil.copytree(Path(meshd.__file__).parent, tmp_path / "meshd")
    source = (copy / file).read_text()
    assert source.count(sound) == 1
    (copy / file).write_text(source.replace(sound, planted))
    if file.endswith(".c"):
        flags = ["-D_GNU_SOURCE", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        library = copy / "native/_core.abi3.so"
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, *flags, *copy.glob("native/*.c"), "-o", library], check=True)

    hosts = ("--hosts=3", "--faults=task,host_kill") if file.startswith("cluster") else ()
    flags = "-n3", "--steps=30", "--seeds=60", "--json", *hosts
    done = cli("sim", "train", *flags, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1, done.stderr
    assert kind in [finding["kind"] for finding in json.loads(done.stdout)["findings"]]
