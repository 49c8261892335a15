"""Pipes for a program with commits: when its pushes count, and how much it may push and consume.

A push counts once every ticket before its own has ended on all members. A task's must wait for the
task's own end too, since that may be rolled back, and init's for the first commit.

Rank 0 is *allowed* as many records as there is room for, and then asks for more between two steps.
If no room comes for a while, the open grants are cut short, so that the group can rest.
"""

import math
from dataclasses import dataclass

from meshd.core import pacing
from meshd.core.actions import Action, Allow, StuckBehindInboxes
from meshd.core.commits import Commit, Position
from meshd.core.events import Pushed
from meshd.core.kinds.grants import Grants
from meshd.core.pipe_records import PipePosition
from meshd.core.pipes.ends import MAX_OUTBOX_BYTES, PipeEnds, too_much_pushed
from meshd.core.pipes.outbox import changed_in_a_recovery

_PATIENCE_S = 0.02
_UNCOMMITTED_BYTES = 64 << 20  # of records, after which a commit is due


@dataclass
class _Epoch:
    pushed: int
    consumed: int
    staged_records: int = 0
    staged_bytes: int = 0
    uncommitted_bytes: int = 0
    is_asked: bool = False
    full_since_s: float = math.inf


class Piping:
    def __init__(self, ends: PipeEnds, grants: Grants, known: Position, actions: list[Action]):
        """The records that it has were all pushed by the position that is `known`."""
        self.stuck_behind: list[str] = []  # if it cannot consume: the full inboxes that it feeds
        self._ends = ends
        self._grants = grants
        self._actions = actions
        self._newest_at = known
        self._epoch = _Epoch(0, 0)
        self._staged: list[Pushed] = []  # in the order of their tickets
        self._batch = pacing.GrantSize()
        self._is_consuming = False  # a batch has been admitted, and has not ended in any epoch
        self._pushes_per_record = 0.0  # in the last batch
        self._overdrawn = 0  # records consumed in a cycle of full inboxes

    def begin(self, commit: Commit | None) -> None:
        start = commit.pipes if commit else self._ends.start
        self._epoch, self._staged = _Epoch(start.pushed, start.consumed), []
        self._ends.committed = start.pushed
        self._ends.checkpointed = min(self._ends.checkpointed, start.pushed)

    @property
    def _room(self) -> int:
        return self._ends.room - self._epoch.staged_records

    # Pushing.

    def stage(self, event: Pushed) -> None:
        epoch = self._epoch
        self._ends.is_used = True
        self._staged.append(event)
        epoch.is_asked |= event.asks
        for run in event.runs:
            epoch.staged_records += run.count
            epoch.staged_bytes += len(run.data)
        if epoch.staged_bytes > MAX_OUTBOX_BYTES:
            raise too_much_pushed()

    def count_pushes(self, ticket: int, tasks: int, *, in_steps: bool) -> int:
        """Those up to that ticket count. They follow so many tasks. Returns how many they are."""
        epoch, before = self._epoch, self._epoch.pushed
        while self._staged and self._staged[0].ticket <= ticket:
            event, newest = self._staged.pop(0), self._ends.outbox.last
            step = min(event.step + in_steps, self._grants.horizon)
            epoch.pushed = self._ends.push(event.runs, epoch.pushed, step)
            if epoch.pushed > newest:
                self._newest_at = step, tasks
            for run in event.runs:
                epoch.staged_records -= run.count
                epoch.staged_bytes -= len(run.data)
                epoch.uncommitted_bytes += len(run.data)
        return epoch.pushed - before

    @property
    def newest_step(self) -> int:
        """That by which every record so far had been pushed."""
        return self._newest_at[0]

    @property
    def has_staged(self) -> bool:
        return bool(self._staged)

    def allow_steps(self, now_s: float) -> None:
        """Call this before publishing. It may request a hold."""
        epoch, grants, room = self._epoch, self._grants, self._room
        grants.lacks_room = room <= 0
        if room > 0:
            epoch.full_since_s = math.inf
        elif epoch.full_since_s == math.inf:
            epoch.full_since_s = now_s
        is_time = now_s >= epoch.full_since_s + _PATIENCE_S
        if is_time and grants.open and not grants.holding and not grants.is_cut_short:
            grants.request_hold(now_s)
        if epoch.is_asked and (room > 0 or is_time or grants.holding or grants.is_cut_short):
            epoch.is_asked = False
            self._actions.append(Allow(max(0, room)))

    @property
    def wake_at_s(self) -> float:
        return self._epoch.full_since_s + _PATIENCE_S if self._epoch.is_asked else math.inf

    # Commits.

    @property
    def position(self) -> PipePosition:
        return PipePosition(self._epoch.pushed, self._epoch.consumed)

    @property
    def wants_commit(self) -> bool:
        """The outbox keeps all that was pushed since the last one."""
        return self._epoch.uncommitted_bytes >= _UNCOMMITTED_BYTES

    def committed(self, commit: Commit) -> None:
        step, tasks = self._newest_at
        is_past = commit.finished or (commit.step >= step and commit.tasks >= tasks)
        if is_past and commit.pipes.pushed < self._ends.outbox.last:
            raise changed_in_a_recovery("fewer records")
        self._ends.committed, self._epoch.uncommitted_bytes = commit.pipes.pushed, 0

    # Consuming.

    def batch_size(self) -> int:
        """How many records it may consume next. Without room it goes on only while that pushes
        nothing, as in a loop of a plant and its controller. In a cycle of full inboxes it tries
        a whole inbox's records, since later ones may push nothing."""
        inbox, ratio = self._ends.inbox, self._pushes_per_record
        if not inbox or self._is_consuming or inbox.secured == inbox.consumed:
            return 0
        if self._ends.is_frozen:
            return 0
        count = min(inbox.secured - inbox.consumed, inbox.shape.capacity // 2, self._batch.steps)
        may_overdraw = self._ends.is_in_full_cycle and self._overdrawn < inbox.shape.capacity
        if ratio and (self._room > 0 or not may_overdraw):
            return min(count, math.ceil(max(0, self._room) / max(1.0, ratio)))
        return count if self._room > 0 else min(count, max(1, inbox.shape.capacity // 8))

    def take_batch(self, now_s: float) -> tuple[int, bytes]:
        count, inbox, self._is_consuming = self.batch_size(), self._ends.inbox, True
        self._batch.started(now_s)
        if self._room > 0:
            self._overdrawn, self._ends.is_in_full_cycle = 0, False
        elif self._ends.is_in_full_cycle:
            self._overdrawn += count
        return count, inbox.oldest(count) if inbox else b""

    def consumed(self, count: int, pushes: int, now_s: float, *, is_new: bool) -> None:
        self._epoch.consumed += count
        if is_new and self._ends.inbox:
            self._ends.inbox.remove(count)
            self._batch.finished(count, now_s)
            self._is_consuming, self._pushes_per_record = False, pushes / max(1, count)

    def look_for_deadlock(self, *, running: bool) -> None:
        inbox, was = self._ends.inbox, self.stuck_behind
        has_work = bool(inbox and inbox.secured > inbox.consumed) and not self._is_consuming
        is_stuck = running and has_work and not self._ends.is_frozen and not self.batch_size()
        self.stuck_behind = self._ends.full_consumers if is_stuck else []
        if self.stuck_behind and self.stuck_behind != was:
            self._actions.append(StuckBehindInboxes())
