"""A simulated member's lines to other hosts. The real wire reads and writes them."""

import ctypes
from collections.abc import Callable
from typing import Any

from meshd import native
from meshd.relay.wire import Stream, Wiring, lines_of
from meshd.sim.host.links import SimulatedLinks
from meshd.sim.host.process import SimulatedProcess

_SOCKET_BYTES = 96 << 10  # that a line takes before its writer has to wait
_Move = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
_HasPending = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


class _Line:
    def __init__(self, end: Any, process: SimulatedProcess, on_ready: Callable[[], None]) -> None:
        self._end = end
        self._process = process
        self._on_ready = on_ready
        self._arrived = bytearray()
        self._room_bytes = _SOCKET_BYTES
        self._functions = _Move(self._read), _Move(self._write), _HasPending(lambda handle: 0)
        end.on_frame = self._arrive

    @property
    def stream(self) -> Stream:
        return 1, *(ctypes.cast(it, ctypes.c_void_p).value or 0 for it in self._functions)

    def _arrive(self, data: bytes) -> None:
        self._arrived += data
        self._on_ready()

    def _read(self, handle: int, into: int, most_bytes: int) -> int:
        data, self._arrived[:most_bytes] = bytes(self._arrived[:most_bytes]), b""
        ctypes.memmove(into, data, len(data))
        return len(data)

    def _write(self, handle: int, source: int, count: int) -> int:
        if self._process.has_exited() or not (count := min(count, self._room_bytes)):
            return 0
        data, world = ctypes.string_at(source, count), self._process.world
        self._room_bytes -= count

        def leave() -> None:
            self._end.post(data)
            was_full, self._room_bytes = not self._room_bytes, self._room_bytes + count
            if was_full:
                self._on_ready()

        world.timeline.after(world.cross_hosts(self._process, count), leave)
        return count


def connect(
    exchange: native.Exchange, wiring: Wiring, process: SimulatedProcess, links: SimulatedLinks
) -> list[_Line]:
    """The caller keeps them, for as long as the exchange."""
    rank = process.rank

    def line_to(other: int) -> _Line:
        def on_ready() -> None:
            if not links.closed and not process.has_exited():
                exchange.note_ready(other)
                links.doorbells.get(rank, bool)()

        return _Line(links.lines[rank][other], process, on_ready)

    lines = {other: line_to(other) for other in wiring.far_from(rank)}
    ends = {other: (-1, line.stream) for other, line in lines.items()}
    exchange.connect(
        -1, -1, list(wiring.hosts), lines_of(wiring, rank, [-1] * len(wiring.hosts), ends)
    )
    for end in links.lines[rank].values():
        end.deliver()  # what came before
    return list(lines.values())
