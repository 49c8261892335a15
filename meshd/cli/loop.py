"""Running trio on behalf of a command."""

import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

Result = TypeVar("Result")


def ending_signals() -> list[int]:
    """Each asks for an orderly end. Under `nohup`, SIGHUP stays ignored."""
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def run_trio(main: Callable[[], Awaitable[Result]]) -> Result:
    """Like `trio.run`, but a lone exception comes out as itself, not in nested groups."""
    try:
        return trio.run(main)
    except BaseExceptionGroup as group:
        lone: BaseException = group
        while isinstance(lone, BaseExceptionGroup) and len(lone.exceptions) == 1:
            lone = lone.exceptions[0]
        raise lone from None
