"""Progress bars, for steps and for a job's items."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from meshd.cli.output import silence
from meshd.cli.show import Result, metrics_text
from meshd.text import name_ranks, printable

if TYPE_CHECKING:
    import trio

    from meshd.control.client import Client
    from meshd.core.status import GroupStatus

_REFRESH_S = 0.15


class Reading(NamedTuple):
    name: str
    done: int
    total: int | None
    unit: str
    news: str


@contextmanager
def progress_bar(first: Reading, rate_period_s: float = 3) -> Iterator[Callable[[Reading], None]]:
    """Gives the function that draws it."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[count]}", markup=False),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.fields[news]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        expand=True,
        speed_estimate_period=rate_period_s,
        redirect_stdout=sys.stdout.isatty(),  # what goes to a file must stay there
    )
    task = bar.add_task(first.name, total=first.total, completed=first.done, count="", news="")

    def draw(now: Reading) -> None:
        count = f"{now.done:,}" + (f"/{now.total:,}" if now.total else "")
        rate = bar.tasks[0].speed or 0
        count += f"  {rate:,.{0 if rate >= 100 else 1}f} {now.unit}/s"
        bar.update(task, completed=now.done, count=count, news=printable(now.news), refresh=True)

    try:
        with bar:
            yield draw
    except OSError:  # the terminal has closed
        silence(sys.stderr.fileno())


async def keep_drawing(
    read: Callable[[], Reading], terminal: "trio.Lock", rate_period_s: float = 3
) -> None:
    """It leaves the terminal to whoever else asks for it."""
    import trio

    while True:
        async with terminal:
            with progress_bar(read(), rate_period_s) as draw:
                while not terminal.statistics().tasks_waiting:
                    draw(read())
                    await trio.sleep(_REFRESH_S)


def reading_of_group(status: "GroupStatus") -> Reading:
    news = metrics_text(status.metrics) if status.state == "running" else status.state
    if status.waiting_for:
        news = f"waiting for {name_ranks(status.waiting_for)}"
    return Reading(status.name, status.step, status.steps, "steps", news)


ITEM_RATE_PERIOD_S = 30  # items may be slow, and uneven


def reading_of_job(job: Result) -> Reading:
    news = job["error"] or (f"{job['failed']:,} failed" if job["failed"] else "")
    return Reading(job["name"], job["done"] + job["failed"], job["items"], "items", news)


def follow_job(client: "Client", job_id: str) -> None:
    """Until the job has ended, or its group has."""
    job = client.job_status(job_id)
    with progress_bar(reading_of_job(job), ITEM_RATE_PERIOD_S) as draw:
        while job["state"] == "running":
            if (state := client.status(job["name"])["state"]) in ("failed", "done"):
                break
            reading = reading_of_job(job)
            draw(reading._replace(news="its group is stopped") if state == "stopped" else reading)
            time.sleep(_REFRESH_S)
            job = client.job_status(job_id)
