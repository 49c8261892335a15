"""Holds each reply back until what it reports would survive a crash.

Every change to what the journal must say gets the next *version*. A reply waits for the version
that was current when it was decided, and is sent once that version is safe:

    version  >=  appended  >=  safe

A version is safe once it is appended and, in a cluster, replicated. One `Append` and one
`Replicate` are open at a time, so whatever arrives meanwhile shares the next.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from meshd.core.actions import Action, Append, Replicate, Reply
from meshd.core.commits import Commit
from meshd.core.events import Appended, Replicated
from meshd.core.invariant import invariant
from meshd.core.journal import Batch, Entry, RecordedDigest
from meshd.core.origin import Origin, Persistence
from meshd.core.pipe_records import PipeRecords, Run
from meshd.errors import Error

MAX_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class _Held:
    version: int
    reply: Reply | Callable[[str | None], None]  # the latter is told of any error
    deed: str  # what has happened, for the error if it cannot be made safe


class Durability:
    def __init__(self, origin: Origin, persistence: Persistence, actions: list[Action]) -> None:
        self.running = origin.running
        self.commit: Commit | None = None  # the last that this daemon has made
        self._persistence = persistence
        self._actions = actions
        self._held: deque[_Held] = deque()
        self._version = self._appended = 1  # a deputy may lack the last write of an earlier daemon
        self._safe = 0
        self._appending: tuple[int, Batch] | None = None
        self._replicating: int | None = None
        self._has_new_checkpoint = False  # which the deputy lacks
        self._lost_up_to: int | None = None  # tasks that only a new checkpoint can put on disk
        self._withheld: list[tuple[Reply, int, str]] | None = None
        self._lost_at = 0  # the version that puts a deleted journal back

        progress = origin.progress
        self._position = progress.step, origin.running  # as of `_version`
        self._unwritten: deque[tuple[int, Entry]] = deque()  # each with its version
        self._records: deque[tuple[int, PipeRecords]] = deque()  # likewise
        self._written_records = progress.pipes and PipeRecords(progress.pipes.state)
        self._last_written = progress.last_task(origin.commit)
        self._changed_at = 0  # the last version that differs on disk from the one before it
        if not origin.from_journal:
            self._written_records = None
            self._last_written = origin.commit.tasks if origin.commit else 0
            self._change()
            for entry in progress.entries:
                self.add_task(entry)

    @property
    def idle(self) -> bool:
        return not self._held

    @property
    def awaited_checkpoint(self) -> int | None:
        """The tasks that a checkpoint must hold before the waiting replies can be sent."""
        return self._lost_up_to if self._held else None

    @property
    def is_rewriting(self) -> bool:
        """Files were deleted, and those on disk do not yet have all that was acknowledged."""
        return self._lost_up_to is not None or self._appended < self._lost_at

    def _change(self) -> None:
        self._version = self._changed_at = self._version + 1

    # What has happened.

    def add_task(self, entry: Entry) -> None:
        """It is written once a reply waits for it, or for anything after it."""
        if self._persistence.journal:
            self._change()
            self._unwritten.append((self._version, entry))

    def add_records(self, records: PipeRecords, step: int) -> None:
        """They were pushed by that step, after the tasks so far."""
        self._position = max(step, self._position[0]), self._position[1]
        self._change()
        self._records.append((self._version, records))

    def unwritten_records(self, through: int) -> tuple[Run, ...]:
        runs = (run for _, records in self._records for run in records.pushed)
        return tuple(run.part(0, through) for run in runs if run.first <= through)

    def when_safe(self, then: Callable[[str | None], None]) -> None:
        """Once the journal has all that has been added so far, or has refused it."""
        if self._persistence.journal:
            self._held.append(_Held(self._version, then, ""))
        else:
            then(None)

    def acknowledge(self, reply: Reply, step: int, deed: str) -> None:
        """Send the reply once the journal has every task so far, this step, and `running`."""
        if self._withheld is not None:
            self._withheld.append((reply, step, deed))
            return
        if not self._persistence.journal:
            self._actions.append(reply)
            return
        if (position := (max(step, self._position[0]), self.running)) != self._position:
            self._position = position
            self._change()
        self._held.append(_Held(self._version, reply, deed))

    def withhold(self) -> None:
        """A successor lacks what it does from now on, so acknowledge nothing until `resume`."""
        self._withheld = self._withheld or []

    def resume(self) -> None:
        withheld, self._withheld = self._withheld, None
        for held in withheld or ():
            self.acknowledge(*held)

    def confirm(self, reply: Reply, step: int, deed: str) -> None:
        """As `acknowledge`, but the deputy is asked even if nothing has changed. One that has
        taken over will say so. Without a deputy, nobody can take over."""
        if self._persistence.replicated:
            self._version += 1
            self.acknowledge(reply, step, deed)
        else:
            self._actions.append(reply)

    # What the disk and the deputy say.

    def appended(self, event: Appended) -> None:
        invariant(self._appending is not None, "only an append that was asked for ends")
        if self._appending:
            (version, batch), self._appending = self._appending, None
            if event.error:
                self._refuse(self._version, event.error)
                return
            self._appended = max(self._appended, version)
            while self._records and self._records[0][0] <= version:
                self._written_records = PipeRecords(self._records.popleft()[1].state)
            if batch.tasks:
                self._forget_up_to(batch.tasks[-1].serial)

    def replicated(self, event: Replicated) -> None:
        version, self._replicating = self._replicating, None
        invariant(version is not None, "only a replication that was asked for ends")
        if event.error:
            self._refuse(version or 0, event.error)
        else:
            self._safe = version or 0

    def checkpointed(self, tasks: int, oldest_tasks: int) -> None:
        """A new checkpoint holds the tasks up to `tasks`, and every one those to `oldest_tasks`."""
        if self._lost_up_to is not None and tasks >= self._lost_up_to:
            self._lost_up_to = None
            self._version += 1
            self._held = deque(_Held(self._version, one.reply, one.deed) for one in self._held)
        self._forget_up_to(oldest_tasks)
        self._has_new_checkpoint = self._persistence.replicated

    def cannot_checkpoint(self, reason: str) -> None:
        if self._lost_up_to is not None:
            self._refuse(self._version, reason)

    def files_lost(self, *, checkpoint_follows: bool) -> None:
        written = self._appending[1].tasks if self._appending else ()
        lost_up_to = written[-1].serial if written else self._last_written
        if (lost_up_to or checkpoint_follows) and self._persistence.journal:
            self._lost_up_to = lost_up_to
        self._change()
        self._lost_at = self._version
        self._held = deque(_Held(self._version, one.reply, one.deed) for one in self._held)

    def _forget_up_to(self, serial: int) -> None:
        while self._unwritten and self._unwritten[0][1].serial <= serial:
            self._last_written = self._unwritten.popleft()[1].serial

    def _refuse(self, version: int, reason: str) -> None:
        """The tasks stay, and the next reply tries again."""
        while self._held and self._held[0].version <= version:
            held = self._held.popleft()
            if isinstance(held.reply, Reply):
                error = Error(f"{held.deed}, but a crash would undo that: {reason}")
                self._actions.append(Reply(held.reply.call, error))
            else:
                held.reply(reason)

    # Deciding.

    def decide(self) -> None:
        if not self._held and not self._has_new_checkpoint:
            return
        if self._appended >= self._changed_at:
            self._appended = self._version
        elif self._held and self._held[-1].version > self._appended and not self._appending:
            self._append()
        if not self._persistence.replicated:
            self._safe = self._appended
        elif self._replicating is None and self._deputy_is_behind:
            self._replicating, self._has_new_checkpoint = self._appended, False
            self._actions.append(Replicate())
        invariant(self._version >= self._appended >= self._safe, "versions become safe in order")
        while self._held and self._held[0].version <= self._safe and self._lost_up_to is None:
            if isinstance(reply := self._held.popleft().reply, Reply):
                self._actions.append(reply)
            else:
                reply(None)

    @property
    def _deputy_is_behind(self) -> bool:
        awaited = any(self._safe < held.version <= self._appended for held in self._held)
        return awaited or self._has_new_checkpoint

    def _append(self) -> None:
        version, tasks, size_bytes = self._version, list[Entry](), 0
        for its_version, entry in self._unwritten:
            if size_bytes >= MAX_BATCH_BYTES:
                version = its_version - 1
                break
            tasks.append(entry)
            size_bytes += entry.data_bytes
        last_task = tasks[-1].serial if tasks else self._last_written
        digest, records = self._digest(last_task), self._records_up_to(version)
        batch = Batch(self._last_written, tuple(tasks), *self._position, digest, records)
        self._appending = version, batch
        self._actions.append(Append(batch))

    def _records_up_to(self, version: int) -> PipeRecords | None:
        if not (parts := [records for at, records in self._records if at <= version]):
            return self._written_records
        pushed = tuple(run for part in parts for run in part.pushed)
        received = tuple(run for part in parts for run in part.received)
        return PipeRecords(parts[-1].state, pushed, received)

    def _digest(self, last_task: int) -> RecordedDigest | None:
        """Only of a commit that the next daemon is bound to come to."""
        commit = self.commit
        if commit and commit.step <= self._position[0] and commit.tasks <= last_task:
            return RecordedDigest(commit.step, commit.tasks, commit.digest)
        return None
