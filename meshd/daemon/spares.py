"""A worker is kept warm, so that a recovery waits for no import."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import trio

from meshd.daemon.child import Child

_REFILL_DELAY_S = 0.2  # or its imports would take a core from the steps that a recovery redoes


class Spares:
    def __init__(self, start_child: Callable[[], Child], started: Iterable[Child] = ()) -> None:
        self._start_child = start_child
        self._spares = list(started)
        self._wanted = trio.Event()

    def take(self) -> Child:
        while self._spares:
            if not (spare := self._spares.pop()).has_exited():
                return spare
            spare.close()
        return self._start_child()

    def refill(self) -> None:
        self._wanted.set()

    async def keep_warm(self) -> None:
        try:
            while True:
                await self._wanted.wait()
                await trio.sleep(_REFILL_DELAY_S)
                self._wanted = trio.Event()
                with suppress(OSError):  # without a spare, a recovery is only slower
                    self._spares = self._spares or [self._start_child()]
        finally:
            while self._spares:
                self._spares.pop().close()
