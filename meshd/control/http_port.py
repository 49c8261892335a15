"""The HTTP port. It only reads: the live page, /healthz, /status and /metrics."""

import ipaddress
import logging
import re
import socket
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple
from urllib.parse import parse_qs
from weakref import WeakKeyDictionary

import msgspec
import trio
from hypercorn.config import Config
from hypercorn.trio import serve as serve_asgi
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from meshd.control import methods, page
from meshd.control.dispatch import Dispatcher
from meshd.core.status import GroupStatus, State
from meshd.daemon.entry import GroupEntry
from meshd.daemon.latency import BOUNDS_S
from meshd.errors import Error

_RESTART_S = 0.1
_TEXT = b"text/plain; charset=utf-8"
_JSON = b"application/json"
# Any other name for a loopback port may be that of a web site, which would then read the logs.
_LOCAL_HOST = re.compile(rb"(localhost|[0-9.]+|\[[0-9a-f:]+\])(:[0-9]+)?", re.IGNORECASE)


class _Shown(NamedTuple):
    began_s: float  # tells one of the group's drivers from the next
    offset: float
    value: float


class _Groups(Collector):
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


async def serve(dispatcher: Dispatcher, listener: socket.socket) -> None:
    registry = CollectorRegistry()
    registry.register(groups := _Groups(dispatcher))
    ProcessCollector(registry=registry)

    is_private = ipaddress.ip_address(listener.getsockname()[0]).is_loopback

    async def live(scope: Any) -> tuple[int, bytes, bytes]:
        if is_private and not _LOCAL_HOST.fullmatch(dict(scope["headers"]).get(b"host", b"")):
            return 403, _TEXT, b"Open this page as localhost, or by its IP address.\n"
        detailed = parse_qs(scope["query_string"].decode("latin-1")).get("group", [])
        return 200, _JSON, msgspec.json.encode(await page.news(dispatcher, detailed))

    async def respond(scope: Any) -> tuple[int, bytes, bytes]:
        method, path = scope["method"], scope["path"]
        if method not in ("GET", "HEAD"):
            return 405, _TEXT, b"this port only reads; use the control socket\n"
        if found := page.file_at(path):
            return 200, *found
        if path == "/live":
            return await live(scope)
        if path == "/healthz":
            return 200, _TEXT, b"ok\n"
        if path == "/status":
            return 200, _JSON, msgspec.json.encode(await dispatcher.perform(methods.Status()))
        if path == "/metrics":
            groups.statuses = (await dispatcher.perform(methods.Status()))["groups"]
            return 200, b"text/plain; version=0.0.4; charset=utf-8", generate_latest(registry)
        return 404, _TEXT, b"there is /, /healthz, /status and /metrics\n"

    async def app(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            while True:
                await send({"type": f"{(await receive())['type']}.complete"})
        if scope["type"] == "http":
            try:
                status, kind, body = await respond(scope)
            except Error as error:
                status, kind, body = 503, _TEXT, f"{error}\n".encode(errors="replace")
            headers = [
                (b"content-type", kind),
                (b"content-length", b"%d" % len(body)),
                (b"x-content-type-options", b"nosniff"),
                (b"content-security-policy", page.POLICY),
                (b"cache-control", b"no-cache"),
                (b"allow", b"GET, HEAD"),
            ]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    config = Config()
    config.errorlog = logging.Logger("silent", logging.CRITICAL)
    while True:  # whatever a client does to the HTTP server, the daemon goes on
        config.bind = [f"fd://{listener.dup().detach()}"]
        try:
            await serve_asgi(app, config)
        except Exception:
            await trio.sleep(_RESTART_S)
