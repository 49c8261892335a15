"""The subcommands for looking into a run."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import click

from meshd.cli.options import chosen, connect, group_name, report, subcommand
from meshd.cli.output import complain
from meshd.cli.show import stacks_text
from meshd.errors import InputError


@subcommand("meshd stacks train")
@group_name
def stacks(name: str) -> None:
    """Show where each rank is, and what it waits for."""
    result = connect().stacks(name)
    report(result, stacks_text(result["stacks"]))


@subcommand("meshd replay results --pdb", socket=False, json=False)
@click.argument("folder", metavar="DIR", type=Path)
@click.option("--pdb", is_flag=True, help="Open the debugger at the failure.")
def replay(folder: Path, pdb: bool) -> int:
    """Run a failed group again, in one process, from its last commit to its failure.

    DIR is the --out of a failed run, the export of a failed group, or the `replay` in either.
    """
    from meshd.daemon.replays import REPLAY, REPLAY_FILE, read_replay
    from meshd.program.compiler import sanitizer_environment
    from meshd.replay import OWN_STATUS
    from meshd.worker.messages import name_exit
    from meshd.worker.process import ENVIRONMENT

    if chosen("json"):
        raise InputError("a replay prints what its program does, so it has no --json")
    if not (folder / REPLAY_FILE).exists() and (folder / REPLAY).exists():
        folder /= REPLAY
    sanitizes = read_replay(folder).spec.options.sanitize
    # A crash in C ends that process, so this one stays to say so.
    child = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "meshd.replay", folder.absolute(), *["--pdb"] * pdb],
        env={**os.environ, **ENVIRONMENT, **(sanitizer_environment() if sanitizes else {})},
    )
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to both
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, frame: child.send_signal(number))
    if (status := child.wait() - OWN_STATUS) in (0, 1, 2):
        return status
    overdue = child.returncode == -signal.SIGALRM
    complain(f"the program {'passed its deadline' if overdue else name_exit(child.returncode)}")
    return 1


@subcommand("meshd diff yesterday today", socket=False)
@click.argument("a", type=Path)
@click.argument("b", type=Path)
def diff(a: Path, b: Path) -> None:
    """Show how two --out folders differ, and the first step at which their curves part."""
    from meshd.cli.diff import compare, comparison_text

    result = compare(a, b)
    report(result, comparison_text(result))
