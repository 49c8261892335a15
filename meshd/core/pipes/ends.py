"""A group's ends of its pipes. These rules make each record arrive once, and in order:

1. A pushed record leaves only once the journal has it, with every input that came before it.
2. A recovery pushes records again, under their old numbers. They are compared, and do not leave.
3. A consumer knows the last number that it has from each producer, and passes over what it has.
4. A producer keeps a record until its consumer's journal has it.
5. Consuming is a task in the consumer's journal, so a recovery repeats it at the same step.

Without a journal, the daemon's memory stands for it.
"""

import math
from functools import partial

from msgspec.structs import replace

from meshd.core import events
from meshd.core.actions import Action, Deliver, SendReceipt, WriteLog
from meshd.core.durability import Durability
from meshd.core.origin import Origin, Persistence
from meshd.core.pipe_records import PipePosition, PipeRecords, PipeState, Run, add_runs
from meshd.core.pipes.inbox import Inbox, Sources
from meshd.core.pipes.outbox import Outbox
from meshd.core.status import PipeStatus
from meshd.errors import Error, InputError
from meshd.mailbox.tickets import OP_RECORDS
from meshd.program.manifest import Manifest
from meshd.program.pushes import PushedRun
from meshd.program.spec import Spec
from meshd.text import name_bytes

MAX_UNRELEASED_RECORDS = 65_536  # with so many that wait for the journal, there is no room
MAX_BACKLOG_BYTES = 16 << 20  # past this for the journal or one consumer, tasks wait too
MAX_OUTBOX_BYTES = 2 << 30
_RETRY_S = 1.0


class PipeEnds:
    def __init__(
        self, spec: Spec, origin: Origin, persistence: Persistence, durability: Durability,
        actions: list[Action],
    ) -> None:  # fmt: skip
        saved, commit, manifest = _saved_records(spec, origin), origin.commit, spec.manifest
        self.start = saved.state.start
        position = commit.pipes if commit else self.start
        self.outbox = Outbox(spec.name, manifest.feed_shapes, saved)
        self.inbox: Inbox | None = None
        if shape := manifest.inbox_shape:
            later = (it for it in origin.progress.entries if not commit or it.serial > commit.tasks)
            consumed = position.consumed + sum(it.arg for it in later if it.op == OP_RECORDS)
            self.inbox = Inbox(spec.name, shape, saved, consumed)
        self.is_frozen = False  # a successor has been given all that it holds
        self.is_in_full_cycle = False  # of inboxes. It may then push past their room, for a while
        self.is_used = bool(self.inbox or self.outbox.feeds or self.outbox.last)
        # The records after these may be pushed again: by a recovery, and by the next daemon.
        self.committed: float = math.inf
        self.checkpointed: float = position.pushed if commit else math.inf
        self.write_error: str | None = None
        self._has_journal = persistence.journal
        self._durability = durability
        self._actions = actions
        self._unreleased_bytes = 0
        self._is_unsecured = self._is_securing = False
        self._retry_s = self._now_s = 0.0
        self._written_delivered = dict(saved.state.delivered)
        if self.is_used and origin.from_journal and not position.unwritten:
            self._write((), ())
        elif self.is_used:
            self._write(*self._all_runs())

    # What the group and its kind read.

    @property
    def room(self) -> int:
        """For how many more records, whoever they are for."""
        outbox = self.outbox
        if self.is_frozen or self._unreleased_bytes >= MAX_BACKLOG_BYTES:
            return 0
        room = MAX_UNRELEASED_RECORDS - (outbox.last - outbox.released)
        for feed in outbox.feeds.values():
            room = min(room, feed.room)
        return room

    @property
    def is_overfull(self) -> bool:
        """Even a client's task must wait, since it may push."""
        if not self.is_used:
            return False
        backlogs = (feed.excess_bytes for feed in self.outbox.feeds.values())
        return max([self._unreleased_bytes, *backlogs]) >= MAX_BACKLOG_BYTES

    @property
    def waiting_records(self) -> int:
        in_inbox = self.inbox.received - self.inbox.consumed if self.inbox else 0
        return in_inbox + max((it.on_their_way for it in self.outbox.feeds.values()), default=0)

    @property
    def full_consumers(self) -> list[str]:
        feeds = self.outbox.feeds.items()
        return [name for name, it in feeds if it.receipt and it.receipt.room <= 0]

    @property
    def is_drained(self) -> bool:
        """Whether every record has reached each of its consumers that is loaded."""
        if self.write_error:
            return True  # it is reported, and must not hold up the end of a run
        on_their_way = any(it.receipt and it.on_their_way for it in self.outbox.feeds.values())
        return self.outbox.released == self.outbox.last and not on_their_way

    @property
    def wake_at_s(self) -> float:
        return self._retry_s if self.write_error and not self._is_securing else math.inf

    def status(self, *, is_running: bool) -> PipeStatus | None:
        if not self.is_used:
            return None
        inbox, feeds = self.inbox, self.outbox.feeds.items()
        return PipeStatus(
            pushed=self.outbox.released,
            consumed=inbox.consumed if inbox else None,
            in_inbox=inbox.received - inbox.consumed if inbox else None,
            fed_by=list(inbox.producers) if inbox else [],
            feeds=list(self.outbox.feeds),
            waits_for={
                name: "its inbox is full" if feed.receipt else "it is not loaded"
                for name, feed in feeds
                if feed.room <= 0 and (is_running or (feed.on_their_way and not feed.receipt))
            },
        )

    def for_successor(self, manifest: Manifest) -> PipeRecords:
        """Raises if a waiting record would have nowhere to go."""
        inbox, shape = self.inbox, manifest.inbox_shape
        if inbox and inbox.runs and not (shape and shape.takes_the_same(inbox.shape)):
            raise InputError(
                f"{inbox.received - inbox.consumed:,} records wait in the inbox of {inbox.name}, "
                "and the new code has none of that type and size; let them be consumed first"
            )
        state = self._state(PipePosition(self.outbox.last, inbox.consumed if inbox else 0))
        delivered = self.outbox.delivered_for(manifest.feed_shapes)
        return PipeRecords(replace(state, delivered=delivered), *self._all_runs())

    # What happens.

    def push(self, runs: list[PushedRun], after: int, step: int) -> int:
        """They follow number `after`, and were pushed before `step` was reached. Returns the
        number of the last."""
        self.is_used, new = True, []
        try:
            for pushed in runs:
                if run := self.outbox.add(pushed, after):
                    new.append(run)
                    self._unreleased_bytes += len(run.data)
                after += pushed.count
        finally:
            if new:
                self._write(tuple(new), (), step)
            if new and self.is_frozen:
                self._durability.withhold()
        if self.outbox.size_bytes > MAX_OUTBOX_BYTES:
            raise too_much_pushed()
        return after

    def heard(self, event: events.PipeEvent) -> None:
        match event:
            case events.Delivered(delivery):
                if self.inbox and not self.is_frozen and (new := self.inbox.receive(delivery)):
                    self._write((), tuple(new))
            case events.Receipted(receipt):
                self.outbox.take_receipt(receipt)
            case events.Wired(producers, receipts):
                if self.inbox and producers is not None:
                    self.inbox.producers = producers
                self.outbox.connect(receipts)
            case events.InFullCycle():
                self.is_in_full_cycle = True
            case events.Freeze():
                self.is_frozen = True

    def files_lost(self) -> None:
        if self.is_used:
            self._write(*self._all_runs())

    # The journal.

    def _all_runs(self) -> tuple[tuple[Run, ...], tuple[Run, ...]]:
        return tuple(self.outbox.runs), tuple(self.inbox.runs) if self.inbox else ()

    def _state(self, start: PipePosition) -> PipeState:
        outbox, inbox = self.outbox, self.inbox
        delivered = {name: feed.delivered for name, feed in outbox.feeds.items()}
        ends = (inbox.received, inbox.consumed, dict(inbox.sources)) if inbox else (0, 0, {})
        kept_after = int(min(outbox.kept_after, self.checkpointed))
        return PipeState(outbox.id, start, outbox.last, kept_after, delivered, *ends)

    def _write(self, pushed: tuple[Run, ...], received: tuple[Run, ...], step: int = 0) -> None:
        self._is_unsecured = True
        if self._has_journal:
            records = PipeRecords(self._state(self.start), pushed, received)
            self._written_delivered = records.state.delivered
            self._durability.add_records(records, step)
        else:
            self._secure()

    def _secure(self) -> None:
        inbox, self._is_unsecured, self._is_securing = self.inbox, False, True
        arrived = (inbox.received, dict(inbox.sources)) if inbox else (0, {})
        self._durability.when_safe(
            partial(self._secured, self.outbox.last, self._unreleased_bytes, *arrived)
        )

    def _secured(
        self, pushed: int, size_bytes: int, received: int, sources: Sources, error: str | None
    ) -> None:
        if error and not self.write_error:
            self._actions.append(WriteLog(f"its records wait for the journal: {error}"))
        self._is_securing, self.write_error = False, error
        if error or self.is_frozen:
            self._is_unsecured, self._retry_s = True, self._now_s + _RETRY_S * bool(error)
            return
        self.outbox.released = pushed
        self._unreleased_bytes -= size_bytes
        if self.inbox:
            self.inbox.secure(received, sources)

    # Deciding.

    def catch_up(self, now_s: float) -> None:
        """Ask for the journal, if anything waits for it."""
        self._now_s = now_s
        if self.is_frozen or self._is_securing or now_s < self._retry_s:
            return
        if self._has_journal and not self._is_unsecured:
            feeds = self.outbox.feeds.items()
            if any(it.delivered != self._written_delivered.get(name) for name, it in feeds):
                self._write((), ())  # for a later consumer of the same name
        if self._is_unsecured:
            self._secure()
            self._durability.decide()  # the journal may have it all already, and nothing else waits

    def send(self) -> None:
        if not self.is_frozen:
            self._actions += (Deliver(*pair) for pair in self.outbox.deliveries())
            if self.inbox:
                self._actions += (SendReceipt(*pair) for pair in self.inbox.receipts())
            self.outbox.trim(int(min(self.committed, self.outbox.last)))


def _saved_records(spec: Spec, origin: Origin) -> PipeRecords:
    """A checkpoint may be ahead of the journal, and then has the records that this lacks."""
    blank = PipeState(spec.image.rpartition("/")[2], PipePosition(), 0, 0, {}, 0, 0, {})
    saved = origin.progress.pipes or PipeRecords(blank)
    if not origin.commit or (position := origin.commit.pipes).pushed <= saved.state.pushed:
        return saved
    runs = list(saved.pushed)
    add_runs(runs, position.unwritten, position.pushed)
    return PipeRecords(replace(saved.state, pushed=position.pushed), tuple(runs), saved.received)


def too_much_pushed() -> Error:
    return Error(
        f"it pushed more than meshd can keep, which is {name_bytes(MAX_OUTBOX_BYTES)}; push less "
        "in one step or task"
    )
