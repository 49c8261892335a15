"""A group's core among model members, a model disk and a model deputy. A seed orders it all."""

import copy
import random
from collections import deque
from dataclasses import dataclass, field

from meshd.core import actions, events
from meshd.core.group import Group
from meshd.core.journal import progress_of
from meshd.core.origin import Origin, Persistence
from meshd.mailbox.tickets import TicketKind, TicketStatus
from meshd.mailbox.view import Array
from meshd.program.kinds import ProgramKind
from meshd.program.manifest import Manifest, Policy
from meshd.program.spec import Spec
from meshd.relay.links import Link
from meshd.worker.snapshot import Snapshot

SIZE = 3
# The model program's ops. Each changes the member's state, whatever else it does.
TAKEN, REFUSED_BY_ALL, REFUSED_BY_ONE, RAISES_ON_ONE = 3, 4, 5, 6
_ARRAYS = (Array("history", "uint8", 1, (1,), 0, False),)


@dataclass
class Member:
    """Its state is the list of tasks that it has run, each with its step."""

    step: int = 0
    history: tuple = ()
    ready: bool = False
    alive: bool = True
    ring: deque = field(default_factory=deque)
    granted_from: int | None = None  # the step at which it took the grant that it is in
    held: bool = False
    steps_of_process: int = 0  # which no commit holds


@dataclass
class Files:
    batches: list = field(default_factory=list)
    checkpoints: list = field(default_factory=list)


class ModelGroup:
    def __init__(self, seed, kind=ProgramKind.STEP, persistence=None, policy=None, paused=False):
        self.random, self.now_s, self.kind = random.Random(seed), 0.0, kind
        self.persistence = persistence or Persistence()
        policy = policy or self.random.choice(list(Policy))
        manifest = Manifest("it", policy=policy, hz=100 if policy is Policy.PERIODIC else None)
        self.spec = Spec("it", manifest, SIZE, None, Link.RELAY, {}, (), "", "", {}, {})
        self.files, self.deputys_files = Files(), Files()
        self.failing_share = 0.0  # of writes
        self.replies, self.calls, self.cut_off = {}, 0, set()
        self.default_steps, self.holds = None, 0
        self._states = {}  # by digest
        self.hides_state = False
        self._start(Origin(paused=paused))

    def _start(self, origin):
        self.group = Group(self.spec, origin, self.persistence)
        self.members, self.chores = [], []
        self.feed()

    def crash(self, restarts=False):
        """The next daemon opens the files: in a cluster the deputy, unless the leader restarts."""
        self.cut_off |= set(range(1, self.calls + 1)) - self.replies.keys()
        if self.persistence.replicated and not restarts:
            self.files = copy.deepcopy(self.deputys_files)
        batches, checkpoints = self.files.batches, self.files.checkpoints
        commit = checkpoints[-1] if checkpoints else None
        progress = progress_of(batches)
        assert progress.trimmed <= (commit.tasks if commit else 0)
        self._start(
            Origin(batches[-1].running, commit=commit, progress=progress, from_journal=True)
        )

    def ask(self, command, *args):
        self.calls += 1
        self.feed(command(self.calls, *args))
        return self.calls

    def kill(self, rank):
        if self.members[rank].alive:
            self.members[rank].alive = False
            self.feed(events.Exited((rank, 0), -9, ""))

    def feed(self, *batch):
        self.now_s += self.random.random() / 100
        for action in (decided := self.group.handle(batch, self.now_s)):
            match action:
                case actions.Launch(_, commit):
                    saved = commit.snapshots if commit else [None] * SIZE
                    self.members = [self._restored(snapshot) for snapshot in saved]
                    self._unheard = []
                case actions.Respawn((rank, _)):
                    self.members[rank].alive, self.members[rank].ready = True, False
                case actions.Publish(_, _, ranks):
                    for rank in ranks:
                        assert not self.members[rank].held
                        self.members[rank].ring.append(copy.deepcopy(action))
                        assert len(self.members[rank].ring) <= 64
                case actions.RequestHold():
                    self.holds += 1
                    self._unheard = list(range(SIZE))
                case actions.EndHold(limit):
                    self._end_hold(limit)
                case actions.Save() | actions.Append() | actions.Replicate():
                    assert not any(type(open) is type(action) for open, _ in self.chores)
                    self.chores.append((action, copy.copy(self.files)))
                case actions.Reply(call, outcome):
                    assert call not in self.replies
                    self.replies[call] = outcome
        return decided

    def _end_hold(self, limit):
        for member in self.members:
            assert member.held and member.step <= limit
            member.held = False
            for order in member.ring:
                if order.ticket.kind in (TicketKind.GRANT, TicketKind.COMMIT):
                    order.ticket.limit = min(order.ticket.limit, limit)

    def _restored(self, snapshot):
        if not snapshot:
            return Member()
        return Member(snapshot.step, self._states[snapshot.digests["history"]])

    def work(self, turns=1):
        for _ in range(turns):
            if self.chores and self.random.random() < 0.2:
                self._end_chore(*self.chores.pop(self.random.randrange(len(self.chores))))
            else:
                self._run_member(self.random.randrange(SIZE))

    def _end_chore(self, action, files_then):
        """A write that fails may have landed all the same."""
        error = "the disk is full" if self.random.random() < self.failing_share else None
        files, lands = self.files, not error or self.random.random() < 0.5
        match action:
            case actions.Append(batch):
                if lands:
                    files.batches = [*files.batches, batch]
                self.feed(events.Appended(error))
            case actions.Replicate():
                if lands:
                    self.deputys_files = files_then
                self.feed(events.Replicated(error))
            case actions.Save() if error:
                self.feed(events.Saved(error))
            case actions.Save(commit, alone):
                files.checkpoints = [commit] if alone else [*files.checkpoints[-2:], commit]
                oldest = files.checkpoints[0].tasks
                needed = [b for b in files.batches[:-1] if any(t.serial > oldest for t in b.tasks)]
                files.batches = needed + files.batches[-1:]
                self.feed(events.Saved(None, oldest))

    def _run_member(self, rank):
        member = self.members[rank]
        if member.alive and not member.ready:
            member.ready = True
            self.feed(events.Ready((rank, 0), self.kind, 1, self.default_steps))
        elif member.alive and rank in self._unheard and self.random.random() < 0.7:
            self._unheard.remove(rank)
            member.held = True
            self.feed(events.Held((rank,), member.step))
        elif member.alive and member.ring and not self._is_busy_stepping(member):
            order = member.ring.popleft()
            self.feed(events.Completed(rank, order.number, *self._perform(rank, order.ticket)))
        else:
            self.feed()

    def _is_busy_stepping(self, member):
        ticket = member.ring[0].ticket
        if ticket.kind is not TicketKind.GRANT:
            return False
        if member.granted_from is None:
            member.granted_from = member.step
        if not member.held:
            member.step = self.random.choice(
                [self.random.randint(member.step, ticket.limit), ticket.limit]
            )
        return member.step < ticket.limit

    def _perform(self, rank, ticket):
        member, status = self.members[rank], TicketStatus.OK
        if ticket.kind is TicketKind.GRANT:
            assert ticket.limit == member.step
            steps, member.granted_from = member.step - member.granted_from, None
            member.steps_of_process += steps
            if self.hides_state and steps:
                member.history = ((member.step, member.steps_of_process),)
            return steps, status
        if ticket.kind is TicketKind.COMMIT:
            assert ticket.limit == member.step
            self._states[digest := str(hash(member.history))] = member.history
            digests = {"history": digest}
            return (
                0,
                status,
                "",
                Snapshot(member.step, 0, False, False, 1, _ARRAYS, digests, {}, {}),
            )
        if ticket.op >= TAKEN and ticket.kind is not TicketKind.EXPORT:
            member.history += ((member.step, ticket.arg),)
            is_the_one = rank == ticket.arg % SIZE
            if ticket.op == REFUSED_BY_ALL or (ticket.op == REFUSED_BY_ONE and is_the_one):
                status = TicketStatus.REFUSED
            elif ticket.op == RAISES_ON_ONE and is_the_one:
                status = TicketStatus.RAISED
        return 0, status, "" if status is TicketStatus.OK else "no"
