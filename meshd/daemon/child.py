"""A worker process as the daemon holds it."""

import os
from contextlib import suppress

from meshd.daemon.output import Output
from meshd.worker.process import Worker

_READ_BYTES = 64 << 10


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
