"""The text port's `programs` and `pipes`, in the original meshd's columns."""

import mmap
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from meshd.core.status import State
from meshd.daemon.driver import Driver
from meshd.daemon.entry import GroupEntry

_RATE_WINDOW_S = 0.5


@dataclass(frozen=True)
class _Reading:
    at_s: float
    tasks: float = 0
    cpu_s: float = 0
    tasks_per_s: float = 0
    cores: float = 0


class Listing:
    """Rates are averages since the last listing, or since the load."""

    def __init__(self) -> None:
        self._readings: WeakKeyDictionary[Driver, _Reading] = WeakKeyDictionary()

    def lines(self, entries: Iterable[GroupEntry]) -> list[str]:
        in_order = sorted(entries, key=lambda entry: entry.number)
        return [line for entry in in_order for line in self._three(entry)]

    def _three(self, entry: GroupEntry) -> list[str]:
        driver, workers = entry.driver, entry.driver.local
        status, spec, manifest = driver.status(), driver.spec, driver.spec.manifest
        pid, crashes = status.members[0].pid or 0, sum(member.restarts for member in status.members)
        cpu_s, rss_mb = _usage(pid)
        rates = self._measure(driver, driver.group.tasks_done, cpu_s)
        state = {State.FAILED: "failed", State.STOPPED: "loaded", State.DONE: "loaded"}.get(
            status.state, "running" if driver.group.going else "stopping"
        )
        view_bytes = workers.layouts[0].size_bytes if 0 in workers.layouts else manifest.view_bytes
        fields = (f"{field.name}:{field.kind}:{field.offset:#x}" for field in manifest.field_list)
        counters = (name or "-" for name in (*manifest.counters, "", "", "", "")[:4])
        return [
            f"{entry.number} {spec.name} {state} {manifest.nodes} {manifest.warps} "
            f"{driver.group.kind.policy or 'on_demand'} {rates.tasks_per_s:.1f} "
            f"{spec.image_digest[:16]} 0 0x0+{view_bytes:#x} "
            f"kind native pid {pid} "
            f"cpu {rates.cores:.2f} rss_mb {rss_mb:.1f} spawns {1 + crashes} crashes {crashes} "
            f"exit {max(workers.last_exit, 0)}/{max(-workers.last_exit, 0)} limits 0x0",
            " ".join(["fields", spec.name, *fields]),
            " ".join(["counters", spec.name, *counters]),
        ]

    def _measure(self, driver: Driver, tasks: float, cpu_s: float) -> _Reading:
        now_s, last = time.monotonic(), self._readings.get(driver)
        if last is None or now_s - last.at_s >= _RATE_WINDOW_S:
            last = last or _Reading(driver.opened_s)
            span_s = now_s - last.at_s
            rates = max(0, tasks - last.tasks) / span_s, max(0, cpu_s - last.cpu_s) / span_s
            self._readings[driver] = _Reading(now_s, tasks, cpu_s, *rates)
        return self._readings[driver]


def pipe_lines(entries: Iterable[GroupEntry]) -> list[str]:
    lines = []
    for entry in sorted(entries, key=lambda entry: entry.number):
        name, pipes = entry.driver.spec.name, entry.driver.group.pipes
        if inbox := pipes.inbox:
            capacity, record_bytes, kind = inbox.shape
            lines.append(
                f"inbox {name} type {kind} cap {capacity} rec {record_bytes} head {inbox.received} "
                f"tail {inbox.consumed} len {inbox.received - inbox.consumed} "
                f"full {inbox.times_full} empty {inbox.times_empty} "
                f"fed_by {','.join(inbox.producers) or '-'}"
            )
        if pipes.outbox.feeds:
            lines.append(f"feeds {name} -> {','.join(pipes.outbox.feeds)}")
    return lines


def _usage(pid: int) -> tuple[float, float]:
    """CPU seconds and resident MiB. See proc_pid_stat(5), fields 14, 15 and 24."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return 0.0, 0.0
    ticks = int(stat[11]) + int(stat[12])
    return ticks / os.sysconf("SC_CLK_TCK"), int(stat[21]) * mmap.PAGESIZE / 2**20
