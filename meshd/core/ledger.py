"""Which commit counts, which buffer is free, and what is on disk."""

import math

from meshd.core import pacing
from meshd.core.actions import Action, Log, Save
from meshd.core.commits import Commit, check_agreement
from meshd.core.events import Completed, Saved
from meshd.core.origin import Origin
from meshd.errors import Error


class CommitTracker:
    def __init__(self, origin: Origin, actions: list[Action]) -> None:
        self.last = origin.commit
        self.durable = origin.durable
        self.buffers = 3 if origin.durable else 2  # the last commit, the next, and one being saved
        self.commits = pacing.commit_spacing()
        self.save_error: str | None = None
        self._saves = pacing.checkpoint_spacing(origin.checkpoint_gap_s)
        self._saving: tuple[Commit, float] | None = None
        self._tried = None if origin.inherited else origin.commit  # the last that we tried to save
        self._actions = actions

    def free_buffer(self) -> int:
        busy = {
            self.last.buffer if self.last else -1,
            self._saving[0].buffer if self._saving else -1,
        }
        return min(set(range(self.buffers)) - busy)

    def accept(self, buffer: int, tasks: int, completions: list[Completed], now_s: float) -> Commit:
        snapshots = tuple(one.snapshot for one in completions if one.snapshot)
        if len(snapshots) < len(completions):
            raise Error("a member completed a commit without sending its snapshot")
        check_agreement(snapshots, self.last)
        self.last = Commit(buffer, tasks, snapshots)
        self.commits.done(max(one.cost_s for one in completions), now_s)
        return self.last

    @property
    def all_saved(self) -> bool:
        """A save that failed counts: it is reported, and must not hold up the run."""
        return not self.durable or (self._tried is self.last and not self._saving)

    @property
    def next_save_s(self) -> float:
        return math.inf if self._saving or self.all_saved else self._saves.next_s

    def save_if_due(self, now_s: float, *, urgent: bool) -> None:
        if self.last and self.next_save_s < math.inf and (urgent or now_s >= self.next_save_s):
            self._saving, self._tried = (self.last, now_s), self.last
            self._actions.append(Save(self.last))

    def saved(self, event: Saved, now_s: float) -> None:
        if self._saving:
            self._saves.done(now_s - self._saving[1], now_s)
        if event.error and not self.save_error:
            self._actions.append(Log(event.error))
        self._saving, self.save_error = None, event.error
