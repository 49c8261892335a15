"""Under `--chaos`: whether a rank sends the same after a recovery as it did the first time.

Checksums of what it sends go into memory that outlasts the rank. Only the first calls after the
top of the script and after each snapshot are watched: a recovery repeats those, and a call that is
watched can take no shortcut.
"""

from collections import Counter
from collections.abc import Callable
from zlib import crc32

from meshd.script.places import Place, name_place, scripts_place
from meshd.script.requests import Bytes, Result, Work

TABLE_BYTES = 64 << 10  # newer checksums take the place of older ones
WATCHED_CALLS = 256
_WATCHED_BYTES = 1 << 20  # at the start of each message
_ENOUGH_COMPARED = 64

_COMPARED = 0  # the table's first word counts. Each of the others has a key's hash and a checksum


class _Call:
    def __init__(self, number: int, place: Place) -> None:
        self.number = number
        self.place = place
        self.sent: Counter[tuple[int, int]] = Counter()  # by receiver and tag


class RedoCheck:
    def __init__(self, report: Callable[[str], None]) -> None:
        """`report` is given the file and line of a call that sent something else."""
        self.last_watched = 0
        self.call: _Call | None = None  # the one whose work is running
        self._table: memoryview | None = None
        self._has_recorded = False
        self._reported: set[Place] = set()
        self._report = report

    def attach(self, table: memoryview) -> None:
        self._table = table.cast("Q")

    def watch_from(self, calls: int) -> None:
        """A recovery may start here."""
        if self._table:
            self.last_watched, self._has_recorded = calls + WATCHED_CALLS, False

    @property
    def wants_redo(self) -> bool:
        """Whether this rank has compared little, and a recovery would now let it compare more."""
        table = self._table
        return self._has_recorded and table is not None and table[_COMPARED] < _ENOUGH_COMPARED

    def watched(self, work: Work[Result], number: int) -> Work[Result]:
        call = _Call(number, scripts_place())
        while True:
            self.call = call
            try:
                awaited = next(work)
            except StopIteration as end:
                result: Result = end.value
                return result
            finally:
                self.call = None
            yield awaited

    def sending(self, to: int, tag: int, data: Bytes) -> None:
        call, table = self.call, self._table
        if not call or not table or not len(data):
            return
        call.sent[to, tag] += 1
        key = hash((call.number, to, tag, call.sent[to, tag])) % 2**64
        slot, word = 1 + key % (len(table) - 1), key >> 32 << 32 | crc32(data[:_WATCHED_BYTES])
        if table[slot] >> 32 == key >> 32:
            table[_COMPARED] += 1
            if table[slot] != word and call.place not in self._reported:
                self._reported.add(call.place)
                self._report(name_place(call.place))
        else:
            self._has_recorded = True
        table[slot] = word
