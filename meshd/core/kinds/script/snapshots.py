"""Taking a snapshot of all of a script's ranks.

    state     event                                 then
    none      one is due, or a rank wishes for one  ask the others to pause          -> pausing
    pausing   every rank has paused or ended        tell each what is on its way     -> forking
    pausing   a rank has an obstacle, or is late    let the paused ones go on        -> none
    forking   every rank has left a frozen copy     keep these, and drop the older   -> none
    forking   a rank has an obstacle, or is late    drop the new copies              -> none
    any       a rank is lost                        drop the new copies              -> none

Each `Paused` and each `Forked` gets exactly one answer, and its rank releases nothing meanwhile. So
once all have paused, their counters are a consistent cut. No rank goes on before all have forked.
"""

import math
from dataclasses import dataclass, field

from meshd.core.actions import Action, DropSnapshot, KeepSnapshot, Nudge, Tell
from meshd.core.events import Counters
from meshd.core.invariant import invariant
from meshd.core.pacing import MAX_GAP_S
from meshd.script.messages import OP_PAUSE, Fork, Forked, GoOn

_SHARE = 0.02  # of the time, for snapshots and the page faults that follow them
_LEAST_GAP_S = 0.2
_LEAST_GAP_BEFORE_A_WISH_S = 0.05
_MAX_SAVED_S = 0.1  # of the share that has gone unused
_ADVANCE_AFTER_A_CHANGE_S = 0.03  # how much of its future share a snapshot may use
_ADVANCE_FOR_A_WISH_S = 0.5
_FIRST_BOUND_S = 0.05  # how long paused ranks wait for the rest. It doubles each time it runs out
_MAX_BOUND_S = 5.0
_BOUND_FOR_A_WISH_S = 0.5
_FORKING_BOUND_S = 30.0


@dataclass(frozen=True)
class Kept:
    number: int
    taken_s: float
    calls: int  # the most that any rank had made
    ranks: frozenset[int]  # the others had ended


@dataclass
class _Attempt:
    number: int
    is_wished_for: bool = False
    paused: dict[int, Counters] = field(default_factory=dict)
    blocked: set[int] = field(default_factory=set)
    forked: dict[int, Forked] | None = None  # once they have been told to fork
    began_s: float = math.inf  # when the first rank paused
    forking_s: float = math.inf
    deadline_s: float = math.inf


class Snapshots:
    def __init__(self, size: int, actions: list[Action], *, enabled: bool) -> None:
        self.kept: Kept | None = None
        self.count = 0
        self.obstacle: str | None = None  # to the last attempt
        self.enabled = enabled
        self._size = size
        self._actions = actions
        self._ended: dict[int, Counters] = {}
        self._attempt: _Attempt | None = None
        self._numbers = 0
        self._bound_s = _FIRST_BOUND_S
        self._paid_at_s: float | None = None  # when the share will have covered all costs so far
        self._last_end_s = 0.0
        self._has_changes = False

    @property
    def _running(self) -> list[int]:
        return [rank for rank in range(self._size) if rank not in self._ended]

    @property
    def wake_at_s(self) -> float:
        if self._attempt:
            return self._attempt.deadline_s
        if not self.enabled or not self._running:
            return math.inf
        advance_s = _ADVANCE_AFTER_A_CHANGE_S if self._has_changes else 0.0
        return max(self._last_end_s + _LEAST_GAP_S, self._affordable_at_s(advance_s))

    def _affordable_at_s(self, advance_s: float) -> float:
        return min((self._paid_at_s or 0.0) - advance_s / _SHARE, self._last_end_s + MAX_GAP_S)

    # Epochs.

    def begin(self, ended: dict[int, Counters], now_s: float) -> None:
        """`ended` is the epoch's table, which its owner adds to."""
        self._ended, self._last_end_s = ended, now_s
        if self._paid_at_s is None:
            self._paid_at_s = now_s

    def suspend(self) -> None:
        """The next launch drops the copies of an attempt."""
        self._attempt = None

    def lost(self, number: int, now_s: float) -> bool:
        """One of its copies has died. Returns whether it was the one kept."""
        if self._attempt and self._attempt.number == number:
            self._drop("the loss of a copy", now_s)
        if not self.kept or self.kept.number != number:
            return False
        self._actions.append(DropSnapshot(number))
        self.kept, self._paid_at_s = None, now_s
        return True

    def disable(self, now_s: float) -> None:
        self.enabled = False
        if self._attempt:
            self._drop(self.obstacle, now_s)

    # Ranks.

    def changed(self) -> None:
        self._has_changes = True

    def paused(self, rank: int, counters: Counters, by_its_wish: bool, now_s: float) -> None:
        if not self._attempt and by_its_wish and self._grants_wish(now_s):
            self._open(except_for=rank)
        if not (attempt := self._attempt):
            self._actions.append(Tell(rank, GoOn(False)))
            return
        invariant(attempt.forked is None and rank not in attempt.paused, "a rank pauses once")
        attempt.paused[rank] = counters
        attempt.blocked.discard(rank)
        attempt.is_wished_for |= by_its_wish
        attempt.began_s = min(attempt.began_s, now_s)
        least_s = _BOUND_FOR_A_WISH_S if attempt.is_wished_for else 0.0
        attempt.deadline_s = attempt.began_s + max(self._bound_s, least_s)

    def _grants_wish(self, now_s: float) -> bool:
        is_fresh = self.kept and now_s < self.kept.taken_s + _LEAST_GAP_BEFORE_A_WISH_S
        can_afford = now_s >= self._affordable_at_s(_ADVANCE_FOR_A_WISH_S)
        return self.enabled and can_afford and not is_fresh

    def blocked(self, rank: int, obstacle: str, now_s: float) -> None:
        """Where one rank is about to start its workers, the others may be about to end theirs."""
        self.obstacle = f"rank {rank} has {obstacle}"
        if self._attempt and self._attempt.is_wished_for:
            self._attempt.blocked.add(rank)
        elif self._attempt:
            self._drop(self.obstacle, now_s)

    def stalled(self, rank: int, now_s: float) -> None:
        if self._attempt and rank in self._attempt.blocked:  # it waits for one that is paused
            self._drop(self.obstacle, now_s)

    def forked(self, rank: int, report: Forked) -> None:
        attempt = self._attempt
        if not attempt or attempt.forked is None or attempt.number != report.number:
            self._actions += DropSnapshot(report.number), Tell(rank, GoOn(False))
            return
        attempt.forked[rank] = report

    # Deciding.

    def decide(self, now_s: float) -> None:
        if not (attempt := self._attempt):
            if now_s >= self.wake_at_s:
                self._open()
        elif not self._running:
            self._drop(self.obstacle, now_s)
        elif attempt.forked is None and attempt.paused.keys() == set(self._running):
            self._fork(attempt, now_s)
        elif attempt.forked and attempt.forked.keys() == attempt.paused.keys():
            self._close(attempt, attempt.forked, now_s)
        elif now_s >= attempt.deadline_s:
            arrived = attempt.paused if attempt.forked is None else attempt.forked
            late = next(rank for rank in self._running if rank not in arrived)
            if late not in attempt.blocked:
                self._bound_s = min(2 * self._bound_s, _MAX_BOUND_S)
                self.obstacle = f"rank {late} did not come to a call in time"
            self._drop(self.obstacle, now_s)

    def _open(self, except_for: int | None = None) -> None:
        self._numbers += 1
        self._attempt = _Attempt(self._numbers)
        self._actions += (Nudge(rank, OP_PAUSE) for rank in self._running if rank != except_for)

    def _fork(self, attempt: _Attempt, now_s: float) -> None:
        cut = [(attempt.paused | self._ended)[rank] for rank in range(self._size)]
        last_round = min(counters.round for counters in cut)
        attempt.forked, attempt.forking_s, attempt.deadline_s = {}, now_s, now_s + _FORKING_BOUND_S
        for rank in attempt.paused:
            sent = tuple(counters.sent[rank] for counters in cut)
            self._actions.append(Tell(rank, Fork(attempt.number, last_round, sent)))

    def _close(self, attempt: _Attempt, forked: dict[int, Forked], now_s: float) -> None:
        for rank, report in forked.items():
            if report.obstacle:
                self._drop(f"rank {rank} has {report.obstacle}", now_s)
                return
        calls = max(counters.calls for counters in attempt.paused.values())
        self.kept = Kept(attempt.number, now_s, calls, frozenset(forked))
        self.count += 1
        self.obstacle, self._has_changes = None, False
        self._actions.append(KeepSnapshot(attempt.number))
        self._actions += (Tell(rank, GoOn(True)) for rank in forked)
        # A script that is about to fork its own workers would have had those page faults anyway.
        later_s = 0.0 if attempt.is_wished_for else max(it.later_cost_s for it in forked.values())
        # Ending the older copies takes about as long as making these did.
        self._end(attempt, later_s + now_s - attempt.forking_s, now_s)

    def _drop(self, obstacle: str | None, now_s: float) -> None:
        """Ranks that are still forking are answered when they report."""
        if attempt := self._attempt:
            self.obstacle = obstacle
            self._actions.append(DropSnapshot(attempt.number))
            waiting = attempt.paused if attempt.forked is None else attempt.forked
            self._actions += (Tell(rank, GoOn(False)) for rank in waiting)
            later_s = max((it.later_cost_s for it in (attempt.forked or {}).values()), default=0.0)
            self._end(attempt, later_s, now_s)

    def _end(self, attempt: _Attempt, later_cost_s: float, now_s: float) -> None:
        cost_s = max(0.0, now_s - attempt.began_s) + later_cost_s
        paid_at_s = max(self._paid_at_s or now_s, now_s - _MAX_SAVED_S / _SHARE)
        self._paid_at_s = paid_at_s + cost_s / _SHARE
        self._attempt, self._last_end_s = None, now_s
