"""The daemon's worker processes. One is kept warm, so that a recovery waits for no import."""

import os
from collections.abc import Callable
from contextlib import suppress

import trio

from meshd.daemon.output import Output
from meshd.worker.process import Worker

_READ_BYTES = 64 << 10
_REFILL_DELAY_S = 0.1  # a new process would compete for a core with the recovery that it follows


class Child(Worker):
    """A worker whose output we read, and which can never make us wait."""

    def __init__(self) -> None:
        self.output_fd, far_end = os.pipe()
        try:
            super().__init__(far_end)
        except BaseException:
            os.close(self.output_fd)
            raise
        finally:
            os.close(far_end)
        self._cleanup.callback(os.close, self.output_fd)
        os.set_blocking(self.output_fd, False)
        self.channel.socket.setblocking(False)
        self.output = Output()
        self.has_joined = False

    def read_output(self) -> bytes | None:
        """Empty at the end of its output, and None if there is nothing just now."""
        with suppress(BlockingIOError):
            return os.read(self.output_fd, _READ_BYTES)
        return None


class Spares:
    def __init__(self, start_child: Callable[[], Child]) -> None:
        self._start_child = start_child
        self._spare: Child | None = None
        self._wanted = trio.Event()

    def take(self) -> Child:
        spare, self._spare = self._spare, None
        if spare and spare.has_exited():
            spare.close()
            spare = None
        return spare or self._start_child()

    def refill(self) -> None:
        self._wanted.set()

    async def keep_warm(self) -> None:
        try:
            while True:
                await self._wanted.wait()
                await trio.sleep(_REFILL_DELAY_S)
                self._wanted = trio.Event()
                with suppress(OSError):  # without a spare, a recovery is only slower
                    self._spare = self._spare or self._start_child()
        finally:
            if self._spare:
                self._spare.close()
