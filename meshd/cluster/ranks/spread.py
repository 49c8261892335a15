"""All of a group's workers, as its leader sees them: its own, and a set on each other host."""

import os
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import trio

from meshd.cluster.ranks.dependencies import HostDependencies, Term
from meshd.cluster.ranks.landing import Landing
from meshd.cluster.ranks.messages import Placement
from meshd.cluster.ranks.remote import RemoteWorkers
from meshd.cluster.ranks.scripts import RemoteRanks, undo_in_turns
from meshd.control.tcp import split
from meshd.core import actions, events
from meshd.core.cluster.messages import HostSilent, Pinned
from meshd.daemon.scripts.environment import Meeting, free_port
from meshd.daemon.scripts.ranks import ScriptRanks
from meshd.daemon.workers.inspection import Dump
from meshd.daemon.workers.interface import WorkerSet
from meshd.daemon.workers.local import LocalWorkers
from meshd.errors import InputError
from meshd.mailbox.tickets import TicketKind
from meshd.program.spec import Spec
from meshd.text import name_bytes

MAX_VIEWS_BYTES = 256 << 20  # all of a group's, since a few checkpoints travel as one message


class SpreadWorkers:
    def __init__(
        self, spec: Spec, local: LocalWorkers, ranks: ScriptRanks | None,
        on_news: Callable[[], None], term: Term, host: HostDependencies,
    ) -> None:  # fmt: skip
        self.spec = spec
        self.closed = False
        self._local = local
        self._ranks = ranks
        self._remote: dict[str, RemoteWorkers] = {}
        self._on_news = on_news
        self._term = term
        self._host = host
        self._hosts = self._placed()
        self._may_move = False
        self._landing: Landing | None = None
        self._news: list[events.Event] = []

    def _placed(self) -> tuple[str, ...]:
        """Around a resize, the record may have more ranks or fewer."""
        return tuple(islice(cycle(self._term.record.placement), self.spec.size))

    @property
    def _parts(self) -> list[WorkerSet]:
        return [*self._remote.values(), self._ranks or self._local]

    def carry_out(self, action: actions.WorkerAction) -> None:
        if isinstance(action, actions.Launch | actions.LaunchScript):
            self._launch(action)
            return
        if isinstance(action, actions.ReserveCommits) and self._term.is_replicated:
            self._check_size()
        if isinstance(action, actions.Publish) and action.ticket.kind is TicketKind.EXPORT:
            folder = Path(os.fsdecode(action.ticket.attachment or b""))
            self._expect(Landing(action.number, folder, self._local.members))
        elif isinstance(action, actions.Release):
            self._expect(None)
        for part in self._parts:
            part.carry_out(action)

    def _expect(self, landing: Landing | None) -> None:
        if self._landing:
            self._landing.abandon()
        self._landing = landing
        for remote in self._remote.values():
            remote.landing = landing

    def _launch(self, order: actions.Launch | actions.LaunchScript) -> None:
        me, term = self._host.name, self._term
        self._expect(None)
        on_one_host = isinstance(order, actions.Launch) and order.on_one_host
        if not (isinstance(order, actions.LaunchScript) and order.snapshot):  # copies cannot move
            self._hosts = (me,) * self.spec.size if on_one_host else self._placed()
        placement = Placement(self._host.new_id(), self._hosts)
        for name, remote in list(self._remote.items()):
            if remote.ended or name not in placement.hosts:
                self._remote.pop(name).end()
        share = self._host.peer_links.share_of(
            placement, lambda name: term.tell(HostSilent(name, me))
        )
        remotes = [self._remote_on(name) for name in sorted(set(placement.hosts) - {me})]
        if isinstance(order, actions.Launch):
            self._local.launch(order, share)
            for remote in remotes:
                remote.launch(order, placement)
        elif self._ranks:
            meeting = Meeting(split(self._host.address, "--advertise")[0], free_port())
            others = [remote for remote in remotes if isinstance(remote, RemoteRanks)]
            self._ranks.launch(order, share, meeting, partial(undo_in_turns, others))
            for other in others:
                other.launch_script(order, placement, meeting)
        self._may_move, self._news = not (on_one_host or self._ranks), []
        term.tell(Pinned(on_one_host, self._may_move))

    def _remote_on(self, name: str) -> RemoteWorkers:
        if name not in self._remote:
            given = name, self.spec, self._local, self._on_news, self._term, self._host
            self._remote[name] = remote = (RemoteRanks if self._ranks else RemoteWorkers)(*given)
            if isinstance(remote, RemoteRanks) and self._ranks:
                remote.here = self._ranks
        return self._remote[name]

    def _check_size(self) -> None:
        if (total := sum(it.size_bytes for it in self._local.layouts.values())) > MAX_VIEWS_BYTES:
            raise InputError(
                f"the views need {name_bytes(total)}, and in a cluster a group's may have "
                f"{name_bytes(MAX_VIEWS_BYTES)} in all"
            )

    def follow_placement(self) -> None:
        """The group's record has changed."""
        moved = [it for name, it in self._remote.items() if name not in self._term.record.placement]
        for remote in moved:
            remote.lose()
        if not moved and self._may_move and self._placed() != self._hosts:
            self._news = [events.Moved()]
        if moved or self._news:
            self._on_news()

    def gather(self) -> list[events.Event]:
        news, self._news = self._news, []
        gathered = [event for part in self._parts for event in part.gather()]
        for event in gathered:
            if self._landing and isinstance(event, events.Completed):
                self._landing.completed(event.ticket, event.rank)
        return gathered + news

    def samples(self) -> dict[int, events.Sample]:
        return {rank: sample for part in self._parts for rank, sample in part.samples().items()}

    def pids(self) -> dict[int, int]:
        return {rank: pid for part in self._parts for rank, pid in part.pids().items()}

    async def dump_stacks(self) -> dict[int, Dump]:
        dumps: dict[int, Dump] = {}

        async def ask(part: WorkerSet) -> None:
            dumps.update(await part.dump_stacks())

        async with trio.open_nursery() as nursery:
            for part in self._parts:
                nursery.start_soon(ask, part)
        return dumps

    def hosts(self) -> dict[int, str]:
        return dict(enumerate(self._hosts))

    async def aclose(self) -> None:
        self.closed = True
        self._expect(None)
        for part in self._parts:
            await part.aclose()
