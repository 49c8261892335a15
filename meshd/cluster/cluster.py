"""One host of a cluster: the groups that it leads or stands in for, and the ranks that it runs."""

import itertools
import math
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import trio
from msgspec import msgpack
from msgspec.structs import replace

from meshd.cluster import files, messages, mirror
from meshd.cluster.crossing import REDIAL_S, Crossing
from meshd.cluster.directory import Directory
from meshd.cluster.front import Front
from meshd.cluster.lead import Lead
from meshd.cluster.network import SILENCE_S, Connection, Network, Unreachable
from meshd.cluster.outpost import Outpost
from meshd.cluster.peers import Deposed, Peers, answer_for
from meshd.cluster.readings import Readings
from meshd.cluster.records import GroupRecord, HostRecord, View, place
from meshd.cluster.store import EtcdAway, Store
from meshd.daemon.log import Log
from meshd.daemon.machine import Machine
from meshd.daemon.service import Daemon
from meshd.errors import Code, Error

_REMEMBERED_GROUPS = 4096
_RETRY_S = 0.25
_OPENINGS = msgpack.Decoder(messages.Opening)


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
        self.directory = Directory(
            site.store, site.me, site.boot, lambda text: log.log("meshd", text)
        )
        self.peers = Peers(site.network, self.directory)
        self.images = files.Images(self, site.folder / "images")
        self.leads: dict[str, Lead] = {}  # by the group's id
        self.outposts: dict[str, Outpost] = {}  # by the line's
        self.crossings: dict[str, Crossing] = {}  # by the epoch's
        self.readings = Readings(self)
        self.parting = False
        self.desk = Front(self, daemon)
        self.founding = trio.Lock()  # held from writing a record that names us until we lead
        self._site = site
        self._numbers = itertools.count()
        self._holding = trio.Lock()
        self._terms: dict[str, float] = {}  # the highest heard of, by id; infinite once unloaded
        nursery.start_soon(self.directory.run)
        nursery.start_soon(site.network.serve, self._serve)
        nursery.start_soon(self._follow)
        nursery.start_soon(self._take_over)

    def new_id(self) -> str:
        return f"{self._site.boot}-{next(self._numbers)}"

    @property
    def _groups_folder(self) -> Path:
        """One for each cluster, so that joining a wrong etcd clears nothing away."""
        return self._site.folder / "groups" / self.directory.view.cluster[:64]

    def folder_of(self, group_id: str) -> Path:
        return self._groups_folder / Path(group_id).name

    def lead_of(self, name: str) -> Lead | None:
        record = self.directory.view.groups.get(name)
        lead = self.leads.get(record.id) if record else None
        return lead if lead and record and lead.record.term == record.term else None

    async def part(self) -> None:
        """Leave the deputies as little as possible to redo, and let them know at once."""
        self.parting = True

        async def part(lead: Lead) -> None:
            with suppress(Error), lead.serving() as desk:
                await desk.daemon.roster.part()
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
            if (view := self.directory.view) is before or not view.revision:
                await self.directory.changed()
                continue
            for lead in list(self.leads.values()):
                lead.follow(view)
            terms = {record.id: record.term for record in view.groups.values()}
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
            self.peers.close(but=view.hosts.values())
            before = view

    async def _discard(self, group_id: str) -> None:
        if lead := self.leads.get(group_id):
            await lead.ended.wait()
        async with self._holding:
            mirror.discard(self.folder_of(group_id))

    async def _take_over(self) -> None:
        me = self._site.me.holder
        while not self.parting:
            async with self.founding:
                view = self.directory.view
                ours = [r for r in view.groups.values() if view.passes_to(r) == me]
                for record in (record for record in ours if record.id not in self.leads):
                    if not self.directory.settling:
                        with suppress(EtcdAway):
                            await self._succeed(view, record)
            if view is self.directory.view:
                unled = any(record.id not in self.leads for record in ours)
                await self.directory.changed(_RETRY_S if unled else SILENCE_S)

    async def _succeed(self, view: View, old: GroupRecord) -> None:
        """As its deputy, or as a leader that has restarted with its files."""
        me = self._site.me.holder
        placement = place(old.placement, self.name, view.fit_for(old.build))
        deputy = old.deputy if old.leader == me else None
        record = replace(old, term=old.term + 1, leader=me, deputy=deputy, placement=placement)
        if await self.directory.change(view, old.name, record):
            self.log.log(old.name, f"taking over from host {old.leader.name}")
            await self.start_lead(record, loading=False)

    async def start_lead(self, record: GroupRecord, *, loading: bool) -> Lead:
        async def run() -> None:
            try:
                await lead.run()
            finally:
                del self.leads[record.id]

        async with self._holding:  # the old leader's last copy is in, or will be refused
            lead = self.leads[record.id] = Lead(self, record, loading=loading)
        lead.follow(self.directory.view)
        self.nursery.start_soon(run)
        self.nursery.start_soon(self.readings.keep_fresh, lead)
        return lead

    # Serving other hosts.

    async def _serve(self, connection: Connection) -> None:
        with suppress(Unreachable, msgspec.DecodeError):
            while True:
                match _OPENINGS.decode(await connection.receive()):
                    case messages.OpenRounds(epoch_id, host):
                        return await self._join_rounds(connection, epoch_id, host)
                    case messages.OpenLine() as opening:
                        try:
                            outpost = self._outpost_for(opening)
                        except Error as error:
                            return await connection.send(msgpack.encode(answer_for(error)))
                        return await outpost.answer(connection, opening.received or 0)
                    case call:
                        await connection.send(msgpack.encode(await self._answer(connection, call)))

    async def _join_rounds(self, connection: Connection, epoch_id: str, host: str) -> None:
        with trio.move_on_after(2 * REDIAL_S):  # our own launch may be just behind
            while epoch_id not in self.crossings:
                await trio.sleep(REDIAL_S / 10)
        if crossing := self.crossings.get(epoch_id):
            await crossing.use(connection, host)

    def _check_term(self, group_id: str, term: int) -> None:
        records = self.directory.view.groups.values()
        known = [record.term for record in records if record.id == group_id]
        self._terms[group_id] = max(term, self._terms.get(group_id, 0), *known)
        if term < self._terms[group_id]:
            raise Deposed("the group has another leader now")

    def _outpost_for(self, opening: messages.OpenLine) -> Outpost:
        async def run() -> None:
            try:
                await outpost.run()
            finally:
                del self.outposts[opening.line_id]

        self._check_term(opening.group_id, opening.term)
        if opening.line_id in self.outposts:
            return self.outposts[opening.line_id]
        if opening.received is not None:
            raise Error("no such line", Code.NOT_FOUND)
        outpost = self.outposts[opening.line_id] = Outpost(self, opening)
        self.nursery.start_soon(run)
        return outpost

    async def _answer(self, connection: Connection, call: messages.Call) -> messages.Answer:
        """A caller that goes away, as one that waits for a group may, takes its call with it."""

        async def watch() -> None:
            with suppress(Unreachable):
                await connection.receive()
            nursery.cancel_scope.cancel()

        answer = answer_for(Error("the caller has gone"))
        async with trio.open_nursery() as nursery:
            if isinstance(call, messages.Ask) and call.method in ("wait", "logs"):
                nursery.start_soon(watch)
            try:
                answer = messages.Answer(await self._result(call))
            except Unreachable:
                connection.close()  # the caller cannot know what became of it, as if we had died
            except Error as error:
                answer = answer_for(error)
            except Exception as error:
                self.log.log("meshd", f"internal error:\n{traceback.format_exc()}")
                answer = answer_for(Error(f"internal error on host {self.name}: {error!r}"))
            nursery.cancel_scope.cancel()
        return answer

    async def _result(self, call: messages.Call) -> Any:
        match call:
            case messages.Ask():
                return await self.desk.answer(call)
            case messages.GetView(name):
                return self.readings.view_of(name)
            case messages.GetImage(digest):
                specs = (crew.spec for lead in self.leads.values() for crew in lead.crews)
                if not (
                    spec := next((spec for spec in specs if spec.image_digest == digest), None)
                ):
                    raise Error(f"host {self.name} no longer has the program's image")
                return await self.machine.offload(lambda: files.pack_program(Path(spec.image)))
            case messages.Hold(group_id, term, deputy):
                async with self._holding:
                    if not self.directory.view.revision or deputy != self._site.me.holder:
                        raise Error(f"host {self.name} has restarted, and is yet to join")
                    self._check_term(group_id, term)
                    if lead := self.leads.get(group_id):
                        raise (
                            Deposed() if lead.record.term >= term else Error("it is standing down")
                        )
                    return await mirror.hold(self.folder_of(group_id), call, self.machine)
