"""The progress bar of `meshd run`."""

import sys

import trio
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from meshd.cli.show import metrics_text, silence
from meshd.core.status import State
from meshd.daemon.driver import Driver
from meshd.text import name_ranks, printable

_REFRESH_S = 0.15


async def show_progress(driver: Driver) -> None:
    try:
        await _keep_drawing(driver)
    except OSError:  # the terminal has closed
        silence(sys.stderr)


async def _keep_drawing(driver: Driver) -> None:
    status = driver.status()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[steps]}", markup=False),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.fields[news]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        expand=True,
        speed_estimate_period=3,
        redirect_stdout=sys.stdout.isatty(),  # what goes to a file must stay there
    )
    task = bar.add_task(status.name, total=status.steps, completed=status.step, steps="", news="")
    with bar:
        while True:
            status = driver.status()
            if status.waiting_for:
                news = f"waiting for {name_ranks(status.waiting_for)}"
            else:
                news = (
                    metrics_text(status.metrics) if status.state is State.RUNNING else status.state
                )
            steps = f"{status.step:,}" + (f"/{status.steps:,}" if status.steps else "")
            rate = bar.tasks[0].speed or 0
            steps += f"  {rate:,.{0 if rate >= 100 else 1}f} steps/s"
            bar.update(task, completed=status.step, steps=steps, news=printable(news), refresh=True)
            await trio.sleep(_REFRESH_S)
