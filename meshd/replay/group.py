"""The ranks of a replay take turns, and all end one step before any begins the next.

So the failure that comes first is that of the earliest step, and within it, of the rank that was
blamed the first time.
"""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from meshd.core.commits import Commit, check_agreement
from meshd.core.deadlock import describe_deadlock
from meshd.daemon.commit_store import CommitStore
from meshd.daemon.replays import Replay
from meshd.mailbox.region import Budget
from meshd.relay.exchange import Mismatch
from meshd.relay.links import Link, Links
from meshd.relay.stall import Stall
from meshd.replay.member import Member
from meshd.text import name_ranks
from meshd.worker.awaiting import DroppedCalls

_STILL_PASSES = 3  # after which no rank can move


class Overdue(BaseException):
    """A step or a task has passed its deadline."""


class ReplayedGroup:
    def __init__(self, replay: Replay, commit: Commit, store: CommitStore) -> None:
        self.rank: int | None = None  # whose turn it is
        self.step = commit.step
        self._replay, self._commit, self._store = replay, commit, store
        spec = replay.spec
        self._links = Links(spec.size, Link.DIRECT, Budget(None), commit.round)
        self._members = [Member(spec, rank, self._links) for rank in range(spec.size)]
        blamed = int(found[1]) if (found := re.search(r"rank (\d+)", replay.error)) else 0
        self._in_turn = sorted(self._members, key=lambda member: member.rank != blamed)
        self._dropped = DroppedCalls(spec.image)
        # Looking for these costs time, or would interrupt a debugger.
        self._has_diverged = "the members diverged" in replay.error
        self._was_overdue = "passed its deadline" in replay.error

    def run(self) -> None:
        """Raises the failure, if it comes again."""
        self._replay.spec.check_inputs()
        with self._dropped.watching():
            for member in self._in_turn:
                with self._turn_of(member, is_timed=False):
                    member.construct(self._commit.snapshots[member.rank], self._store)
            for task in self._replay.tasks:
                self._run_to(task.step)
                for member in self._in_turn:
                    with self._turn_of(member):
                        member.perform(task)
                self._compare()
            self._run_to(self._replay.last_step)

    @contextmanager
    def _turn_of(self, member: Member, *, is_timed: bool = True) -> Iterator[None]:
        self.rank, task_ms = member.rank, self._replay.spec.manifest.task_ms

        def interrupt(*arguments: object) -> None:
            raise Overdue(f"it passed its deadline here (`task_ms` is {task_ms})")

        if self._was_overdue and is_timed:
            if not self._replay.spec.is_compiled:  # C would never come to a handler
                signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, task_ms / 1000)
        try:
            with member.turn():
                yield
                self._dropped.check()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        self.rank = None

    def _run_to(self, limit: int) -> None:
        while self.step < limit and not self._members[0].device.state.finished:
            self._run_step()
            for member in self._members:
                member.stalls.check_for_leftovers()
            finished = [it.rank for it in self._members if it.device.state.finished]
            if 0 < len(finished) < len(self._members):
                raise Mismatch(f"only {name_ranks(finished)} called ctx.finish() in this step")
            self._compare()
            self.step += 1

    def _run_step(self) -> None:
        waiting, before, still_passes = self._in_turn, None, 0
        while waiting:
            for member in waiting:
                with self._turn_of(member):
                    member.go_on_with(self.step)
            waiting = [member for member in waiting if member.is_parked]
            drained = [it.exchange.drain() for it in self._members if waiting and not it.is_parked]
            now = [member.exchange.stall() for member in waiting]
            still_passes = (
                still_passes + 1 if now == before and all(now) and not any(drained) else 0
            )
            before = now
            if still_passes == _STILL_PASSES:
                self._raise_deadlock(waiting)

    def _raise_deadlock(self, waiting: list[Member]) -> None:
        """In the first rank that waits, so that the traceback and the debugger have its frames."""
        at_a_hold = Stall(None, f"step {self.step}", 0, (), (), (), False)
        for member in self._members:
            member.stalls.check_for_leftovers()
        for member in waiting:
            member.stalls.report()
        stalls = {it.rank: (it in waiting and it.stall) or at_a_hold for it in self._members}
        stepper = waiting[0].device.stepper
        with self._turn_of(waiting[0]):
            if stepper and stepper.parked:
                stepper.parked.throw(Mismatch(describe_deadlock(stalls)))

    def _compare(self) -> None:
        if self._has_diverged:
            snapshots = []
            for member in self._members:
                with self._turn_of(member):
                    snapshots.append(member.device.snapshot()[0])
            check_agreement(snapshots, self._commit)
            self._commit = Commit(0, tuple(snapshots))
