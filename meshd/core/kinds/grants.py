"""How far a step program's members may go, and holds on request.

    commit.step  <=  reached  <=  limit  <=  horizon  <=  goal

`reached` is done and `limit` is granted, both in this epoch. `horizon` is the highest step that
any epoch may have come to, and no new task runs below it. `goal` is as far as anybody has asked.

A client need not wait for the open grants to run out:

    running   a hold is requested                 ->  holding: no member begins another step
    holding   each has told how far it has come   ->  running: every open grant ends at the highest

So that tasks cannot starve steps, the next hold waits until steps have had as long as the tasks.
"""

import math

from meshd.core import pacing
from meshd.core.actions import Action, EndHold, RequestHold
from meshd.core.events import Held
from meshd.core.invariant import invariant

MAX_TASKS_PER_HOLD = 32
_LEAST_TURN_S = 100e-6  # of stepping, for each task
_LONGEST_TURN_S = 1.0


class Grants:
    def __init__(self, horizon: int, end: int, size: int, actions: list[Action]) -> None:
        self.reached = self.limit = 0
        self.horizon = self.furthest = horizon  # `furthest` is the highest `reached` of any epoch
        self.end = end
        self.open = 0
        self.lacks_room = False  # for more records, so that no step past the horizon is granted
        self._asked = horizon
        self._size = size
        self._actions = actions
        self.pace = pacing.GrantSize()

        self._floor = horizon  # no hold comes before it: an older epoch or a task has been there
        self._unheard: set[int] = set()  # while holding
        self._highest = 0
        self._cut_short = 0  # how many of the open grants
        self._tasks_here = 0  # since the last grant
        self._turn_s = self._turn_began_s = 0.0

    @property
    def goal(self) -> int:
        return max(self._asked, self.horizon)

    def begin(self, step: int) -> None:
        """An epoch starts there."""
        self.reached = self.limit = step
        self._floor = self.horizon
        self.open = self._cut_short = self._tasks_here = 0
        self._unheard.clear()

    def ask_for(self, steps: int) -> None:
        self._asked = max(self.goal, min(self.end, self.goal + steps))

    def stop(self) -> None:
        self._asked = min(self._asked, self.horizon)

    def finish(self) -> None:
        self.limit = self.horizon = self._asked = self._floor = self.end = self.reached

    def check(self) -> None:
        invariant(self.reached <= self.limit <= self.horizon, "reached <= limit <= horizon")

    # Grants.

    def target(self, *, endless: bool) -> int:
        """Where the next grant ends at the latest."""
        if self.limit < self.horizon:
            return min(self.horizon, self.end)
        if self.lacks_room:
            return self.limit
        return self.end if endless and self.limit >= self._asked else min(self.goal, self.end)

    @property
    def ahead_s(self) -> float:
        """How long the open grants should take. One of a few steps, such as a beat's, is brief."""
        return min(self.open * self.pace.length_s, (self.limit - self.reached) * self.pace.step_s)

    def grant(self, target: int, now_s: float) -> int:
        if not self.open:
            self.pace.started(now_s)
        self.limit = min(target, self.limit + self.pace.steps)
        self.horizon = max(self.horizon, self.limit)
        self.open += 1
        self._tasks_here = 0
        return self.limit

    def completed(self, steps: int, now_s: float) -> None:
        self.open -= 1
        self.reached += steps
        self.furthest = max(self.furthest, self.reached)
        self.pace.finished(steps, now_s, cut_short=self._cut_short > 0)
        self._cut_short = max(0, self._cut_short - 1)

    # Clients' turns.

    def admits(self, now_s: float, *, endless: bool) -> bool:
        """Whether a client's request may follow what has been published."""
        if self.limit < self.horizon:
            return False
        if self.lacks_room and not self.open:
            return True
        if self.limit >= self.target(endless=endless) and self.limit <= self._earliest_hold(now_s):
            return True  # no step is waiting
        if self._tasks_here:
            return self._tasks_here < MAX_TASKS_PER_HOLD
        return self.limit == max(self._earliest_hold(now_s), self.reached)

    def admitted(self) -> None:
        if not self._tasks_here:
            self._turn_s = 0.0
        self._tasks_here += 1
        self._floor = self.limit

    def task_ended(self, now_s: float) -> None:
        took_s = max(_LEAST_TURN_S, pacing.time_present_s(self.pace.since_s, now_s))
        self._turn_s, self._turn_began_s = min(_LONGEST_TURN_S, self._turn_s + took_s), now_s
        self.pace.started(now_s)

    def _earliest_hold(self, now_s: float) -> int:
        if not self._turn_s or self.lacks_room:
            return self._floor
        if now_s > self._turn_began_s + self._turn_s + self.pace.length_s:  # steps have become slow
            return self._floor + 1
        return self._floor + math.ceil(self._turn_s * self.pace.steps / self.pace.length_s)

    # Holds.

    @property
    def holding(self) -> bool:
        return bool(self._unheard)

    @property
    def is_cut_short(self) -> bool:
        return self._cut_short > 0

    def request_hold(self, now_s: float, *, for_good: bool = False) -> bool:
        """Unless it would come no sooner than the limit. With `for_good`, no grant will follow."""
        earliest = max(self._floor, self._asked) if for_good else self._earliest_hold(now_s)
        if self.limit <= max(earliest, self.reached):
            return False
        self._unheard, self._highest = set(range(self._size)), earliest
        self._actions.append(RequestHold())
        return True

    def held(self, event: Held) -> None:
        invariant(self._unheard >= set(event.ranks), "a rank answers a request for a hold once")
        self._unheard -= set(event.ranks)
        self._highest = max(self._highest, event.step)
        if not self._unheard:
            self.limit = min(self.limit, max(self._highest, self.reached))
            self.horizon = self._floor = self.limit
            self._cut_short, self._turn_s = self.open, 0.0
            self._actions.append(EndHold(self.limit))
