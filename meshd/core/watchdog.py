"""Who is late and who is hung, judged from samples of the members' gauges."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from meshd.core.events import Place, Sample
from meshd.core.pacing import time_present_s
from meshd.relay.links import ROUND_BOUND_S

LAUNCH_DEADLINE_S = 60.0  # at least; imports and loading data are not held to a short `task_ms`
_SLOWEST_COMMIT_BYTES_PER_S = 100e6

Key = TypeVar("Key")


def deadline_s(task_ms: int, view_bytes: int, *, is_joining: bool) -> float:
    if is_joining:
        return max(task_ms / 1000, LAUNCH_DEADLINE_S)
    return task_ms / 1000 + view_bytes / _SLOWEST_COMMIT_BYTES_PER_S


class Watchdog:
    """One epoch's stopwatches. They only ever add up gaps between two samples that look alike."""

    def __init__(self) -> None:
        self.sampled_s: float | None = None
        self.late: list[int] = []
        self.waited_s = 0.0
        self._slept_s: list[float] = []
        self._behind: dict[int, tuple[object, float]] = {}
        self._busy: dict[Place, tuple[object, float]] = {}

    def observe(
        self, members: Sequence[Sample], owed: Sequence[int], joining: set[Place], now_s: float
    ) -> None:
        """`owed` is each rank's open tickets, and `joining` the places that are not ready yet."""
        gap_s = 0.0 if self.sampled_s is None else time_present_s(self.sampled_s, now_s)
        self.sampled_s = now_s

        slept_s = [member.round_wait_s for member in members]
        earlier_s, self._slept_s = self._slept_s or slept_s, slept_s
        # The part of the gap that each spent otherwise than asleep, waiting for other members.
        awake_s = [
            gap_s - (b - a) if gap_s else 0.0 for a, b in zip(earlier_s, slept_s, strict=True)
        ]

        positions = [(it.round, -count, it.step) for it, count in zip(members, owed, strict=True)]
        front, any_waits = max(positions), min(awake_s) < gap_s / 2
        behind: dict[int, object] = {
            rank: (member.round, member.step, member.task_edges)
            for rank, member in enumerate(members)
            if owed[rank] and (any_waits or positions[rank] < front)
        }
        self._behind = _tick(self._behind, behind, awake_s.__getitem__)
        waits = {rank: s for rank, (_, s) in self._behind.items() if s >= ROUND_BOUND_S * 0.9}
        self.late, self.waited_s = sorted(waits), max(waits.values(), default=0.0)

        busy: dict[Place, object] = {}
        for rank, member in enumerate(members):
            unclaimed = owed[rank] > sum(edges % 2 for edges in member.task_edges)
            for node, edges in enumerate(() if member.is_stale else member.task_edges):
                if (rank, node) in joining:
                    busy[rank, node] = "joining"
                elif edges % 2 or unclaimed:
                    busy[rank, node] = member.step, edges, member.marks[node : node + 1]
        if any(member.is_debugged for member in members):
            busy.clear()
        self._busy = _tick(self._busy, busy, lambda place: awake_s[place[0]])

    def forget(self, place: Place) -> None:
        """A new worker there gets the whole of its time."""
        self._busy.pop(place, None)

    def busy_s(self) -> dict[Place, float]:
        """How long each node has spent on its current launch, step, task or item, but for waits."""
        return {place: seconds for place, (_, seconds) in self._busy.items()}


def _tick(
    before: dict[Key, tuple[object, float]], marks: dict[Key, object], gap_s: Callable[[Key], float]
) -> dict[Key, tuple[object, float]]:
    """Run on each stopwatch whose mark is unchanged, and start the others afresh."""
    after = {}
    for key, mark in marks.items():
        old_mark, seconds = before.get(key, (None, 0.0))
        after[key] = mark, seconds + gap_s(key) if mark == old_mark else 0.0
    return after
