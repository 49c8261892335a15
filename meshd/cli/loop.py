"""Running trio on behalf of a command."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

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
