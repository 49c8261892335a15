"""One of a rank's two streams, over all of its epochs, without what a recovery prints again.

Output has a *position*: how many calls the rank had made, as its last mark says, then how many
lines it has printed since that mark, and then how many bytes of the next. A redo may print other
times or rates, so positions are compared and contents are not.
"""

from collections import deque
from typing import NamedTuple

from meshd.script.messages import OUTPUT_MARK

_MARK_BYTES = len(OUTPUT_MARK) + 8
_MAX_REMEMBERED_LINES = 100_000
_MAX_WITHHELD_LINES = 1000


class Position(NamedTuple):
    calls: int = 0
    lines: int = 0
    column: int = 0


class Transcript:
    def __init__(self) -> None:
        self._at = self._shown = self._at_snapshot = Position()
        self._unread = b""  # it may be the start of a mark
        self._line = b""
        self._shown_lines: set[int] = set()  # hashes, since the snapshot
        self._withheld: deque[bytes] = deque(maxlen=_MAX_WITHHELD_LINES)

    def feed(self, data: bytes) -> bytes:
        """Returns what is new."""
        data, new = self._unread + data, []
        while (start := data.find(OUTPUT_MARK)) >= 0 and len(data) >= start + _MARK_BYTES:
            new.append(self._take(data[:start]))
            calls = int.from_bytes(data[start + len(OUTPUT_MARK) : start + _MARK_BYTES])
            if self._at.calls == self._shown.calls:
                new.append(self._give_up_withheld())
            elif calls == self._shown.calls:
                self._withheld.clear()
            self._at, data = Position(calls), data[start + _MARK_BYTES :]
        if start < 0:
            tails = range(max(0, len(data) - len(OUTPUT_MARK)), len(data) + 1)
            start = next(at for at in tails if OUTPUT_MARK.startswith(data[at:]))
        self._unread = data[start:]
        return b"".join([*new, self._take(data[:start])])

    def _take(self, text: bytes) -> bytes:
        start = 0
        while self._at < self._shown and start < len(text):
            calls, lines, column = self._at
            end = text.find(b"\n", start) + 1 or len(text)
            if (calls, lines) == self._shown[:2]:  # only some of this line has been shown
                end = min(
                    end - text.endswith(b"\n", start, end), start + self._shown.column - column
                )
                if end == start:
                    break
            self._withhold(text[start:end])
            start = end
        if new := text[start:]:
            self._pass_over(new)
            self._shown = self._at
            self._withheld.clear()
            if len(self._shown_lines) < _MAX_REMEMBERED_LINES:
                *whole, self._line = (self._line + new).split(b"\n")
                self._shown_lines.update(map(hash, whole))
                self._line = self._line[-4096:]
        return new

    def _withhold(self, text: bytes) -> None:
        self._pass_over(text)
        self._line = self._line[-4096:] + text
        if text.endswith(b"\n"):
            if hash(self._line[:-1]) not in self._shown_lines:
                self._withheld.append(self._line)
            self._line = b""

    def _pass_over(self, text: bytes) -> None:
        calls, lines, column = self._at
        if count := text.count(b"\n"):
            self._at = Position(calls, lines + count, len(text) - text.rfind(b"\n") - 1)
        else:
            self._at = Position(calls, lines, column + len(text))

    def finish(self) -> bytes:
        """The rank has ended."""
        rest, self._unread = self._take(self._unread), b""
        return self._give_up_withheld() + rest

    def _give_up_withheld(self) -> bytes:
        """If a redo has printed fewer lines than its first run, it has taken another course. The
        lines that differ are then news after all."""
        withheld = b"".join(self._withheld) if self._at[:2] < self._shown[:2] else b""
        self._withheld.clear()
        return withheld

    def keep(self) -> None:
        self._at_snapshot = self._at
        if self._at >= self._shown:
            self._shown_lines.clear()

    def rewind(self) -> None:
        self._at, self._unread, self._line = self._at_snapshot, b"", b""
        self._withheld.clear()
