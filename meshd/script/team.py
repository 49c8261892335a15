"""Collectives among some of the ranks, on plain bytes.

Sums and barriers of the whole group take rounds. The rest are messages, and every fold goes in rank
order. Each rank keeps a *chain*, a checksum of the collectives that it has called on a team, and
marks its messages and rounds with it. So ranks that have called different ones soon find out.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NoReturn
from zlib import crc32

from meshd import native
from meshd.script import marks
from meshd.script.engine import engine
from meshd.script.messages import History, PastCollective
from meshd.script.places import Place, name_place, scripts_place
from meshd.script.requests import OF_COLLECTIVES, Bytes, Request, Round, Work

_LATEST_KEPT = 32  # collectives, for naming the first that differs
_TEAMS_COMPARED = 256  # at the script's end; these are the ones that were made last
_SHARED_FOLD_BYTES = 64 << 10  # from here on, each rank folds only a part

_latest: deque[tuple[int, int, int, bytes, Place]] = deque(maxlen=_LATEST_KEPT)
_teams: deque["Team"] = deque(maxlen=_TEAMS_COMPARED)


class Fold:
    """How to combine two ranks' elements. `combine(left, right)` leaves its result in `right`."""

    def __init__(
        self, combine: Callable[[memoryview, memoryview], object], item_bytes: int, dtype: int,
        operation: int | None = None,
    ) -> None:  # fmt: skip
        """With an `operation` of the C core, `combine` is only for dtypes that C lacks."""
        self.item_bytes = item_bytes
        self.dtype = dtype
        is_native = operation is not None and native.fold_bytes(operation, dtype, b"", bytearray())
        self.operation = operation if is_native else None
        self._combine = combine

    def of(self, parts: Sequence[memoryview]) -> memoryview:
        """It overwrites all but the first of them."""
        for left, right in pairwise(parts):
            if self.operation is not None:
                native.fold_bytes(self.operation, self.dtype, left, right)
            elif len(right):
                self._combine(left, right)
        return parts[-1]


def derive_context(*from_these: object) -> int:
    """Ranks that pass the same get the same, with no need to talk."""
    text = repr(from_these).encode()
    mixed = crc32(text) << 32 | crc32(text.translate(bytes(7 * n % 256 for n in range(256))))
    return (mixed >> 2 | 2) & ~OF_COLLECTIVES


def history() -> History:
    latest = (
        PastCollective(context, number, chain, text.decode(), name_place(place))
        for context, number, chain, text, place in list(_latest)
    )
    return History(tuple(latest), tuple((it.context, it.number, it.chain) for it in list(_teams)))


class Team:
    def __init__(self, context: int, ranks: tuple[int, ...], *, has_rounds: bool = False) -> None:
        """`ranks` are its members' ranks in the whole group."""
        self.context = context | OF_COLLECTIVES
        self.ranks = ranks
        self.index = ranks.index(engine.rank)
        self.others = [index for index in range(len(ranks)) if index != self.index]
        self.has_rounds = has_rounds
        self.number = 0
        self.chain = context & 0xFFFFFFFF
        _teams.append(self)

    def add(self, text: bytes, place: Place) -> int:
        """Count a collective that goes by messages. Returns their marks."""
        self.number += 1
        self.chain = chain = crc32(text, self.chain)
        _latest.append((self.context, self.number, chain, text, place))
        return chain << marks.SERIAL_SHIFT

    def marks_of_next(self, text: bytes) -> int:
        """What `add` will return, for a root that sends first and keeps the books afterwards."""
        return crc32(text, self.chain) << marks.SERIAL_SHIFT

    def begin(self, text: str) -> "Collective":
        """`text` names the call, and must be the same on every rank."""
        self.add(text.encode(), scripts_place())
        return Collective(self)

    def barrier(self, text: str, *, may_take_round: bool = True) -> Work[None]:
        if self.has_rounds and may_take_round:
            yield (engine.round(Round(self.chain, native.BARRIER, 0, b"", bytearray())),)
        else:
            yield from self.begin(text).barrier()

    def takes_round_for(self, fold: Fold) -> bool:
        return self.has_rounds and fold.operation is not None

    def allreduce(self, text: str, x: memoryview, out: memoryview, fold: Fold) -> Work[None]:
        """`x` is `out`, or else does not overlap it."""
        if self.has_rounds and fold.operation is not None:
            yield (engine.round(Round(self.chain, fold.operation, fold.dtype, x, out)),)
        else:
            yield from self.begin(text).allreduce(x, out, fold)


class Collective:
    """One call on a team. Its methods name members by their index in that."""

    def __init__(self, team: Team) -> None:
        self.index = team.index
        self.others = team.others
        self.size = len(team.ranks)
        self._team = team
        self._tag = team.number
        self._chain = team.chain

    def exchange(
        self, sends: Iterable[tuple[int, Bytes, int]] = (),
        receives: Iterable[tuple[int, memoryview | None, int]] = (), *, exact: bool = True,
    ) -> Work[list[Bytes]]:  # fmt: skip
        """Each part has its member and its marks. Returns what came for those with no buffer.
        Unless it is `exact`, a part may be shorter than its buffer."""
        ranks, context, tag = self._team.ranks, self._team.context, self._tag
        expected = [
            (engine.receive(ranks[index], context, tag, into), into, marked)
            for index, into, marked in receives
        ]
        chain = self._chain << marks.SERIAL_SHIFT
        sent = [
            engine.send(ranks[index], context, tag, marked | chain, data)
            for index, data, marked in sends
        ]
        came: list[Bytes] = []
        for receive, into, marked in expected:
            yield (receive,)
            letter = receive.letter
            if letter.marks >> marks.SERIAL_SHIFT != self._chain:
                yield from _mismatch(
                    f"ranks {letter.source} and {engine.rank} made different calls"
                )
            room = letter.size if into is None else len(into)
            is_unfit = letter.size > room or (exact and letter.size < room)
            if is_unfit or (room and marks.dtypes_differ(letter.marks, marked)):
                yield from _mismatch(
                    f"rank {letter.source} sent {letter.size:,} bytes of "
                    f"{marks.name_dtype(letter.marks)}, where rank {engine.rank} expects {room:,} "
                    f"bytes of {marks.name_dtype(marked)}"
                )
            marks.check_order(letter.marks, marked)
            if letter.data is not None:
                came.append(letter.data)
        yield sent
        return came

    def barrier(self) -> Work[None]:
        if self.index:
            yield from self.exchange([(0, b"", 0)], [(0, None, 0)])
        else:
            yield from self.exchange(receives=[(index, None, 0) for index in self.others])
            yield from self.exchange([(index, b"", 0) for index in self.others])

    def broadcast(self, data: memoryview, marked: int, root: int) -> Work[None]:
        if self.index == root:
            yield from self.exchange([(index, data, marked) for index in self.others])
        else:
            yield from self.exchange(receives=[(root, data, marked)])

    def fold_from(
        self, members: Sequence[int], size: int, sends: Iterable[tuple[int, Bytes]], fold: Fold
    ) -> Work[memoryview]:
        """Send these parts, and fold the ones that come from `members`, which may include us."""
        parts = [memoryview(bytearray(size)) for _ in members]
        yield from self.exchange(
            [(index, data, fold.dtype) for index, data in sends],
            [(index, part, fold.dtype) for index, part in zip(members, parts, strict=True)],
        )
        return fold.of(parts) if parts else memoryview(b"")

    def reduce(self, x: memoryview, fold: Fold, root: int) -> Work[memoryview]:
        members = range(self.size if self.index == root else 0)
        return self.fold_from(members, len(x), [(root, x)], fold)

    def scan(self, x: memoryview, fold: Fold, *, inclusive: bool) -> Work[memoryview]:
        later = range(self.index + (not inclusive), self.size)
        return self.fold_from(range(self.index + inclusive), len(x), [(i, x) for i in later], fold)

    def reduce_scatter(self, parts: Sequence[memoryview], fold: Fold) -> Work[memoryview]:
        return self.fold_from(range(self.size), len(parts[self.index]), enumerate(parts), fold)

    def allreduce(
        self, x: memoryview, out: memoryview, fold: Fold, *, has_sent: bool = False
    ) -> Work[None]:
        """A shortcut may have made the sends of a small one."""
        is_few = self.size <= native.MAX_SUMMED_BY_ALL_RANKS
        if is_few and self.size * len(x) <= native.MAX_SUMMED_BY_ALL_BYTES:
            targets = [self.index] if has_sent else range(self.size)
            total = yield from self.fold_from(
                range(self.size), len(x), [(to, x) for to in targets], fold
            )
            if len(out):
                out[:] = total
            return
        if len(x) < _SHARED_FOLD_BYTES or self.size == 1:
            total = yield from self.reduce(x, fold, 0)
            if self.index == 0 and len(out):
                out[:] = total
            yield from self.broadcast(out, fold.dtype, 0)
            return
        each, extra = divmod(len(x) // fold.item_bytes, self.size)
        sizes = [(each + (index < extra)) * fold.item_bytes for index in range(self.size)]
        total = yield from self.reduce_scatter(split(x, sizes), fold)
        yield from self.exchange(
            [(index, total, fold.dtype) for index in range(self.size)],
            [(index, part, fold.dtype) for index, part in enumerate(split(out, sizes))],
        )


def split(whole: memoryview, sizes: Iterable[int]) -> list[memoryview]:
    return [whole[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def _mismatch(reason: str) -> Work[NoReturn]:
    engine.supervisor.report_mismatch(reason)
    while True:
        yield (Request(),)
