"""A group's workers and shared memory on this host.

A launch kills the old epoch's workers, and asks for new ones at once. A new one gets its assignment
only when all the old ones are dead, so it never meets their memory, their ports or their locks.
"""

import errno
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import product

import trio
from msgspec.structs import replace

from meshd.core import actions, events
from meshd.core.events import Place
from meshd.daemon.commit_store import Draft, Pin, pieces_of
from meshd.daemon.terminal import Prompts, Terminal
from meshd.daemon.workers.inspection import Dump, dump_stacks
from meshd.daemon.workers.interface import Share, Spawner
from meshd.daemon.workers.member import LocalMember, ViewLayout
from meshd.daemon.workers.poller import Poller
from meshd.daemon.workers.processes import Processes
from meshd.errors import InputError
from meshd.mailbox.gauges import MARK, STEP
from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.region import Budget, reopen_read_only
from meshd.mailbox.tickets import OP_COMMIT, TicketKind, TicketStatus
from meshd.mailbox.view import ViewCopy
from meshd.program.spec import Spec
from meshd.relay.links import Links
from meshd.worker import messages
from meshd.worker.assignment import assignment_for
from meshd.worker.snapshot import MAX_BLOB_BYTES, Piece

_DYING_S = 10.0  # how long closing waits for killed workers to be gone
_DEBUGGERS_SOUGHT_S = 0.5


@dataclass(frozen=True)
class WorkerDependencies:
    spawner: Spawner
    budget: Budget
    make_links: Callable[[Spec, Budget, int, Sequence[int]], Links]
    on_lines: Callable[[int, list[str]], None]
    look_up: Callable[[str], ViewCopy | None]  # another group's view, for a program that reads it
    terminal: Terminal | None = None


class LocalWorkers:
    def __init__(self, spec: Spec, kept: Pin, dependencies: WorkerDependencies) -> None:
        """`kept` has the pieces of the last commit."""
        self.members: dict[int, LocalMember] = {}
        self.layouts: dict[int, ViewLayout] = {}  # by rank; unlike members, they outlast an epoch
        self.kept = kept
        self.draft = Draft(kept.store)
        self.last_exit = 0
        self.on_lines = dependencies.on_lines
        self._spec = spec
        self._dependencies = dependencies
        self._launch = actions.Launch(-1, None)
        self._in_cluster = False
        self._links: Links | None = None
        self._memory = ExitStack()
        self._old_drafts: list[Draft] = []  # which dying workers may still be writing to
        self._unassigned: dict[Place, bool] = {}  # whether its mailbox is fresh
        self._constructing: set[Place] = set()
        self._news: list[events.Event] = []
        self._prompts = Prompts(dependencies.terminal, lambda: os.dup(0))
        self._debuggers_sought_s = time.monotonic()
        self._debugged: set[int] = set()  # ranks
        with ExitStack() as cleanup:
            self._poller = cleanup.enter_context(closing(Poller()))
            self._processes = Processes(dependencies.spawner.for_program(spec), self._poller, self)
            cleanup.callback(self._processes.close)
            self._completion_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            cleanup.callback(os.close, self._completion_fd)
            self._poller.watch(self._completion_fd, self._collect_all)
            self._cleanup = cleanup.pop_all()

    def fileno(self) -> int:
        """Readable when `gather` has something to do."""
        return self._poller.fileno()

    # Actions.

    def carry_out(self, action: actions.WorkerAction) -> None:
        match action:
            case actions.Publish():
                self._publish(action)
            case actions.Allow(records):
                self._processes.tell((0, 0), messages.Allowance(records))
            case actions.RequestHold():
                step = max(member.mailbox.hold() for member in self.members.values())
                self._news.append(events.Held(tuple(self.members), step))
            case actions.EndHold(limit):
                for member in self.members.values():
                    member.end_hold(limit)
            case actions.Keep(commit):
                self.keep(pieces_of(commit.snapshots if commit else ()))
            case actions.Launch():
                self.launch(action)
            case actions.Respawn(place) if place[0] in self.members:
                self._spawn(place, is_fresh=False)
            case actions.Kill(place):
                self._processes.kill(place)
            case actions.ReserveCommits(count):
                self.kept.reserve(count * commit_bytes(list(self.layouts.values())))
            case actions.Release():
                self._processes.release()
                self._end_epoch()

    def _publish(self, order: actions.Publish) -> None:
        is_commit = order.ticket.op == OP_COMMIT and order.ticket.kind is TicketKind.COMMIT
        for rank in order.ranks:
            if member := self.members.get(rank):
                member.publish(order)
                member.may_offer |= is_commit

    def keep(self, pieces: Sequence[Piece]) -> None:
        self.draft.publish(self.kept, pieces)

    def launch(self, order: actions.Launch, share: Share | None = None) -> None:
        spec, commit, budget = self._spec, order.commit, self._dependencies.budget
        ranks = share.ranks if share else range(spec.size)
        self._processes.dismiss(keep=lambda place: place[0] in ranks)
        self._end_epoch()
        for place in product(ranks, range(spec.manifest.nodes)):
            self._spawn(place, is_fresh=True)

        self._launch, self._in_cluster = order, share is not None
        last_round = commit.round if commit else 0
        self._links = links = self._dependencies.make_links(spec, budget, last_round, ranks)
        self._memory.callback(links.close)
        links.start()
        for rank in ranks:
            view_bytes = commit.snapshots[rank].view_bytes if commit else spec.manifest.view_bytes
            mailbox = Mailbox(
                spec.manifest.nodes, view_bytes, budget, (links.doors, rank), spin=False,
                has_inbox=spec.manifest.inbox is not None,
            )  # fmt: skip
            self._memory.callback(mailbox.close)  # rings close before links do
            self.members[rank] = LocalMember(rank, mailbox)
        if share and len(ranks) < spec.size:
            self._memory.enter_context(share.connect(links, self._on_connection_news))
        self._assign_workers()

    def _on_connection_news(self, broke: events.LineBroke | None) -> None:
        self._news += [broke] if broke else []
        os.eventfd_write(self._completion_fd, 1)  # so that somebody gathers

    def _spawn(self, place: Place, *, is_fresh: bool) -> None:
        self._processes.spawn(place)
        self._unassigned[place] = is_fresh

    def _end_epoch(self) -> None:
        self._memory.close()
        self._links, self.members, self._unassigned = None, {}, {}
        self._constructing.clear()
        self._prompts.withdraw()
        self._news.clear()
        self._old_drafts.append(self.draft)
        self.draft = Draft(self.kept.store)

    def _assign_workers(self) -> None:
        if self._processes.any_dying:
            return
        while self._old_drafts:
            self._old_drafts.pop().discard()
        if self._links and not self._links.is_ready:
            return
        for place in [place for place in self._unassigned if self._processes.has_started(place)]:
            try:
                self._assign(place, self._unassigned[place])
            except OSError as error:
                # The kernel limits the descriptors in flight. Those will arrive, and wake us.
                if error.errno == errno.ETOOMANYREFS and self._constructing:
                    return
                raise
            del self._unassigned[place]
            self._constructing.add(place)

    def _assign(self, place: Place, is_fresh: bool) -> None:
        rank, order, store = place[0], self._launch, self.kept.store
        if not self._links:
            return
        mailbox = self.members[rank].mailbox
        saved = order.commit.snapshots[rank] if order.commit and is_fresh else None
        is_first_launch = is_fresh and order.epoch == 0 and not saved and not self._in_cluster
        has_lines = is_fresh and self._spec.manifest.nodes == 1  # TLS cannot change hands
        assignment = replace(
            assignment_for(self._spec, place, mailbox, self._links, order.epoch),
            notify=True,
            restore=saved,
            offsets={it.digest: store.offset_of(it) for it in pieces_of([saved] if saved else [])},
            counters=order.counters[rank] if order.counters and is_fresh else {},
            check_inputs=not is_first_launch,  # the load has just read them
            wiring=self._links.wiring if has_lines else None,
            is_cut_off=self._links.spans_hosts and not has_lines,
            has_terminal=self._prompts.has_terminal,
        )
        with ExitStack() as stack:
            fds = [mailbox.control.fd, mailbox.view.fd, self._completion_fd]
            if saved:
                fds.append(reopen_read_only(store.fd))
                stack.callback(os.close, fds[-1])
            self._processes.assign(place, assignment, fds + self._links.fds_for(rank))

    async def aclose(self) -> None:
        try:
            self.carry_out(actions.Release())
            with trio.move_on_after(_DYING_S, shield=True):
                while self._processes.any_dying:
                    await trio.lowlevel.wait_readable(self)
                    self._poller.serve()
        finally:
            self._cleanup.close()
            for draft in self._old_drafts:
                draft.discard()

    # Events.

    def gather(self) -> list[events.Event]:
        self._poller.serve(until=self._has_urgent_news)
        if self._unassigned or self._old_drafts:
            self._assign_workers()
        news, self._news = self._news, []
        return news

    def _has_urgent_news(self) -> bool:
        """Records for a consumer that may be waiting."""
        return (
            bool(self._spec.manifest.feeds and self._news) and type(self._news[0]) is events.Pushed
        )

    @property
    def has_news(self) -> bool:
        """An action can cause an event that leaves `fileno` unreadable."""
        return bool(self._news)

    def await_task(self, timeout_s: float) -> bool:
        """Block for each member's newest task. Returns whether all have completed it."""
        deadline_s = time.monotonic() + timeout_s
        return all(it.await_task(deadline_s - time.monotonic()) for it in self.members.values())

    def samples(self) -> dict[int, events.Sample]:
        if self._links is None:
            return {}
        links, names = self._links, self._spec.manifest.counter_names
        links.charge_for_channels()
        if time.monotonic() > self._debuggers_sought_s + _DEBUGGERS_SOUGHT_S:
            self._debuggers_sought_s = time.monotonic()
            self._debugged = set(filter(self._processes.has_debugger, self.members))
        return {
            rank: events.Sample(
                round=links.relay.released(rank),
                step=member.mailbox.gauges[0].words[STEP],
                task_edges=member.mailbox.task_edges(),
                counters=member.mailbox.counters(names),
                metrics=member.mailbox.metrics(),
                round_wait_s=links.slept_s(rank),
                marks=tuple(node.words[MARK] for node in member.mailbox.gauges),
                is_debugged=rank in self._debugged or self._prompts.any_waiting,
            )
            for rank, member in self.members.items()
        }

    def pids(self) -> dict[int, int]:
        return {rank: pid for (rank, node), pid in self._processes.pids().items() if node == 0}

    async def dump_stacks(self) -> dict[int, Dump]:
        return await dump_stacks(self.pids())

    def hosts(self) -> dict[int, str]:
        return {}

    @property
    def libraries(self) -> set[str]:
        return self._processes.libraries

    def read_output(self) -> None:
        self._processes.read_output()

    def _collect_all(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._completion_fd)
        for member in self.members.values():
            if member.mailbox.open:
                self._collect(member)

    def _collect(self, member: LocalMember) -> None:
        results = member.collect()
        if member.has_notes_for(results):
            for node in range(self._spec.manifest.nodes):
                self._processes.read_messages((member.rank, node))
        self._news += [member.close_ticket(*result) for result in results]

    # As the processes' listener.

    def on_message(self, place: Place, message: messages.FromWorker) -> None:
        member, tell = self.members[place[0]], self._processes.tell
        match message:
            case messages.Fetch(ticket):
                tell(place, messages.Attachment(member.attachment(ticket)))
            case messages.Pushed(ticket, step, runs, asks) if member.rank == 0:
                if not all(run.count > 0 and len(run.data) % run.count == 0 for run in runs):
                    raise ValueError("it pushes records of no size that can be")
                member.push_messages += 1
                self._news.append(events.Pushed(member.number_of(ticket), step, runs, asks))
            case messages.Response(ticket) | messages.Trouble(int(ticket)):
                member.add_note(ticket, message)
            case messages.Offer():
                tell(place, self._allot(member, message), self.kept.store.fd)
            case messages.Committed(ticket):
                self._take_commit(member, message)
                member.add_note(ticket, message)
            case messages.Stalled(stall):
                if not len(stall.released) == len(stall.seen) == self._spec.size:
                    raise ValueError("it reports a stall in a group of another size")
                self._news.append(events.Stuck(member.rank, stall))
            case messages.Debugging(text, wish):
                self.read_output()
                if error := self._prompts.ask(
                    place, text, wish, lambda it: tell(place, messages.Typed(it))
                ):
                    self._news.append(events.Abort(error))
            case messages.Reserve(view_bytes):
                tell(place, messages.Reserved(member.mailbox.grow(view_bytes)))
            case messages.ReadView(group):
                try:
                    tell(place, messages.OtherView(self._dependencies.look_up(group)))
                except InputError as refusal:
                    tell(place, messages.OtherView(None, str(refusal)))
            case messages.Constructed(kind, view_bytes, arrays, default_steps):
                layout = ViewLayout(view_bytes, arrays)
                layout.check(member.mailbox.view.reserved_bytes)
                member.layout = self.layouts[member.rank] = layout
                self._constructing.discard(place)
                self._news.append(events.Ready(place, kind, layout.state_bytes, default_steps))
            case messages.Trouble(None, status, text):
                self._news.append(events.LaunchFailed(place, TicketStatus(status), text))
            case _:
                raise ValueError(f"it sent {type(message).__name__} out of turn")

    def _allot(self, member: LocalMember, offer: messages.Offer) -> messages.Room:
        sizes = [piece.size_bytes for piece in (*offer.fixed, *offer.varying)]
        room_bytes = (member.layout.most_state_bytes if member.layout else 0) + MAX_BLOB_BYTES
        if not member.may_offer or min(sizes, default=0) < 0 or sum(sizes) > room_bytes:
            raise ValueError("it offers more than it was asked to commit")
        member.may_offer = False
        offsets = {piece.digest: self.draft.allot(piece) for piece in offer.fixed}
        offsets |= {piece.digest: self.draft.allot(piece, varies=True) for piece in offer.varying}
        return messages.Room({digest: at for digest, at in offsets.items() if at is not None})

    def _take_commit(self, member: LocalMember, message: messages.Committed) -> None:
        saved = message.snapshot
        if not (
            member.layout
            and member.layout.describes(saved)
            and all(array.name in saved.digests for array in saved.arrays)
            and all(it.name in saved.row_sums for it in saved.arrays if it.rows is not None)
            and {len(counts) for counts in message.traffic} in ({0}, {self._spec.size})
            and all(0 <= at <= saved.view_bytes - gap.size_bytes for at, gap in saved.gaps)
        ):
            raise ValueError("its commit does not describe its view")
        for data in message.contents:
            piece = Piece.of(data)
            if self.draft.allot(piece, varies=piece in saved.varying_pieces) is not None:
                self.draft.write(piece, data)
        if not all(self.draft.has(it) or it in self.kept.pieces for it in saved.pieces):
            raise ValueError("its commit has pieces that it never wrote")

    def on_nonsense(self, place: Place, text: str) -> None:
        self._news.append(events.ProtocolViolation(place, text))

    def on_exit(self, place: Place, status: int, last_output: str) -> None:
        (rank, node), member = place, self.members[place[0]]
        had_joined = place not in self._constructing and place not in self._unassigned
        self._constructing.discard(place)
        self._unassigned.pop(place, None)
        self._prompts.withdraw(place)
        self._collect(member)
        self.last_exit, spec = status, self._spec
        self._news.append(
            events.Exited(place, status, last_output.replace(spec.image, spec.source))
        )
        text = (
            f"rank {rank} {messages.name_exit(status)} during the task, which may have run in part"
        )
        self._news += member.lose(member.mailbox.forget_node(node), text)
        others = (self._processes.has((rank, node)) for node in range(self._spec.manifest.nodes))
        if not had_joined and not any(others):
            text = f"rank {rank} cannot start again, so the task did not run; see the daemon's log"
            self._news += member.lose(member.mailbox.withdraw(), text)


def commit_bytes(layouts: Sequence[ViewLayout]) -> int:
    """What one commit of these views needs: the replicated arrays once, and each view's rest."""
    shared = [sum(a.size_bytes for a in layout.arrays if a.replicated) for layout in layouts]
    return max(shared, default=0) + sum(layout.state_bytes for layout in layouts) - sum(shared)
