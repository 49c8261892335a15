"""Running trio on behalf of a command."""

import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
import trio

from meshd.cli.show import stacks_text
from meshd.daemon.service import Daemon
from meshd.daemon.stacks import stacks_of

Result = TypeVar("Result")


def run_trio(main: Callable[[], Awaitable[Result]]) -> Result:
    """Like `trio.run`, but a lone exception comes out as itself, not in nested groups."""
    try:
        return trio.run(main)
    except BaseExceptionGroup as group:
        lone: BaseException = group
        while isinstance(lone, BaseExceptionGroup) and len(lone.exceptions) == 1:
            lone = lone.exceptions[0]
        raise lone from None


async def show_stacks_on_request(daemon: Daemon, show: Callable[[str], None]) -> None:
    """At Ctrl-\\, since a run has no socket for `meshd stacks`."""
    with trio.open_signal_receiver(signal.SIGQUIT) as requests:
        async for _ in requests:
            for entry in list(daemon.registry.entries.values()):
                show(stacks_text(msgspec.to_builtins(await stacks_of(entry.driver))))
