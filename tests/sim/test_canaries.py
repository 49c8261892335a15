"""The simulator can fail: each of these bugs is planted in a copy of the runtime, and found."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import meshd
from support.daemons import GOSSIP, cli

_JOURNAL_SEARCH = "--seeds=200", "--faults=task,daemon_kill,torn_write"

# The file, the sound code, the planted code, the kind of finding, and any further flags.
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
        "                check_parked(step, step.send(None))\n"
        "            except StopIteration:\n",
        "resumed = self.parked\n"
        "            step, self.parked = self.parked or self.new_step(), None\n"
        "            try:\n"
        "                check_parked(step, step.send(None))\n"
        "            except StopIteration:\n"
        "                if resumed:\n"
        "                    continue\n",
        "result",
    ),
    "a recovery that gives a rank other bytes than it committed": (
        "daemon/commit_store.py",
        "        self.store._tidy()\n",
        "        for kept in self.pieces.values():\n"
        "            self.store._free[kept.room_bytes].append(kept.offset)\n",
        "runtime",
    ),
    "an acknowledged task lost in a recovery": (
        "core/kinds/tasks_at_holds.py",
        "deque(self.log.uncommitted.values())",
        "deque(filter(self.is_new, self.log.uncommitted.values()))",
        "runtime",
    ),
    "an answer before the deputy holds it": (
        "core/durability.py",
        "if not self._persistence.replicated:\n            self._safe = self._appended",
        "if True:\n            self._safe = self._appended",
        "runtime",
        "--hosts=3",
        "--faults=task,host_kill",
    ),
    "a reply before its record is written": (
        "core/durability.py",
        "self._held[0].version <= self._safe and",
        "self._held[0].version <= self._version and",
        "runtime",
        *_JOURNAL_SEARCH,
    ),
    "a reply before its record is synced": (
        "daemon/storage/disk.py",
        "        self.sync(path)\n        if not at:",
        "        if not at:\n            self.sync(path)",
        "runtime",
        *_JOURNAL_SEARCH,
    ),
    "a torn last record that is believed": (
        "daemon/storage/segments.py",
        "return record if checksum == _checksum(record, offset) else None",
        "return record",
        "runtime",
        *_JOURNAL_SEARCH,
    ),
}

# These need a program with messages.
OF_MESSAGES = {
    "a channel's counter released before its bytes": (
        "native/transfer.c",
        "        fill(transfer);\n        transfer->unreleased = true;\n        return FILLED;\n"
        "    }\n    channel_release(member, transfer->to);",
        "static char zeros[1 << 20]; struct transfer blank = *transfer;"
        "blank.payload = (void *)zeros;"
        "uint64_t *written = &member->peers[transfer->to].written, before = *written;"
        "fill(&blank); channel_release(member, transfer->to); *written = before;"
        "transfer->unreleased = true; return RELEASED; } fill(transfer);",
        "result",
    ),
    "a receiver that never hands room back": (
        "native/channel.c",
        "if (peer->read - peer->taken >= member->geometry.channel_bytes / 4)",
        "if (false)",
        "mismatch",
    ),
    "a send that returns while its memory is still lent": (
        "native/transfer.c",
        "channel_is_empty(transfer->member, transfer->to)",
        "true",
        "result",
    ),
    "a broken line that nobody reports": (
        "cluster/ranks/peer_links.py",
        "self._on_lines(events.LineBroke(rank, far))",
        "pass",
        "stuck",
        "--hosts=3",
        "--faults=lost_connection",
        "--seeds=8",
    ),
    "a deadlock declared while a message is on its way": (
        "core/deadlock.py",
        "stall.seen == tuple(stalls[other].released[rank] for other in range(size))",
        "True",
        "result",
        "--faults=slow_link",
    ),
    "a hold at the lowest step that a member has begun": (
        "daemon/workers/local.py",
        "max(member.mailbox.hold() for",
        "min(member.mailbox.hold() for",
        "result",
        "--faults=task,stop",
    ),
    "a member that begins a step during a hold": (
        "native/ring.c",
        "if (ring_is_holding(node->ring)) return HELD;",
        "",
        "result",
        "--hosts=3",
        "--faults=task,stop",
    ),
}

_OF_CRASHES = "--seeds=150", "--faults=kill,daemon_kill,torn_write"

OF_JOBS = {
    "a lost lease whose items are not queued again": (
        "core/jobs/queue.py",
        "job.put_back(first, index := first + begun - 1)",
        "index = first + begun - 1",
        "stuck",
        "--seeds=12",
    ),
    "a restart that forgets which items had ended": (
        "daemon/storage/job_files.py",
        "job.resume(now_s)",
        "pass",
        "runtime",
        *_OF_CRASHES,
    ),
    "an outcome that is told before it is synced": (
        "daemon/storage/home.py",
        "is_durable=self.state is not None",
        "is_durable=False",
        "stuck",
        *_OF_CRASHES,
    ),
}

# These need a program that consumes and pushes.
OF_PIPES = {
    "a record that leaves before the journal has it": (
        "core/durability.py",
        "if self._persistence.journal:\n            self._held.append(_Held(self._version, then",
        "if False:\n            self._held.append(_Held(self._version, then",
        "result",
        *_OF_CRASHES,
    ),
    "a recovery that numbers its records anew": (
        "core/kinds/piping.py",
        "_Epoch(start.pushed, start.consumed)",
        "_Epoch(self._ends.outbox.last, start.consumed)",
        "result",
    ),
    "an inbox that forgets what it has had": (
        "core/pipes/inbox.py",
        "self.sources: Sources = dict(saved.state.sources)",
        "self.sources: Sources = {}",
        "runtime",
        *_OF_CRASHES,
    ),
    "a restart that consumes the journal's records twice": (
        "core/pipes/ends.py",
        "sum(it.arg for it in later if it.op == OP_RECORDS)",
        "0",
        "runtime",
        *_OF_CRASHES,
    ),
}
PROGRAMS = {
    **dict.fromkeys(OF_MESSAGES, GOSSIP), **dict.fromkeys(OF_JOBS, "collatz"),
    **dict.fromkeys(OF_PIPES, "filter"),
}  # fmt: skip
CANARIES |= OF_MESSAGES | OF_JOBS | OF_PIPES


@pytest.mark.parametrize("canary", CANARIES)
@pytest.mark.slow
def test_it_is_found(canary, tmp_path):
    file, sound, planted, kind, *more = CANARIES[canary]
    copy = shutil.copytree(Path(meshd.__file__).parent, tmp_path / "meshd")
    source = (copy / file).read_text()
    assert source.count(sound) == 1
    (copy / file).write_text(source.replace(sound, planted))
    if file.endswith(".c"):
        flags = ["-D_GNU_SOURCE", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        library = copy / "native/_core.abi3.so"
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, *flags, *copy.glob("native/*.c"), "-o", library], check=True)

    flags = "-n3", "--steps=30", "--seeds=60", "--json", *more
    program = PROGRAMS.get(canary, "train")
    done = cli("sim", program, *flags, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1, done.stderr
    assert kind in [finding["kind"] for finding in json.loads(done.stdout)["findings"]]
