"""When a commit is due, which one counts, and which one is on disk."""

import math
from dataclasses import dataclass, replace

from meshd.core import pacing
from meshd.core.actions import Action, Keep, Save, WriteLog
from meshd.core.commits import Commit, Position, check_agreement
from meshd.core.durability import Durability
from meshd.core.events import Completed, Saved
from meshd.core.finite import NotFiniteWarnings, is_finite
from meshd.core.invariant import invariant
from meshd.core.origin import Origin, Persistence
from meshd.core.pipe_records import PipePosition
from meshd.core.redo import RedoChecks
from meshd.core.trial import Trial
from meshd.errors import Error


@dataclass
class _Saving:
    commit: Commit
    looked_s: float
    cost_s: float = 0.0

    def tick(self, now_s: float) -> None:
        self.cost_s += pacing.time_present_s(self.looked_s, now_s)
        self.looked_s = now_s


class CommitTracker:
    def __init__(
        self,
        origin: Origin,
        persistence: Persistence,
        durability: Durability,
        actions: list[Action],
        every: int | None = None,
    ) -> None:
        """With `every`, checkpoints are saved at the multiples of that step, not by the clock."""
        self._durability = durability
        self._every = every if persistence.checkpoints else None
        self._failed_step: int | None = None
        self._last_try_step: int | None = None
        self._not_finite = NotFiniteWarnings()
        self.last = origin.commit
        self.saves = persistence.checkpoints
        self.copies = 3 if self.saves else 2  # the last commit, the next, and one being saved
        self.spacing = pacing.commit_spacing()
        self.save_error: str | None = None
        self.warnings: list[str] = []  # for the kind to take
        self._save_spacing = pacing.checkpoint_spacing(persistence.checkpoint_gap_s)
        self._saving: _Saving | None = None
        self._tried = None if origin.inherited_from else origin.commit  # the last given to `Save`
        self._actions = actions
        self.redo = RedoChecks(origin.commit, origin.progress.recorded)
        self.trial = Trial(actions)

    def begin(self) -> None:
        """An epoch starts from the last commit."""
        step = self.last.step if self.last else 0
        self.redo.begin(step)
        self.trial.begin(step)

    @property
    def due_s(self) -> float:
        return self.trial.commit_due_s(self.spacing.next_s)

    def bound(self, limit: int, target: int) -> int:
        """Where a grant that follows `limit` must end, because a commit belongs there."""
        if self._every:
            target = min(target, limit - limit % self._every + self._every)
        if self._last_try_step is not None and limit < self._last_try_step:
            target = min(target, self._last_try_step)
        return self.redo.bound(limit, self.trial.bound(limit, target))

    def must_stop_at(self, position: Position) -> bool:
        """Whether nothing but a commit may be published there."""
        step = position[0]
        is_marked = self._is_multiple(step) or step == self._last_try_step
        if is_marked and self.last and self.last.step < step:
            return True
        return self.redo.is_known(position) or self.trial.needs_commit(step)

    def step_failed(self, step: int | None) -> None:
        """Before the step's last try comes a commit, so that a failed run keeps all that it has
        done. Any earlier, and a restart from there could hide a fault that builds up."""
        if step == self._failed_step:
            self._last_try_step = step
        self._failed_step = step

    def _is_multiple(self, step: int) -> bool:
        return self._every is not None and step > 0 and step % self._every == 0

    @property
    def is_owed(self) -> bool:
        """Whether the last commit must go to the disk before another takes its place."""
        last, tried = self.last, self._tried
        return (
            last is not None
            and self._is_multiple(last.step)
            and not (tried and tried.step == last.step)
        )

    def cut_off(self, tasks: int, completions: list[Completed]) -> None:
        """The epoch ended during a commit. One with new tasks says nothing about the next epoch,
        since a task may be withdrawn."""
        if self.last and tasks == self.last.tasks:
            self.redo.record(self.last, tasks, completions)

    def accept(
        self, tasks: int, completions: list[Completed], pipes: PipePosition, end: int, now_s: float
    ) -> Commit | None:
        """Returns the commit, unless it ends a trial. `end` is the group's last step."""
        snapshots = tuple(one.snapshot for one in completions if one.snapshot)
        if len(snapshots) < len(completions):
            raise Error("a member completed a commit without sending its snapshot")
        check_agreement(snapshots, self.last)
        commit, last = Commit(tasks, snapshots, pipes), self.last
        invariant(not last or last.tasks <= tasks, "a commit holds the tasks of the one before")
        self.redo.compare(commit)
        if last and self.trial.is_running:
            self.redo.record(last, tasks, completions)
            self.trial.end(last.step, commit.step)
            return None
        if (
            last
            and not (self.all_saved or self._every or is_finite(snapshots))
            and is_finite(last.snapshots)
        ):
            self.save(now_s)
        self.warnings += self._not_finite.about(snapshots, last.step if last else None)
        self.last = commit
        self.redo.committed(commit)
        self.trial.committed(commit, end, now_s)
        self._actions.append(Keep(commit))
        self.spacing.done(pacing.commit_cost_s(max(one.cost_s for one in completions)), now_s)
        return commit

    @property
    def all_saved(self) -> bool:
        """A save that failed counts: it is reported, and must not hold up the run."""
        return not self.saves or (self._tried is self.last and not self._saving)

    @property
    def wake_at_s(self) -> float:
        if self._saving:
            return self._saving.looked_s + pacing.SAMPLE_S
        return math.inf if self.all_saved or self._every else self._save_spacing.next_s

    def save_if_due(self, now_s: float, *, urgent: bool) -> None:
        if self._saving:
            self._saving.tick(now_s)
        elif not self.all_saved and (urgent or now_s >= self.wake_at_s):
            self.save(now_s)

    def save(self, now_s: float, *, alone: bool = False) -> None:
        """Even if the last commit has been saved before. It does nothing during another save."""
        if self.last and self.saves and not self._saving:
            self._saving, self._tried = _Saving(self.last, now_s), self.last
            commit, pipes = self.last, self.last.pipes
            if (unwritten := self._durability.unwritten_records(pipes.pushed)) or pipes.unwritten:
                commit = replace(
                    commit, pipes=PipePosition(pipes.pushed, pipes.consumed, unwritten)
                )
            self._actions.append(Save(commit, alone))

    def saved(self, event: Saved, now_s: float) -> Commit | None:
        """Returns the commit if it is on disk now."""
        saving, self._saving = self._saving, None
        invariant(saving is not None, "only a save that was asked for ends")
        if event.error and not self.save_error:
            self._actions.append(WriteLog(event.error))
        self.save_error = event.error
        if not saving:
            return None
        saving.tick(now_s)
        self._save_spacing.done(saving.cost_s, now_s)
        return saving.commit if not event.error and saving.commit is self._tried else None

    def files_lost(self) -> None:
        """The checkpoints were deleted. One that is being written counts as lost too."""
        self._tried = None
