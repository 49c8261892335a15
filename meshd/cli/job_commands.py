"""The subcommands about a daemon's jobs."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from meshd.cli.job_text import RowWriter, job_text, jobs_text
from meshd.cli.options import chosen, connect, group_name, meshd, report, subcommand
from meshd.cli.output import say
from meshd.cli.show import Result

if TYPE_CHECKING:
    from meshd.control.client import Client

_job_id = click.argument("job", metavar="ID")


@meshd.group(epilog="\b\nFor example:\n  meshd job submit collatz 1-1000000\n  meshd job wait 1.1")
def job() -> None:
    """Give items to a job program, and get their results."""


@subcommand("meshd job submit collatz 1-1000000", "meshd job submit mine items.jsonl", parent=job)
@group_name
@click.argument("items")
@click.option(
    "--attempts", type=click.IntRange(1, 100), default=3, help="Tries for each item. [default: 3]"
)
@click.option(
    "--priority", type=int, default=0, metavar="P", help="Higher goes first. [default: 0]"
)
@click.option("--deadline", type=float, metavar="SECONDS", help="End the job after this time.")
@click.option(
    "--results", type=click.Choice(["collect", "nonzero", "none"]), default="collect",
    help="Which results to keep. [default: collect, which is all]",
)  # fmt: skip
def submit(name: str, items: str, **options: Any) -> None:
    """Start a job, and print its id.

    ITEMS is a count, a set such as 0-10,20,30-40, or a .jsonl file with an item on each line.
    """
    status = connect().job_submit(name, items, **options)
    report({"job": status["job"]}, job_text(status) if sys.stdout.isatty() else status["job"])


@subcommand("meshd job status 1.1", parent=job)
@_job_id
def status(job: str) -> None:
    """Show how far a job has come, and its first failures."""
    report(result := connect().job_status(job), job_text(result))


@subcommand("meshd job wait 1.1 && meshd job results 1.1", parent=job)
@_job_id
def wait(job: str) -> int:
    """Wait until a job has ended. Exit 0 if every item has a result, and 1 if not."""
    client = connect()
    if sys.stderr.isatty():
        from meshd.cli.progress import follow_job

        follow_job(client, job)
    report(result := client.job_wait(job), job_text(result))
    return int(result["state"] != "done")


@subcommand("meshd job results 1.1 > results.jsonl", parent=job)
@_job_id
def results(job: str) -> None:
    """Print a JSON line for each item that has ended, in order."""
    pages, writer = _pages(connect(), job), RowWriter()
    if not chosen("json"):
        for lines in filter(None, map(writer.lines, pages)):
            say("\n".join(lines), sys.stdout)
    else:
        before = '{"results": ['
        for lines in filter(None, map(writer.lines, pages)):
            say(before + ", ".join(lines), sys.stdout, end="")
            before = ", "
        say("]}" if before == ", " else f"{before}]}}", sys.stdout)
    writer.warn()


def _pages(client: "Client", job: str) -> Iterator[list[Result]]:
    start = 0
    while start is not None:
        page = client.job_results(job, start)
        yield page["results"]
        start = page["next"]


@subcommand("meshd job cancel 1.1", parent=job)
@_job_id
def cancel(job: str) -> None:
    """End a job. The results that it has stay."""
    report(result := connect().job_cancel(job), job_text(result))


@subcommand("meshd job forget 1.1", parent=job)
@_job_id
def forget(job: str) -> None:
    """Delete a job that has ended, with its results."""
    report(connect().job_forget(job), f"job {job} is forgotten")


@subcommand("meshd jobs")
def jobs() -> None:
    """List the jobs of all groups."""
    result = connect().jobs()
    report(result, jobs_text(result["jobs"]) or "no jobs; see `meshd job submit --help`")
