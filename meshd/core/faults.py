"""Whose fault a loss was, and how long to go on trying."""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from meshd.core.events import Exited, Place, Sample
from meshd.errors import Error
from meshd.worker.messages import name_exit

MAX_FAILURES_AT_A_STEP = 3
MAX_LOSSES_WITHOUT_PROGRESS = 25  # of any one rank

_FIRST_BACK_OFF_S = 0.05
_MAX_BACK_OFF_S = 5.0
_HEALTHY_S = 10.0

_SELF_INFLICTED = {
    -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL, -signal.SIGSEGV,
    -signal.SIGSYS, -signal.SIGTRAP, -signal.SIGXCPU, -signal.SIGXFSZ,
}  # fmt: skip


@dataclass(frozen=True)
class Fault:
    rank: int
    step: int | None  # None for a program without steps
    own: bool  # the program's doing, as opposed to a kill from outside
    what: str
    detail: str = ""

    @property
    def headline(self) -> str:
        when = "" if self.step is None else f" at step {self.step}"
        return f"rank {self.rank} {self.what}{when}"

    def __str__(self) -> str:
        return f"{self.headline}:\n{self.detail}" if self.detail else self.headline


def fault_of(exited: Exited, step: int | None, reason: str | None) -> Fault:
    """`reason` is our reason, if it was we who killed it."""
    if exited.lost_host:
        return Fault(exited.place[0], step, False, f"was lost with host {exited.lost_host}")
    own = reason is not None or exited.status >= 0 or exited.status in _SELF_INFLICTED
    detail = f"Its last output:\n{exited.last_output}" if exited.last_output else ""
    return Fault(exited.place[0], step, own, reason or name_exit(exited.status), detail)


class Retries(Protocol):
    def progressed(self, members: Sequence[Sample]) -> None: ...
    def rested(self) -> None: ...
    def spend(self, fault: Fault, *, ends_epoch: bool) -> None: ...


class RetryBudget:
    """When recovering a step program has become pointless."""

    def __init__(self) -> None:
        self._failures: Counter[int | None] = Counter()  # by step
        self._losses: Counter[int] = Counter()  # by rank
        self._furthest = 0

    def progressed(self, members: Sequence[Sample]) -> None:
        if (step := min(member.step for member in members)) > self._furthest:
            self._furthest = step
            self._losses.clear()
            self._failures = Counter({s: n for s, n in self._failures.items() if (s or 0) >= step})

    def rested(self) -> None:
        """A group with nothing left to do is not stuck, whatever its step."""
        self._losses.clear()

    def spend(self, fault: Fault, *, ends_epoch: bool) -> None:
        """Raises once the budget is spent. Several ranks may fail in one attempt, and only the
        first, which ends the epoch, counts against the step."""
        self._losses[fault.rank] += 1
        if fault.own and ends_epoch:
            self._failures[fault.step] += 1
        if self._failures[fault.step] >= MAX_FAILURES_AT_A_STEP:
            what = "That" if fault.step is None else "That step"
            raise Error(f"{fault}\n{what} failed {MAX_FAILURES_AT_A_STEP} times, so meshd gave up.")
        if self._losses[fault.rank] >= MAX_LOSSES_WITHOUT_PROGRESS:
            raise Error(
                f"{fault}\nIt was lost {MAX_LOSSES_WITHOUT_PROGRESS} times with no progress in "
                "between, so meshd gave up. Is the machine short of memory?"
            )


class BackOff:
    """When to respawn the workers of a program without steps. It never gives up."""

    def __init__(self) -> None:
        self.due_s: dict[Place, float] = {}
        self._last: dict[Place, tuple[float, float]] = {}  # when it started, after what delay

    def schedule(self, place: Place, now_s: float, *, at_once: bool = False) -> float:
        if at_once:
            self.due_s[place] = now_s
            self._last.pop(place, None)
            return 0.0
        respawned_s, delay_s = self._last.get(place, (now_s, 0.0))
        if now_s - respawned_s >= _HEALTHY_S:
            delay_s = 0.0
        delay_s = min(max(2 * delay_s, _FIRST_BACK_OFF_S), _MAX_BACK_OFF_S)
        self.due_s[place] = now_s + delay_s
        self._last[place] = now_s + delay_s, delay_s
        return delay_s

    def take_due(self, now_s: float) -> list[Place]:
        due = [place for place, at_s in self.due_s.items() if at_s <= now_s]
        for place in due:
            del self.due_s[place]
        return due
