"""One client of the control socket."""

import select
import socket
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import suppress
from typing import Any

import trio

from meshd.control import methods, wire
from meshd.control.dispatch import Dispatcher, parse
from meshd.errors import Error, InputError

MAX_CALLS_IN_FLIGHT = 1024  # on one connection; beyond that we stop reading from it
MAX_UNSENT_BYTES = 16 << 20  # of replies on one connection; beyond that we start no more calls
_HANG_UP_CHECK_S = 1.0
_TASKS_PER_TRIP = 16


class Turnstile:
    """With many clients, lets only a few tasks start in each trip round trio's loop. That keeps
    the trips short, so status, beats and recoveries do not queue behind a crowd."""

    def __init__(self) -> None:
        self.connections = 0
        self._places = trio.Semaphore(_TASKS_PER_TRIP)

    async def take_turn(self) -> None:
        if self.connections > _TASKS_PER_TRIP:
            async with self._places:
                pass  # entering takes one trip


class ClientConnection:
    def __init__(
        self,
        dispatcher: Dispatcher,
        sock: socket.socket,
        turnstile: Turnstile,
        shut_down: Callable[[object], None],
    ) -> None:
        self._dispatcher = dispatcher
        self._turnstile = turnstile
        self._shut_down = shut_down
        self._sock = sock
        self._sending = trio.StrictFIFOLock()
        self._requests = wire.Requests()
        self._frames: Iterator[object] = iter(())
        self._in_flight = 0
        self._unsent_bytes = 0
        self._changed = trio.Event()
        self._waits: set[trio.CancelScope] = set()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            await self._read(nursery)

    async def _read(self, nursery: trio.Nursery) -> None:
        """Answer requests in this task, which is quickest. Once one has to wait, a new task takes
        over the reading, so a slow call delays no other."""
        try:
            while request := await self._next_request():
                if request[1] in ("task", "req", "input"):
                    await self._turnstile.take_turn()
                self._in_flight += 1
                answering = self._answer(*request)
                if await _had_to_wait(answering, lambda: nursery.start_soon(self._read, nursery)):
                    return
        except InputError as error:
            await self._send(wire.reply_in_parts(None, error))
        else:
            while self._in_flight and not self._hung_up():  # it may have closed only its half
                await self._await_change()
        # A client that leaves takes its waits with it. Its other calls run to their end.
        for wait in self._waits:
            wait.cancel()

    async def _next_request(self) -> tuple[object, object, object] | None:
        while self._in_flight >= MAX_CALLS_IN_FLIGHT or self._unsent_bytes > MAX_UNSENT_BYTES:
            if self._hung_up():
                return None
            await self._await_change()
        for frame in self._frames:
            await trio.lowlevel.checkpoint()  # a long pipeline must not hold up other clients
            return _unwrap(frame)
        while True:
            await trio.lowlevel.wait_readable(self._sock)
            try:
                data = self._sock.recv(wire.CHUNK_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                return None
            if not data:
                if self._requests.mid_frame:
                    raise InputError("the connection ended in the middle of a request")
                return None
            self._frames = self._requests.feed(data)
            for frame in self._frames:
                return _unwrap(frame)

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
                    self._shut_down(None if call_id is _NO_REPLY else call_id)
                    return
                if isinstance(call, methods.Waiting):
                    outcome = await self._wait(call)
                else:
                    outcome = await self._dispatcher.perform(call)
            except Error as error:
                outcome = error
            if call_id is not _NO_REPLY:
                await self._send(wire.reply_in_parts(call_id, outcome))
        finally:
            self._in_flight -= 1
            self._changed.set()

    async def _wait(self, call: methods.Params) -> object:
        with trio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                return await self._dispatcher.perform(call)
            finally:
                self._waits.remove(scope)
        return Error("the wait was given up, because the connection is closing")

    async def _send(self, parts: deque[bytes]) -> None:
        self._unsent_bytes += (size_bytes := sum(map(len, parts)))
        try:
            try:
                self._sending.acquire_nowait()
            except trio.WouldBlock:
                await self._sending.acquire()
            try:
                while parts:
                    await self._send_part(memoryview(parts.popleft()))
                    if parts:
                        await trio.lowlevel.checkpoint()
            finally:
                self._sending.release()
        finally:
            self._unsent_bytes -= size_bytes

    async def _send_part(self, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[self._sock.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._sock)
            except OSError:
                return  # the client has gone, as the reader will find


@types.coroutine
def _had_to_wait(
    work: Coroutine[Any, Any, None], before_waiting: Callable[[], None]
) -> Generator[Any, Any, bool]:
    """Await `work`, and call `before_waiting` just before the first time that it blocks."""
    waited = False
    with suppress(StopIteration):
        trap = work.send(None)
        before_waiting()
        waited = True
        while True:
            trap = work.send((yield trap))  # trio resumes a task only ever by `send`
    return waited


_NO_REPLY = object()


def _unwrap(frame: object) -> tuple[object, object, object]:
    match frame:
        case [wire.REQUEST, int(call_id), method, params]:
            return call_id, method, params
        case [wire.NOTIFICATION, method, params]:
            return _NO_REPLY, method, params
    raise InputError("a request must be [0, id, method, [params]], with a whole number as its id")
