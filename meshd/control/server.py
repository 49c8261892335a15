"""The control socket."""

import os
import select
import socket
import stat
import struct
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import trio

from meshd.control import methods, wire
from meshd.control.address import short_address
from meshd.control.dispatch import Desk, parse
from meshd.daemon import disk
from meshd.errors import Code, Error, InputError

MAX_CONNECTIONS = 1024
MAX_CALLS_IN_FLIGHT = 1024  # on one connection; beyond that we stop reading from it
MAX_UNSENT_BYTES = 16 << 20  # of replies on one connection; beyond that we start no more calls
_ACCEPT_RETRY_S = 0.1
_HANG_UP_CHECK_S = 1.0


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
            listener.listen(socket.SOMAXCONN)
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


class Server:
    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self.ending = trio.Event()
        self._farewells: list[tuple[socket.socket, object]] = []
        self._connections = 0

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
        self._connections += 1
        try:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] not in (os.getuid(), 0):
                _say_at_once(sock, None, InputError("this daemon serves only its own user"))
            elif self._connections > MAX_CONNECTIONS:
                _say_at_once(sock, None, Error(f"over {MAX_CONNECTIONS} connections", Code.BUSY))
            else:
                await _Connection(self, sock).run()
        except Exception:
            self.desk.log.log(
                "meshd", f"dropped a client after an internal error:\n{traceback.format_exc()}"
            )
        finally:
            self._connections -= 1
            sock.close()

    def shut_down(self, sock: socket.socket, call_id: object) -> None:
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


class _Connection:
    def __init__(self, server: Server, sock: socket.socket) -> None:
        self._server = server
        self._sock = sock
        self._sending = trio.StrictFIFOLock()
        self._in_flight = 0
        self._unsent_bytes = 0
        self._changed = trio.Event()
        self._waits: set[trio.CancelScope] = set()

    async def run(self) -> None:
        """A client that leaves takes its `wait` calls with it. Its other calls run to their end."""
        async with trio.open_nursery() as nursery:
            try:
                await self._read(nursery)
            except InputError as error:
                await self._send(wire.reply(None, error))
            else:
                while self._in_flight and not self._hung_up():  # it may have closed only its half
                    await self._await_change()
            await trio.lowlevel.checkpoint()
            for wait in self._waits:
                wait.cancel()

    async def _read(self, nursery: trio.Nursery) -> None:
        requests = wire.Requests()
        while True:
            await trio.lowlevel.wait_readable(self._sock)
            try:
                data = self._sock.recv(wire.CHUNK_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                return
            if not data:
                if requests.mid_frame:
                    raise InputError("the connection ended in the middle of a request")
                return
            for frame in requests.feed(data):
                if self._in_flight:  # let earlier calls show how much they have to send
                    await trio.lowlevel.checkpoint()
                while (
                    self._in_flight >= MAX_CALLS_IN_FLIGHT or self._unsent_bytes > MAX_UNSENT_BYTES
                ):
                    if self._hung_up():
                        return
                    await self._await_change()
                nursery.start_soon(self._answer, *_unwrap(frame))
                self._in_flight += 1

    async def _await_change(self) -> None:
        self._changed = trio.Event()
        with trio.move_on_after(_HANG_UP_CHECK_S):
            await self._changed.wait()

    def _hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self._sock, select.POLLHUP)
        return bool(poll.poll(0))

    async def _answer(self, call_id: object, method: object, params: object) -> None:
        outcome: object
        try:
            try:
                call = parse(method, params)
                if isinstance(call, methods.Shutdown):
                    self._server.shut_down(self._sock, call_id)
                    return
                if isinstance(call, methods.Wait | methods.Logs):
                    outcome = await self._wait(call)
                else:
                    outcome = await self._server.desk.perform(call)
            except Error as error:
                outcome = error
            if call_id is not _NO_REPLY:
                await self._send(wire.reply(call_id, outcome))
        finally:
            self._in_flight -= 1
            self._changed.set()

    async def _wait(self, call: methods.Params) -> object:
        with trio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                return await self._server.desk.perform(call)
            finally:
                self._waits.remove(scope)
        return Error("the wait was given up, because the connection is closing")

    async def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        self._unsent_bytes += len(data)
        try:
            try:
                self._sending.acquire_nowait()
            except trio.WouldBlock:
                await self._sending.acquire()
            try:
                while rest:
                    try:
                        rest = rest[self._sock.send(rest, socket.MSG_NOSIGNAL) :]
                    except BlockingIOError:
                        await trio.lowlevel.wait_writable(self._sock)
            except OSError:
                pass  # the client has gone, as the reader will find
            finally:
                self._sending.release()
        finally:
            self._unsent_bytes -= len(data)


_NO_REPLY = object()


def _unwrap(frame: object) -> tuple[object, object, object]:
    match frame:
        case [wire.REQUEST, int(call_id), method, params]:
            return call_id, method, params
        case [wire.NOTIFICATION, method, params]:
            return _NO_REPLY, method, params
    raise InputError("a request must be [0, id, method, [params]], with a whole number as its id")
