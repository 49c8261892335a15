"""When members' snapshots count as a commit."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import xxhash

from meshd.core.events import Completed
from meshd.errors import Error, OutOfStep
from meshd.mailbox.tickets import TicketStatus
from meshd.text import name_ranks
from meshd.worker.snapshot import Snapshot

Value = TypeVar("Value", bound=Hashable)


@dataclass(frozen=True)
class Commit:
    tasks: int  # it holds the client tasks up to this serial number
    snapshots: tuple[Snapshot, ...]

    @property
    def step(self) -> int:
        return self.snapshots[0].step

    @property
    def round(self) -> int:
        return self.snapshots[0].round

    @property
    def finished(self) -> bool:
        return self.snapshots[0].finished

    def digest(self, rank: int, *, local: bool) -> str:
        arrays = sorted(_contents(self.snapshots[rank], local=local).items())
        return xxhash.xxh3_128_hexdigest("\n".join(map(" ".join, arrays)).encode())


def _contents(snapshot: Snapshot, *, local: bool) -> dict[str, str]:
    return {
        array.name: f"{array.dtype} {array.shape} {snapshot.digests.get(array.name)}"
        for array in snapshot.arrays
        if array.local == local
    }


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

    first = snapshots[0]
    if all((it.arrays, it.digests) == (first.arrays, first.digests) for it in snapshots[1:]):
        return
    contents = [_contents(snapshot, local=False) for snapshot in snapshots]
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
