"""One host of a cluster: the groups that it leads or stands in for, and the ranks that it runs."""

import itertools
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import trio
from msgspec.structs import replace

from meshd.cluster import mirror
from meshd.cluster.crossing import Crossing
from meshd.cluster.directory import Membership
from meshd.cluster.dispatcher import ClusterDispatcher
from meshd.cluster.images import Images
from meshd.cluster.lead import Lead
from meshd.cluster.network import SILENCE_S, Network
from meshd.cluster.outpost import Outpost
from meshd.cluster.peers import Deposed, Peers
from meshd.cluster.readings import Readings
from meshd.cluster.records import ClusterState, GroupRecord, HostRecord, place
from meshd.cluster.server import Server
from meshd.cluster.store import EtcdAway, Store
from meshd.daemon.log import Log
from meshd.daemon.machine import Machine
from meshd.daemon.service import Daemon
from meshd.errors import Error

_REMEMBERED_GROUPS = 4096
_RETRY_S = 0.25


@dataclass(frozen=True)
class Site:
    """What a host brings."""

    me: HostRecord
    boot: str  # differs each time that the daemon starts
    folder: Path
    store: Store
    network: Network
    machine: Machine


@asynccontextmanager
async def open_cluster(site: Site, daemon: Daemon, log: Log) -> AsyncIterator["Cluster"]:
    """`daemon` lends its catalog, budget and spares, and holds no group itself."""
    async with trio.open_nursery() as nursery:
        cluster = Cluster(site, daemon, log, nursery)
        try:
            yield cluster
        finally:
            nursery.cancel_scope.cancel()
            cluster.peers.close()


class Cluster:
    def __init__(self, site: Site, daemon: Daemon, log: Log, nursery: trio.Nursery) -> None:
        self.name = site.me.holder.name
        self.machine, self.network = site.machine, site.network
        self.programs, self.spares, self.budget = daemon.programs, daemon.spares, daemon.budget
        self.log = log
        self.nursery = nursery
        self.directory = Membership(
            site.store, site.me, site.boot, lambda text: log.log("meshd", text)
        )
        self.peers = Peers(site.network, self.directory)
        self.images = Images(self, site.folder / "images")
        self.leads: dict[str, Lead] = {}  # by the group's id
        self.outposts: dict[str, Outpost] = {}  # by the line's
        self.crossings: dict[str, Crossing] = {}  # by the epoch's
        self.readings = Readings(self)
        self.parting = False
        self.dispatcher = ClusterDispatcher(self, daemon)
        self.founding = trio.Lock()  # held from writing a record that names us until we lead
        self._site = site
        self._numbers = itertools.count()
        self.copying = trio.Lock()  # held while a deputy's copy of a folder changes
        self._terms: dict[str, float] = {}  # the highest heard of, by id; infinite once unloaded
        nursery.start_soon(self.directory.run)
        nursery.start_soon(site.network.serve, Server(self).serve)
        nursery.start_soon(self._follow)
        nursery.start_soon(self._take_over)

    def new_id(self) -> str:
        return f"{self._site.boot}-{next(self._numbers)}"

    @property
    def _groups_folder(self) -> Path:
        """One for each cluster, so that joining a wrong etcd clears nothing away."""
        return self._site.folder / "groups" / self.directory.census.cluster[:64]

    def folder_of(self, group_id: str) -> Path:
        return self._groups_folder / Path(group_id).name

    def lead_of(self, name: str) -> Lead | None:
        record = self.directory.census.groups.get(name)
        lead = self.leads.get(record.id) if record else None
        return lead if lead and record and lead.record.term == record.term else None

    async def part(self) -> None:
        """Leave the deputies as little as possible to redo, and let them know at once."""
        self.parting = True

        async def part(lead: Lead) -> None:
            with suppress(Error), lead.serving() as dispatcher:
                await dispatcher.daemon.roster.part()
            lead.end()

        with trio.move_on_after(SILENCE_S):
            async with trio.open_nursery() as nursery:
                for lead in self.leads.values():
                    nursery.start_soon(part, lead)
        await self.directory.leave()

    # Following etcd.

    async def _follow(self) -> None:
        before = None
        while True:
            if (census := self.directory.census) is before or not census.revision:
                await self.directory.changed()
                continue
            for lead in list(self.leads.values()):
                lead.follow(census)
            terms = {record.id: record.term for record in census.groups.values()}
            held = (path.name for path in self._groups_folder.glob("*"))
            gone = {
                *(held if before is None else (r.id for r in before.groups.values()))
            } - terms.keys()
            for outpost in self.outposts.values():
                group_id, term = outpost.opening.group_id, outpost.opening.term
                if group_id in gone or terms.get(group_id, 0) > term:
                    outpost.scope.cancel()
            for group_id in sorted(gone):
                self._terms[group_id] = math.inf
                self.readings.forget(group_id)
                self.nursery.start_soon(self._discard, group_id)
            while len(self._terms) > _REMEMBERED_GROUPS:
                del self._terms[next(iter(self._terms))]
            self.peers.close(but=census.hosts.values())
            before = census

    async def _discard(self, group_id: str) -> None:
        if lead := self.leads.get(group_id):
            await lead.ended.wait()
        async with self.copying:
            mirror.discard(self.folder_of(group_id))

    async def _take_over(self) -> None:
        me = self._site.me.holder
        while not self.parting:
            async with self.founding:
                census = self.directory.census
                ours = [r for r in census.groups.values() if census.passes_to(r) == me]
                for record in (record for record in ours if record.id not in self.leads):
                    if not self.directory.settling:
                        with suppress(EtcdAway):
                            await self._succeed(census, record)
            if census is self.directory.census:
                unled = any(record.id not in self.leads for record in ours)
                await self.directory.changed(_RETRY_S if unled else SILENCE_S)

    async def _succeed(self, census: ClusterState, old: GroupRecord) -> None:
        """As its deputy, or as a leader that has restarted with its files."""
        me = self._site.me.holder
        placement = place(old.placement, self.name, census.fit_for(old.build))
        deputy = old.deputy if old.leader == me else None
        record = replace(old, term=old.term + 1, leader=me, deputy=deputy, placement=placement)
        if await self.directory.change(census, old.name, record):
            self.log.log(old.name, f"taking over from host {old.leader.name}")
            await self.start_lead(record, loading=False)

    async def start_lead(self, record: GroupRecord, *, loading: bool) -> Lead:
        async def run() -> None:
            try:
                await lead.run()
            finally:
                del self.leads[record.id]

        async with self.copying:  # the old leader's last copy is in, or will be refused
            lead = self.leads[record.id] = Lead(self, record, loading=loading)
        lead.follow(self.directory.census)
        self.nursery.start_soon(run)
        self.nursery.start_soon(self.readings.keep_fresh, lead)
        return lead

    def check_term(self, group_id: str, term: int) -> None:
        records = self.directory.census.groups.values()
        known = [record.term for record in records if record.id == group_id]
        self._terms[group_id] = max(term, self._terms.get(group_id, 0), *known)
        if term < self._terms[group_id]:
            raise Deposed("the group has another leader now")
