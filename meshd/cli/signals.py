"""Passing signals on to a script."""

import select
import signal
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import trio

from meshd import slurm
from meshd.core import events
from meshd.daemon.driver import Driver
from meshd.daemon.terminal import Terminal

_BROADCAST_S = 0.3  # how long Slurm may take to reach every process of this node


async def pass_signals_on(
    signals: AsyncIterator[int], driver: Driver, chaos_scope: trio.CancelScope, terminal: Terminal
) -> None:
    """A terminal that closes sends SIGHUP itself, and again through its shell."""
    last = None
    while True:
        with _bystander() as exit_fd:
            number = await anext(signals)
            chaos_scope.cancel()
            has_reached_all = exit_fd is not None and await _becomes_readable(exit_fd)
        if exit_fd is not None and number in slurm.SIGNALS:
            driver.feed([events.Warned(number, has_reached_all)])
            continue
        terminal.interrupt()
        if not number == last == signal.SIGHUP:
            driver.feed([events.Interrupt(number, has_reached_all)])
        last = number


async def _becomes_readable(fd: int) -> bool:
    with trio.move_on_after(_BROADCAST_S):
        await trio.lowlevel.wait_readable(fd)
    return bool(select.select([fd], [], [], 0)[0])


@contextmanager
def _bystander() -> Iterator[int | None]:
    """In a Slurm job, a process that only dies of a signal that went to every process. The ranks
    have had such a signal already, and a second could cut their own checkpoint short."""
    if not slurm.is_in_a_job():
        yield None
        return
    pipes = subprocess.PIPE
    with subprocess.Popen(["cat"], stdin=pipes, stdout=pipes, process_group=0) as bystander:
        yield bystander.stdout.fileno() if bystander.stdout else None
