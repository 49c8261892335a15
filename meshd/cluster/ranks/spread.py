"""All of a group's workers, as its leader sees them: its own, and a set on each other host."""

from collections.abc import Callable
from itertools import cycle, islice

import trio

from meshd.cluster.ranks.dependencies import HostDependencies, Term
from meshd.cluster.ranks.messages import Placement
from meshd.cluster.ranks.remote import RemoteWorkers
from meshd.core import actions, events
from meshd.core.cluster.messages import HostSilent, Pinned
from meshd.daemon.workers.interface import WorkerSet
from meshd.daemon.workers.local import LocalWorkers
from meshd.daemon.workers.peering import Dump
from meshd.errors import InputError
from meshd.program.spec import Spec
from meshd.text import name_bytes

MAX_VIEWS_BYTES = 256 << 20  # all of a group's, since a few checkpoints travel as one message


class SpreadWorkers:
    def __init__(
        self, spec: Spec, local: LocalWorkers, on_news: Callable[[], None], term: Term,
        host: HostDependencies,
    ) -> None:  # fmt: skip
        self.spec = spec
        self.closed = False
        self._local = local
        self._remote: dict[str, RemoteWorkers] = {}
        self._on_news = on_news
        self._term = term
        self._host = host
        self._hosts = self._placed()

    def _placed(self) -> tuple[str, ...]:
        """Around a resize, the record may have more ranks or fewer."""
        return tuple(islice(cycle(self._term.record.placement), self.spec.size))

    @property
    def _parts(self) -> list[WorkerSet]:
        return [*self._remote.values(), self._local]

    def carry_out(self, action: actions.WorkerAction) -> None:
        if isinstance(action, actions.Launch):
            self._launch(action)
            return
        if isinstance(action, actions.ReserveCommits):
            self._check_size()
        for part in self._parts:
            part.carry_out(action)

    def _launch(self, order: actions.Launch) -> None:
        me, term = self._host.name, self._term
        self._hosts = (me,) * self.spec.size if order.on_one_host else self._placed()
        placement = Placement(self._host.new_id(), self._hosts)
        for name, remote in list(self._remote.items()):
            if remote.ended or name not in placement.hosts:
                self._remote.pop(name).end()
        share = self._host.peer_links.share_of(placement, lambda name: term.tell(HostSilent(name)))
        self._local.launch(order, share)
        for name in sorted(set(placement.hosts) - {me}):
            if name not in self._remote:
                self._remote[name] = RemoteWorkers(
                    name, self.spec, self._local, self._on_news, term, self._host
                )
            self._remote[name].launch(order, placement)
        term.tell(Pinned(order.on_one_host))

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
        if moved:
            self._on_news()

    def gather(self) -> list[events.Event]:
        return [event for part in self._parts for event in part.gather()]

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
        for part in self._parts:
            await part.aclose()
