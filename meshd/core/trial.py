"""A trial runs some steps, records where they lead, and keeps none of them. `--chaos` then kills a
worker, so that new processes run the same steps and can be compared with the old ones.

    none      a trial is asked for                                 ->  waiting
    waiting   a commit is due, and its processes have stepped      ->  running, from that commit
    waiting   no step is left, or the group is stopped             ->  none
    running   the group is stopped                                 ->  none
    running   the next commit is recorded, and does not count      ->  over: nothing is published
    running   the epoch ends                                       ->  waiting
    over      the epoch ends                                       ->  none

From the commit that an epoch was launched with, a trial would prove nothing: whatever the program
keeps outside its arrays would start afresh both times.
"""

import math

from meshd.core.actions import Action, Reply, TaskResult
from meshd.core.commits import Commit
from meshd.core.events import Call, RunTrial


class Trial:
    def __init__(self, actions: list[Action]) -> None:
        self.is_over = False
        self._request: RunTrial | None = None
        self._launch_step = 0
        self._start_by_step = 0
        self._start_by_s: float | None = None
        self._end_s: float | None = None  # while it runs
        self._actions = actions

    @property
    def is_running(self) -> bool:
        return self._end_s is not None

    @property
    def _is_waiting(self) -> bool:
        return self._request is not None and not self.is_running

    def ask(self, request: RunTrial) -> None:
        self._request, self._start_by_s = request, None

    def begin(self, step: int) -> None:
        """An epoch starts there."""
        self._launch_step, self.is_over = step, False
        self._start_by_s = self._end_s = None

    def plan(self, commit: Commit | None, end: int, now_s: float) -> None:
        """Call this before publishing. `end` is the group's last step."""
        if not self._request or self.is_running:
            return
        earliest = self._launch_step + 1
        if max(earliest, commit.step if commit else 0) >= end:
            self.decline()
        elif self._start_by_s is None:
            self._start_by_s = now_s + self._request.within_s
            # An odd number of steps is least likely to end one of the program's own cycles.
            steps = int(self._request.within_share * (end - self._launch_step)) | 1
            self._start_by_step = min(self._launch_step + steps, end - 1)

    def bound(self, limit: int, target: int) -> int:
        """Where a grant that follows `limit` must end."""
        is_ahead = self._is_waiting and limit < self._start_by_step
        return min(target, self._start_by_step) if is_ahead else target

    def needs_commit(self, limit: int) -> bool:
        return self._is_waiting and limit >= self._start_by_step

    def commit_due_s(self, usual_s: float) -> float:
        if self._end_s is not None:
            return self._end_s
        return min(usual_s, self._start_by_s or math.inf) if self._request else usual_s

    def committed(self, commit: Commit, end: int, now_s: float) -> None:
        if not self._request or self._start_by_s is None:
            return
        is_due = commit.step >= self._start_by_step or now_s >= self._start_by_s
        if is_due and self._launch_step < commit.step < end:
            self._end_s = now_s + self._request.length_s

    def end(self, first: int, last: int) -> None:
        """It has run from step `first` to step `last`."""
        self.is_over = True
        self._answer(TaskResult(last - first, last))

    def decline(self) -> None:
        self._answer(None)

    def abandon_calls(self) -> list[Call]:
        request, self._request = self._request, None
        return [request.call] if request else []

    def _answer(self, outcome: TaskResult | None) -> None:
        self._actions += (Reply(call, outcome) for call in self.abandon_calls())
        self._end_s = None
