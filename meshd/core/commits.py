"""When members' snapshots count as a commit."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import xxhash

from meshd.core.events import Completed
from meshd.core.pipe_records import PipePosition
from meshd.errors import Error, OutOfStep
from meshd.mailbox.tickets import TicketStatus
from meshd.mailbox.view import Array
from meshd.text import name_ranks
from meshd.worker.snapshot import Piece, Snapshot

Value = TypeVar("Value", bound=Hashable)
Position = tuple[int, int]  # a step, and the serial number of the last client task


@dataclass(frozen=True)
class Commit:
    tasks: int  # it holds the client tasks up to this serial number
    snapshots: tuple[Snapshot, ...]
    pipes: PipePosition = field(default_factory=PipePosition)

    @property
    def step(self) -> int:
        return self.snapshots[0].step

    @property
    def position(self) -> Position:
        return self.step, self.tasks

    @property
    def round(self) -> int:
        return self.snapshots[0].round

    @property
    def finished(self) -> bool:
        return self.snapshots[0].finished

    def member_digest(self, rank: int, *, replicated: bool) -> str:
        """Of the arrays that are equal on all members, or of the others as this one holds them."""
        return _digest(_contents(self.snapshots[rank], replicated=replicated))

    def blocks(self, name: str) -> list[Piece]:
        """Of a split array, by rank."""
        return [it.piece_of(a) for it in self.snapshots for a in it.arrays if a.name == name]

    def sum_of_rows(self, name: str) -> tuple[int, int]:
        low, high = zip(*(snapshot.row_sums[name] for snapshot in self.snapshots), strict=True)
        return sum(low) % 2**64, sum(high) % 2**64

    @cached_property
    def digest(self) -> str:
        """Without local arrays it does not depend on the group's size."""
        first = self.snapshots[0]
        contents = _contents(first, replicated=True)
        for array in first.arrays:
            if array.rows is not None:
                sums = self.sum_of_rows(array.name)
                contents[array.name] = f"{array.dtype} {array.whole_shape} {sums}"
        for rank, snapshot in enumerate(self.snapshots):
            local = (array for array in snapshot.arrays if array.local)
            contents |= {f"rank{rank}:{it.name}": _spell(snapshot, it) for it in local}
        return _digest(contents)


def _digest(contents: dict[str, str]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(map(" ".join, sorted(contents.items()))).encode())


def _spell(snapshot: Snapshot, array: Array) -> str:
    return f"{array.dtype} {array.shape} {snapshot.digests.get(array.name)}"


def _contents(snapshot: Snapshot, *, replicated: bool) -> dict[str, str]:
    arrays = (array for array in snapshot.arrays if array.replicated == replicated)
    return {array.name: _spell(snapshot, array) for array in arrays}


def contents_of(snapshot: Snapshot) -> dict[str, str]:
    """What is in each array, in a form that is good for comparing."""
    return {array.name: _spell(snapshot, array) for array in snapshot.arrays}


def ranks_by_value(values: Iterable[Value]) -> dict[Value, list[int]]:
    """The ranks that hold each distinct value."""
    ranks: dict[Value, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(rank)
    return ranks


def check_agreement(snapshots: Sequence[Snapshot], previous: Commit | None) -> None:
    step = snapshots[0].step
    positions = ranks_by_value((s.step, s.round, s.finished) for s in snapshots)
    if len(positions) > 1:
        where = (
            f"{name_ranks(ranks)} at step {at}, round {round}{' (finished)' if finished else ''}"
            for (at, round, finished), ranks in positions.items()
        )
        raise OutOfStep(f"the members are out of step: {'; '.join(where)}")

    _check_split_arrays(snapshots)
    first = snapshots[0]
    if all((it.arrays, it.digests) == (first.arrays, first.digests) for it in snapshots[1:]):
        return
    contents = [_contents(snapshot, replicated=True) for snapshot in snapshots]
    differing = [
        (name, sides)
        for name in {name: None for member in contents for name in member}
        if len(sides := ranks_by_value(member.get(name) for member in contents)) > 1
    ]
    if differing:
        (name, sides), others = differing[0], [name for name, _ in differing[1:8]]
        when = (
            f"between steps {previous.step} and {step}" if previous else f"by step {step}, in init"
        )
        also = f" (also: {', '.join(others)})" if others else ""
        raise Error(
            f"the members diverged {when}: array {name!r} differs between "
            + " and ".join(map(name_ranks, sides.values()))
            + f"{also}; change it only by values that all ranks share, or declare it with "
            "local=True"
        )


def _check_split_arrays(snapshots: Sequence[Snapshot]) -> None:
    if not any(snapshot.row_sums for snapshot in snapshots):
        return
    declared = ranks_by_value(
        tuple(
            f"{it.name!r} as {it.dtype} {it.whole_shape}" for it in s.arrays if it.rows is not None
        )
        for s in snapshots
    )
    if len(declared) > 1:
        sides = (
            f"{name_ranks(ranks)}: {', '.join(it) or 'none'}" for it, ranks in declared.items()
        )
        raise Error(
            "all members must declare the same split arrays, each with the whole's shape; "
            + "; ".join(sides)
        )


def unbalanced_pair(completions: Sequence[Completed]) -> tuple[int, int] | None:
    """A sender and a receiver that have not counted the same number of messages."""
    if not any(one.traffic[0] for one in completions):
        return None
    none = (0,) * len(completions)
    sent, received = ([one.traffic[side] or none for one in completions] for side in (0, 1))
    for receiver, (counted, due) in enumerate(zip(received, zip(*sent, strict=True), strict=True)):
        if counted != due:
            return next(rank for rank, count in enumerate(due) if count != counted[rank]), receiver
    return None


def check_finished_together(grant: Sequence[Completed], first_step: int) -> None:
    endings = ranks_by_value((one.status is TicketStatus.FINISHED, one.result) for one in grant)
    if len(endings) > 1:
        stories = (
            f"{name_ranks(ranks)} {'finished at' if finished else 'ran on to'} {first_step + steps}"
            for (finished, steps), ranks in endings.items()
        )
        raise OutOfStep(
            f"all members must call ctx.finish() in the same step: {'; '.join(stories)}"
        )
