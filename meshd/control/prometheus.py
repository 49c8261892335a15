"""What /metrics says about the groups."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from meshd.control.dispatch import Dispatcher
from meshd.core.status import GroupStatus, State
from meshd.daemon.entry import GroupEntry
from meshd.daemon.latency import BOUNDS_S


class _Shown(NamedTuple):
    began_s: float  # tells one of the group's drivers from the next
    offset: float
    value: float


class GroupCollector(Collector):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._shown: WeakKeyDictionary[GroupEntry, dict[object, _Shown]] = WeakKeyDictionary()
        self._shown_of_others: dict[str, dict[object, _Shown]] = {}  # groups that other hosts lead
        self.statuses: list[Any] = []  # for the next `collect`

    def _never_falling(
        self, entry: GroupEntry | None, group: str, series: object, count: float
    ) -> float:
        """Prometheus takes a fall for a restart, and counts everything again. So a counter waits
        while a recovery repeats steps, and after a reset or an upgrade it goes on from there."""
        all_shown = self._shown.setdefault(entry, {}) if entry else self._shown_of_others[group]
        began_s = entry.driver.opened_s if entry else 0.0
        shown = all_shown.get(series, _Shown(began_s, 0, 0))
        offset = shown.offset if shown.began_s == began_s else max(0, shown.value - count)
        all_shown[series] = _Shown(began_s, offset, max(shown.value, offset + count))
        return all_shown[series].value

    def collect(self) -> Iterator[Metric]:
        entries = {entry.driver.spec.name: entry for entry in self._dispatcher.entries()}
        groups = [_as_status(status) for status in self.statuses]
        self._shown_of_others = {it.name: self._shown_of_others.get(it.name, {}) for it in groups}
        members = [((g.name, str(m.rank)), g, m) for g in groups for m in g.members]

        def family(kind: Any, name: str, meaning: str, labels: str, rows: Any) -> Metric:
            metric: Metric = kind(f"meshd_{name}", meaning, labels=labels.split())
            for values, number in rows:
                if kind is CounterMetricFamily:
                    number = self._never_falling(
                        entries.get(values[0]), values[0], (name, *values), number
                    )
                kind.add_metric(metric, values, number)
            return metric

        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, field in (
            (gauge, "step", "Steps that all members have finished.", "step"),
            (counter, "recoveries", "Times that the group went back to a commit.", "recoveries"),
            (counter, "beats_published", "Beats of the policy that were published.", "published"),
            (counter, "beats_missed", "Beats of the policy that were dropped.", "missed"),
        ):
            yield family(
                kind, name, meaning, "group", (([g.name], getattr(g, field)) for g in groups)
            )
        rows: Any = (([g.name, state], g.state is state) for g in groups for state in State)
        yield family(gauge, "state", "1 for the state that the group is in.", "group state", rows)
        rows = (([g.name, name], value) for g in groups for name, value in g.metrics.items())
        yield family(gauge, "program_metric", "The program's own metrics.", "group metric", rows)
        rows = ((who, m.restarts) for who, _, m in members)
        yield family(counter, "restarts", "Workers that were replaced.", "group rank", rows)
        rows = ((who, m.round_wait_s) for who, _, m in members)
        yield family(
            counter, "round_wait_seconds", "Time asleep, waiting for peers.", "group rank", rows
        )
        rows = ((who, m.rank in g.waiting_for) for who, g, m in members)
        yield family(
            gauge, "late", "1 while the others are waiting for this rank.", "group rank", rows
        )
        rows = ((who, m.counters.get("steps", 0)) for who, _, m in members)
        yield family(counter, "steps", "Steps that the member has run.", "group rank", rows)
        rows = (([*who, name], n) for who, _, m in members for name, n in m.counters.items())
        yield family(counter, "program_events", "The member's counters.", "group rank event", rows)

        latency = HistogramMetricFamily(
            "meshd_task_latency_seconds", "From a client's task to its result.", labels=["group"]
        )
        for name, entry in entries.items():
            buckets = zip(
                [*map(str, BOUNDS_S), "+Inf"], accumulate(entry.latencies.counts), strict=True
            )
            latency.add_metric([name], list(buckets), entry.latencies.total_s)
        yield latency


def _as_status(status: dict[str, Any]) -> GroupStatus:
    return msgspec.convert(status, GroupStatus)
