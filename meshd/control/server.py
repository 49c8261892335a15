"""The control socket."""

import os
import socket
import stat
import struct
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import trio

from meshd.control import wire
from meshd.control.address import short_address
from meshd.control.connection import ClientConnection, Turnstile
from meshd.control.dispatch import Dispatcher
from meshd.daemon.storage import disk
from meshd.errors import Code, Error, InputError
from meshd.limits import LISTEN_BACKLOG

MAX_CONNECTIONS = 1024
_ACCEPT_RETRY_S = 0.1


@contextmanager
def claim(path: Path) -> Iterator[socket.socket]:
    """Listen at `path`. Whoever holds the lock beside it owns it, and nobody else touches it."""
    lock_path = path.with_name(f"{path.name}.lock")
    with ExitStack() as stack:
        try:
            complaint = (
                f"another daemon is already serving {path}; use it, or give another --socket"
            )
            stack.callback(os.close, disk.lock(lock_path, complaint))
            stack.callback(lock_path.unlink, missing_ok=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            with short_address(path) as address:
                _clear_leftover(path, address)
                os.fchmod(listener.fileno(), 0o600)  # the file takes this mode as it is created
                listener.bind(address)
            stack.callback(path.unlink, missing_ok=True)
            listener.listen(LISTEN_BACKLOG)
        except OSError as error:
            raise InputError(f"cannot listen at {path}: {error.strerror}") from None
        yield listener


def _clear_leftover(path: Path, address: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise InputError(f"{path} exists and is not a socket; give another --socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(address)
        except ConnectionRefusedError:
            path.unlink()
            return
    raise Error(f"something is already serving {path}; give another --socket", Code.BUSY)


class ControlServer:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.ending = trio.Event()
        self._farewells: list[tuple[socket.socket, object]] = []
        self._turnstile = Turnstile()

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        async with trio.open_nursery() as nursery:
            while True:
                await trio.lowlevel.wait_readable(listener)
                try:
                    sock, _ = listener.accept()
                except OSError:  # out of descriptors, most likely; they may come back
                    await trio.sleep(_ACCEPT_RETRY_S)
                    continue
                sock.setblocking(False)
                nursery.start_soon(self._converse, sock)

    async def _converse(self, sock: socket.socket) -> None:
        self._turnstile.connections += 1
        try:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] not in (os.getuid(), 0):
                _say_at_once(sock, None, InputError("this daemon serves only its own user"))
            elif self._turnstile.connections > MAX_CONNECTIONS:
                _say_at_once(sock, None, Error(f"over {MAX_CONNECTIONS} connections", Code.BUSY))
            else:
                await ClientConnection(
                    self.dispatcher, sock, self._turnstile, partial(self._shut_down, sock)
                ).run()
        except Exception:
            self.dispatcher.log.log(
                "meshd", f"dropped a client after an internal error:\n{traceback.format_exc()}"
            )
        finally:
            self._turnstile.connections -= 1
            sock.close()

    def _shut_down(self, sock: socket.socket, call_id: object) -> None:
        if call_id is not None:
            self._farewells.append((sock.dup(), call_id))
        self.ending.set()

    def say_farewell(self) -> None:
        """Answer `shutdown`, now that everything else is gone."""
        for sock, call_id in self._farewells:
            with sock:
                _say_at_once(sock, call_id, {})


def _say_at_once(sock: socket.socket, call_id: object, outcome: object) -> None:
    with suppress(OSError):
        sock.send(wire.reply(call_id, outcome), socket.MSG_NOSIGNAL)
