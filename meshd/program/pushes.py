"""The records that a program has pushed, on their way to the daemon.

After a quiet spell a record goes at once. Those that follow it closely are gathered, and go at the
end of a step, or with a later push, once `_GATHER_S` has passed.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct

from meshd.text import name_bytes, suggest

MAX_RECORD_BYTES = 1 << 20
_GATHER_S = 0.0005
_FULL_MESSAGE_BYTES = 48 << 10
_ALLOWED_BYTES = 4 << 20  # however many records are allowed
_RUN_BYTES = 96  # what a run costs beside its records, at most


class PushedRun(Struct, frozen=True, array_like=True):
    """Records of one size for the same consumers, end to end."""

    to: str | None
    count: int
    data: bytes


class Pushes:
    def __init__(
        self, feeds: Collection[str], clock_s: Callable[[], float],
        send: Callable[[int, list[PushedRun], bool], int] | None,
    ) -> None:  # fmt: skip
        """Only rank 0 has `send`. It takes the last record's step, the records, and whether to ask
        for a new allowance, which it then returns."""
        self.needs_tending = False  # there is something for `after_step` or `flush` to do
        self.is_urgent = True  # else the daemon holds them until the ticket ends anyway
        self._feeds = feeds
        self._clock_s = clock_s
        self._send = send
        self._runs: list[tuple[str | None, list[bytes]]] = []
        self._run: list[bytes] = []
        self._form: tuple[str | None, int] | None = None  # the last run's consumer and size
        self._gathered_bytes = self._sent_bytes = 0
        self._allowed = self._step = 0
        self._pushed_s = self._send_at_s = -math.inf

    def add(self, record: Any, to: str | None, step: int) -> None:
        data = record if type(record) is bytes else _bytes_of(record)
        if (to, len(data)) != self._form:
            self._begin_run(to, len(data))
        if not self._send:
            return
        self._run.append(data)
        self._step = step
        self._allowed -= 1
        self._gathered_bytes += len(data) + 1
        self.needs_tending = True
        if self._gathered_bytes >= _FULL_MESSAGE_BYTES:
            self._hand_over(asks=False)
        elif self.is_urgent:
            self._pushed_s = self._clock_s()
            if self._pushed_s >= self._send_at_s:
                self._hand_over(asks=False)

    def _begin_run(self, to: str | None, size_bytes: int) -> None:
        if to is not None and to not in self._feeds:
            hint = suggest(str(to), self._feeds)
            raise ValueError(f"`feeds` in program.toml does not name {to!r}; {hint}")
        if size_bytes > MAX_RECORD_BYTES:
            raise ValueError(
                f"a record has at most {name_bytes(MAX_RECORD_BYTES)}, not {size_bytes:,}"
            )
        if self._send:
            self._form, self._run = (to, size_bytes), []
            self._runs.append((to, self._run))
            self._gathered_bytes += _RUN_BYTES

    def after_step(self) -> None:
        """This may wait until the daemon has room."""
        if self._allowed <= 0 or self._sent_bytes >= _ALLOWED_BYTES:
            self._hand_over(asks=True)
        elif self._runs and self._clock_s() >= self._send_at_s:
            self._hand_over(asks=False)
        self.needs_tending = bool(self._runs)

    def flush(self) -> None:
        if self._runs:
            self._hand_over(asks=False)
        self.needs_tending = False

    def _hand_over(self, *, asks: bool) -> None:
        runs = [PushedRun(to, len(records), b"".join(records)) for to, records in self._runs]
        self._sent_bytes += self._gathered_bytes
        self._runs, self._form, self._gathered_bytes = [], None, 0
        allowed = self._send(self._step, runs, asks) if self._send else 0
        if asks:
            self._allowed, self._sent_bytes = allowed, 0
        self._send_at_s = self._pushed_s + _GATHER_S


def _bytes_of(record: Any) -> bytes:
    if hasattr(record, "dtype") and hasattr(record, "tobytes"):
        if record.dtype.hasobject or hasattr(record, "mask"):
            raise TypeError("a record cannot be a masked array, or one of objects")
        return bytes(record.tobytes())
    try:
        return memoryview(record).tobytes()
    except TypeError:
        kind = type(record).__name__
        raise TypeError(f"a record must be bytes or a numpy array, not {kind}") from None
