"""Waiting for the next change."""

import trio


class Bell:
    """It wakes whoever is waiting, and costs nearly nothing if nobody is."""

    def __init__(self) -> None:
        self._next: trio.Event | None = None

    def ring(self) -> None:
        if self._next is not None:
            self._next.set()
            self._next = None

    async def wait(self) -> None:
        if self._next is None:
            self._next = trio.Event()
        await self._next.wait()
