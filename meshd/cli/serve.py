"""`meshd serve`."""

import os
import queue
import signal
import threading
import time
from contextlib import suppress

import trio

from meshd.cli.loop import run_trio
from meshd.control.address import SocketPath, socket_path
from meshd.control.server import Server, claim
from meshd.daemon.service import Options, open_daemon
from meshd.errors import Error
from meshd.text import printable

_MAX_QUEUED_WRITES = 256
_FLUSH_S = 1.0


class Log:
    """Writes to stderr from a thread, so that a reader who stalls cannot stall the daemon."""

    def __init__(self) -> None:
        self._queue: queue.Queue[tuple[str, list[str]] | None] = queue.Queue(_MAX_QUEUED_WRITES)
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def log(self, group: str, text: str) -> None:
        self._put(group, text.split("\n"))

    def output(self, group: str, rank: int, lines: list[str]) -> None:
        self._put(f"{group}[{rank}]", lines)

    def failed(self, group: str, error: Error) -> None:
        self.log(group, f"failed: {error}")

    def _put(self, source: str, lines: list[str]) -> None:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        try:
            if self._dropped:
                note = f"dropped {self._dropped} lines, which came faster than stderr took them"
                self._queue.put_nowait((f"{stamp} meshd", [note]))
                self._dropped = 0
            self._queue.put_nowait((f"{stamp} {source}", lines))
        except queue.Full:
            self._dropped += len(lines)

    def _write(self) -> None:
        while item := self._queue.get():
            prefix, lines = item
            data = printable("".join(f"{prefix}: {line}\n" for line in lines)).encode()
            with suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]

    def close(self) -> None:
        with suppress(queue.Full):
            self._queue.put(None, timeout=_FLUSH_S)
            self._thread.join(_FLUSH_S)


def main(socket: SocketPath, options: Options) -> None:
    log = Log()
    try:
        run_trio(lambda: _serve(socket, options, log))
    finally:
        log.close()


async def _serve(socket: SocketPath, options: Options, log: Log) -> None:
    path = socket_path(socket)
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        with claim(path) as listener:
            async with open_daemon(log, options) as daemon, trio.open_nursery() as nursery:
                server = Server(daemon, lambda text: log.log("meshd", text))

                async def end_on_signal() -> None:
                    await anext(signals)
                    server.ending.set()

                nursery.start_soon(end_on_signal)
                nursery.start_soon(server.serve, listener)
                daemon.warm_up()
                log.log("meshd", f"serving {path}")
                await server.ending.wait()
                await daemon.part()
                nursery.cancel_scope.cancel()
        server.say_farewell()
