"""The subcommands that talk to a daemon."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from meshd.cli.options import (
    U32,
    any_group_name,
    chosen,
    connect,
    group_name,
    program_options,
    report,
    run_options,
    subcommand,
)
from meshd.cli.output import complain, reader_has_gone
from meshd.cli.plot import plot_metrics
from meshd.cli.show import (
    array_text,
    catalog_text,
    group_text,
    hex_text,
    record_speller,
    replay_hint,
)
from meshd.errors import Code, Error
from meshd.text import log_line


@subcommand("meshd load train -n 2 --name first")
@program_options
@run_options
@click.option("--name", metavar="NAME", help="The group's name. [default: the program's]")
def load(program: str, **options: Any) -> None:
    """Load a group and start it. This returns once its init has run.

    PROGRAM is a catalog name, such as train, or a folder.
    """
    report(connect().load(program, **options))


@subcommand("meshd hosts --json")
def hosts() -> None:
    """List the hosts of the daemon's cluster."""
    result = connect().hosts()
    lines = (
        "  ".join([h["name"], h["address"], f"members {h['members']}", *h["differs"]])
        for h in result["hosts"]
    )
    report(result, "\n".join(lines) or "no hosts: this daemon has joined no cluster")


@subcommand("meshd status train --json")
@any_group_name
def status(name: str | None) -> None:
    """Show one group, or all."""
    result = connect().status(name)
    groups = [result] if name is not None else result["groups"]
    report(result, "\n".join(map(group_text, groups)) or "no groups are loaded")


@subcommand("meshd wait train && meshd export train results")
@group_name
def wait(name: str) -> int:
    """Wait until a group is done (exit 0) or has failed (exit 1)."""
    result = connect().wait(name)
    report(result, group_text(result, with_complaints=False))
    if result["error"]:
        complain(f"{name} failed: {result['error']}{replay_hint(result)}")
    return int(result["state"] == "failed")


@subcommand("meshd task hello 0 5")
@group_name
@click.argument("op", type=U32())
@click.argument("arg", type=U32(), default=0)
def task(name: str, op: int, arg: int) -> None:
    """Run a task on every member. OP and ARG are decimal, or hex with 0x."""
    result = connect().task(name, op, arg)
    report(result, f"result {result['result']} at step {result['step']}")


@subcommand("meshd get train params --rank 1")
@group_name
@click.argument("array")
@click.option("--rank", type=int, default=0, metavar="R", help="Whose copy. [default: 0]")
def get(name: str, array: str, rank: int) -> None:
    """Print a named array from the last commit. A split one is printed whole."""
    result = connect().get(name, array, rank)
    text = array_text(array, result["dtype"], result["shape"], result["values"].tobytes())
    report(result, f"step {result['step']}\n{text}")


@subcommand("meshd advance mine 100")
@group_name
@click.argument("steps", type=int)
def advance(name: str, steps: int) -> None:
    """Run steps of an on_demand step program."""
    report(connect().advance(name, steps))


@subcommand("meshd export train results")
@group_name
@click.argument("dir")
def export(name: str, dir: str) -> None:
    """Write what `run --out` would."""
    result = connect().export(name, dir)
    plot_metrics(Path(result["dir"]))
    report(result, f"exported {name} to {result['dir']}")


@subcommand("meshd start train")
@group_name
def start(name: str) -> None:
    """Let a stopped group go on."""
    report(connect().start(name))


@subcommand("meshd stop train")
@group_name
def stop(name: str) -> None:
    """Stop a group between two steps."""
    report(connect().stop(name))


@subcommand("meshd reset train")
@group_name
def reset(name: str) -> None:
    """Start again on a zeroed view. Counters stay."""
    report(connect().reset(name))


@subcommand("meshd upgrade mine ./mine-v2")
@group_name
@click.argument("program", required=False)
def upgrade(name: str, program: str | None) -> None:
    """Switch all members to new code, at one step.

    PROGRAM defaults to the folder that the group came from. The view is kept if the arrays,
    `view_abi`, `view_bytes` and the inbox are unchanged.
    """
    result = connect().upgrade(name, program)
    report(result, f"view {result['view']}\n{group_text(result)}")


@subcommand("meshd rollback train")
@group_name
def rollback(name: str) -> None:
    """Go back to the code before the last upgrade."""
    result = connect().rollback(name)
    report(result, f"view {result['view']}\n{group_text(result)}")


@subcommand("meshd resize heat 4")
@group_name
@click.argument("n", type=int)
def resize(name: str, n: int) -> None:
    """Change a resizable group's size to N members, between two steps."""
    report(connect().resize(name, n))


def _bytes_of(text: str | None) -> bytes:
    """One byte past the daemon's limit is enough for it to refuse."""
    return sys.stdin.buffer.read(2**20 + 1) if text in (None, "-") else os.fsencode(text or "")


@subcommand("meshd req mine < query.bin > answer.bin")
@group_name
@click.argument("body", required=False)
def req(name: str, body: str | None) -> None:
    """Send a request, BODY or else stdin, and print the response."""
    result = connect().req(name, _bytes_of(body))
    if chosen("json") or sys.stdout.isatty():
        report(result, result["response"].decode(errors="backslashreplace"))
    else:
        sys.stdout.buffer.write(result["response"])


@subcommand("meshd input mine 'some text'")
@group_name
@click.argument("text", required=False)
def input(name: str, text: str | None) -> None:
    """Add TEXT, or else stdin, to a program's input queue."""
    result = connect().input(name, _bytes_of(text))
    report(result, f"queued {result['bytes']} bytes at step {result['step']}")


@subcommand("meshd peek train 0x10 4")
@group_name
@click.argument("offset", type=U32())
@click.argument("length", type=U32())
@click.option("--rank", type=int, default=0, metavar="R", help="Whose view. [default: 0]")
def peek(name: str, offset: int, length: int, rank: int) -> None:
    """Print live bytes of a view. OFFSET is a multiple of 4."""
    result = connect().peek(name, offset, length, rank)
    report(result, hex_text(offset, result["data"]))


@subcommand("meshd catalog")
def catalog() -> None:
    """List the programs that can be loaded by name, with their settings."""
    try:
        result = connect().catalog()
    except Error as error:
        if error.code is not Code.UNREACHABLE:
            raise
        from meshd.program.catalog import describe

        result = {"programs": describe()}  # what `meshd run` can run
    report(result, catalog_text(result["programs"]))


@subcommand("meshd logs train -f")
@any_group_name
@click.option("-n", "--lines", type=click.IntRange(0), default=50, help="How many. [default: 50]")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new lines.")
def logs(name: str | None, lines: int, follow: bool) -> None:
    """Print the daemon's log and what workers wrote, for one group or all."""
    client = connect()
    result = client.logs(name, lines)
    while True:
        if result["lines"] or chosen("json"):
            report(result, "\n".join(log_line(**line) for line in result["lines"]))
        if not follow or reader_has_gone:
            return
        result = client.logs(name, after=result["next"])


@subcommand("meshd follow sensor", "meshd follow controller --after 1000 --as f8")
@group_name
@click.option(
    "--after", type=click.IntRange(0), default=0, metavar="N",
    help="Start after this record. [default: 0]",
)  # fmt: skip
@click.option("--as", "form", metavar="TYPE", help="`text`, or a numpy type. [default: hex]")
def follow(name: str, after: int, form: str | None) -> None:
    """Print each record that a group pushes, with its number, until the group is done."""
    spell = record_speller(form)
    for number, record in connect().follow(name, after):
        text = spell(record)
        report(
            {"number": number, "record": record} | ({"as": text} if form else {}),
            f"{number} {text}",
        )
        if reader_has_gone:
            return


@subcommand("meshd watch train --json")
@any_group_name
def watch(name: str | None) -> None:
    """Print a group's status whenever its state, its faults or its metrics change."""
    for status in connect().watch(name):
        report(status, f"{status['name']}: unloaded" if status["state"] == "unloaded" else None)
        if reader_has_gone:
            return


@subcommand("meshd unload train")
@group_name
def unload(name: str) -> None:
    """End a group's workers, and forget it."""
    report(connect().unload(name), f"unloaded {name}")


@subcommand("meshd shutdown")
def shutdown() -> None:
    """End the daemon and its workers."""
    report(connect().shutdown(), "the daemon has shut down")
