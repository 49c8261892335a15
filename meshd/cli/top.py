"""`meshd top`."""

import asyncio
import math
import time
from collections import deque
from datetime import timedelta
from operator import itemgetter
from typing import Any, ClassVar

from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.widgets import DataTable, Footer, Static

from meshd.cli.job_text import rate_text
from meshd.cli.show import Result, metrics_text, missed_beats_text, snapshot_text, waits_text
from meshd.control.address import SocketPath
from meshd.control.client import Client
from meshd.errors import Error
from meshd.text import log_line, name_ranks, printable

_REFRESH_S = 0.5
_TIMEOUT_S = 5.0
_CONFIRM_S = 3.0
_POINTS = 200
_BARS = "▁▂▃▄▅▆▇█"
_JOBS_SHOWN = 5
_COLOURS = {
    "running": "green", "recovering": "yellow", "failed": "red", "done": "cyan",
    "done-with-failures": "red",
}  # fmt: skip


def _text(value: object, style: str = "") -> Text:
    """Never markup, and never a control character."""
    return Text(printable(str(value)), style, no_wrap=True, overflow="ellipsis")


def sparkline(values: list[float]) -> str:
    finite = [value / 2 for value in values if math.isfinite(value)]  # halved: no overflow below
    low, span = min(finite, default=0), max(finite, default=0) - min(finite, default=0)
    return "".join(
        _BARS[round((value / 2 - low) / (span or 1) * 7)] if math.isfinite(value) else " "
        for value in values
    )


def _records(status: Result) -> int:
    pipes = status["pipes"] or {}
    return int(pipes.get("consumed") or pipes.get("pushed") or 0)


def _time_text(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))


class History:
    """What successive statuses of one group add up to."""

    def __init__(self) -> None:
        self.curves: dict[str, deque[float]] = {}
        self._seen: deque[tuple[float, Result]] = deque(maxlen=4)

    def add(self, status: Result) -> None:
        last = self._seen[-1][1] if self._seen else None
        if last is None or (last["step"], last["metrics"]) != (status["step"], status["metrics"]):
            for name, value in status["metrics"].items():
                self.curves.setdefault(name, deque(maxlen=_POINTS)).append(value)
        self._seen.append((time.monotonic(), status))

    def rate(self, read: Any) -> float:
        (then, old), (now, new) = self._seen[0], self._seen[-1]
        if now == then or len(old["members"]) != len(new["members"]):
            return 0.0
        return max(0.0, float(read(new) - read(old)) / (now - then))


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    DataTable, Static { border: round $primary-darken-1; padding: 0 1; background: $background; }
    DataTable, #members { height: auto; max-height: 35%; }
    #curves { height: auto; max-height: 8; }
    #jobs { height: auto; display: none; }
    #log { height: 1fr; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        ("s", "command('start')", "start"),
        ("x", "command('stop')", "stop"),
        ("r", "reset", "reset"),
        ("q", "quit", "quit"),
    ]

    def __init__(self, socket: SocketPath) -> None:
        super().__init__()
        self._socket = socket
        self._client = Client(socket, timeout=_TIMEOUT_S)
        self._groups: list[Result] = []
        self._histories: dict[str, History] = {}
        self._reset_asked: tuple[str, float] = ("", 0.0)
        self._group_table: DataTable[Text] = DataTable(
            id="groups", cursor_type="row", cursor_foreground_priority="renderable"
        )
        self._member_pane = Static(id="members")
        self._job_pane = Static(id="jobs")
        self._curve_pane, self._log_pane = Static(id="curves"), Static(id="log")

    def compose(self) -> ComposeResult:
        panes = self._job_pane, self._member_pane, self._curve_pane, self._log_pane
        for widget in (self._group_table, *panes):
            widget.border_title = widget.id
            yield widget
        yield Footer()

    def on_mount(self) -> None:
        self.run_worker(self._follow())

    def _chosen(self) -> Result | None:
        row = self._group_table.cursor_row
        return self._groups[row] if 0 <= row < len(self._groups) else None

    async def _follow(self) -> None:
        while True:
            pane = self._log_pane
            try:
                groups = (await asyncio.to_thread(self._client.status))["groups"]
                jobs = (await asyncio.to_thread(self._client.jobs))["jobs"]
                lines = max(1, pane.content_size.height)
                log = (await asyncio.to_thread(self._client.logs, None, lines))["lines"]
            except (Error, TimeoutError) as error:
                self._show_groups([])
                pane.update(_text(error, "red"))
            else:
                self._show_groups(groups)
                self._show_jobs(jobs)
                width = pane.content_size.width
                pane.update(_text("\n".join(log_line(**line)[11:][:width] for line in log)))
            await asyncio.sleep(_REFRESH_S)

    def _show_groups(self, groups: list[Result]) -> None:
        if not self._group_table.is_attached:  # the app is closing
            return
        chosen, names = self._chosen(), [group["name"] for group in groups]
        self._groups = groups
        self._histories = {name: self._histories.get(name) or History() for name in names}
        table = self._group_table.clear(columns=True)
        table.add_columns("name", "state", "n", "step", "rate", "recoveries", "")
        for group in groups:
            history = self._histories[group["name"]]
            history.add(group)
            field, unit = (
                ("published", "beats") if group["committed_step"] is None else ("step", "steps")
            )
            late = group["waiting_for"]
            news = f"waiting for {name_ranks(late)}" if late else metrics_text(group["metrics"])
            if group["missed"]:
                news = ", ".join(filter(None, [missed_beats_text(group), news]))
            if pipes := group.get("pipes"):
                news = ", ".join(filter(None, [*waits_text(pipes), news]))
                if not group["step"]:
                    field, unit = "records", "records"
            if script := group.get("script"):
                field, unit, news = "step", "calls", snapshot_text(script)
            rate = history.rate(_records if field == "records" else itemgetter(field))
            table.add_row(
                _text(group["name"], "bold"),
                _text(group["state"], _COLOURS.get(group["state"], "")),
                _text(len(group["members"])),
                _text(f"{group['step']:,}" if field == "step" else ""),
                _text(f"{rate:,.0f} {unit}/s"),
                _text(group["recoveries"]),
                _text((group["error"] or news).partition("\n")[0], "yellow" if late else ""),
            )
        if chosen and chosen["name"] in names:
            table.move_cursor(row=names.index(chosen["name"]))
        self._show_chosen()

    def _show_jobs(self, jobs: list[Result]) -> None:
        table = Table("job", "group", "state", "", "items", "failed", "rate", "left", box=None)
        for column in table.columns:
            column.no_wrap = bool(column.header)  # so the bar gives way first
        newest_first = sorted(jobs, key=lambda job: job["state"] == "running")[::-1]
        for job in newest_first[:_JOBS_SHOWN]:
            ended, total, is_running = (
                job["done"] + job["failed"],
                job["items"],
                job["state"] == "running",
            )
            has_end = is_running and total and job["rate"]
            table.add_row(
                _text(job["job"]),
                _text(job["name"], "bold"),
                _text(job["state"], _COLOURS.get(job["state"], "")),
                ProgressBar(total, ended, width=12) if total else "",
                _text(f"{ended:,}" + (f"/{total:,}" if total else "")),
                _text(f"{job['failed']:,}", "red" if job["failed"] else ""),
                _text(f"{rate_text(job['rate'])}/s"),
                _text(_time_text((total - ended) / job["rate"]) if has_end else ""),
            )
        self._job_pane.display = bool(jobs)
        self._job_pane.update(table)

    def on_data_table_row_highlighted(self) -> None:
        self._show_chosen()

    def _show_chosen(self) -> None:
        pane = self._curve_pane
        table = Table("rank", "pid", "restarts", "digest", "asleep", "", "counters", box=None)
        for column in table.columns[:-1]:
            column.no_wrap = True  # so the counters give way first
        if not (group := self._chosen()):
            self._member_pane.update(table)
            pane.update(_text("no groups are loaded; try `meshd load train -n 2`"))
            return
        history, late = self._histories[group["name"]], group["waiting_for"]
        for member in sorted(group["members"], key=lambda member: member["rank"] not in late):
            rank = member["rank"]  # the late come first, in case not all fit
            asleep = history.rate(lambda status, rank=rank: status["members"][rank]["round_wait_s"])
            role = (
                f"late by {group['waited_s']} s"
                if rank in late
                else f"waits for {name_ranks(late)}"
            )
            table.add_row(
                *map(_text, (rank, member["pid"] or "", member["restarts"])),
                _text((member["digest"] or "")[:12]),
                _text(f"{min(asleep, 1):.0%}"),
                _text(role if late else "", "red" if rank in late else "yellow"),
                _text("  ".join(f"{name} {n}" for name, n in member["counters"].items() if n)),
            )
        self._member_pane.update(table)
        room = max(10, pane.content_size.width - 28)
        curves = (
            _text(f"{name[:14]:14} {values[-1]:<12.6g} ")
            + _text(sparkline(list(values)[-room:]), "cyan")
            for name, values in history.curves.items()
        )
        pane.update(Text("\n").join(curves) or _text(f"{group['name']} has no metrics", "dim"))

    def action_reset(self) -> None:
        if not (group := self._chosen()):
            return
        name, asked_s = self._reset_asked
        if name == group["name"] and time.monotonic() - asked_s < _CONFIRM_S:
            self._reset_asked = ("", 0.0)
            self.action_command("reset")
        else:
            self._reset_asked = group["name"], time.monotonic()
            self.notify(f"Press r again to wipe {group['name']}'s state.", timeout=_CONFIRM_S)

    def action_command(self, method: str) -> None:
        if group := self._chosen():
            self.run_worker(self._command(method, group["name"]))

    async def _command(self, method: str, name: str) -> None:
        """On a connection of its own, so that a slow stop does not freeze the screen."""
        try:
            with Client(self._socket, timeout=_TIMEOUT_S) as client:
                await asyncio.to_thread(getattr(client, method), name)
        except TimeoutError:
            self.notify(f"{name}: the {method} is still under way", markup=False)
        except Error as error:
            self.notify(printable(str(error)), severity="error", markup=False)
