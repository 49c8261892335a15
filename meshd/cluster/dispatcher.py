"""Clients' calls in a cluster. Each is carried out by its group's leader, wherever it comes in."""

import math
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import trio

from meshd.cluster import files, messages
from meshd.cluster.directory import LEASE_S
from meshd.cluster.lead import Lead
from meshd.cluster.network import Unreachable
from meshd.cluster.peers import Deposed, NotSent
from meshd.cluster.records import VERSION, ClusterState, GroupRecord, place
from meshd.cluster.store import EtcdAway
from meshd.control import methods
from meshd.control.dispatch import Dispatcher, load_request_of, parse, upgraded
from meshd.core.status import GroupStatus, MemberStatus, State
from meshd.daemon.disk import make_folder
from meshd.daemon.roster import MAX_GROUPS, Seat, name_taken, no_such_group
from meshd.daemon.service import Daemon
from meshd.errors import Code, Error
from meshd.program import catalog, spec
from meshd.program.manifest import read_manifest

if TYPE_CHECKING:
    from meshd.cluster.cluster import Cluster

Result = dict[str, Any]

FAILOVER_S = 30.0  # how long a call waits for its group to have a leader
_LISTING_S = 2.0 * LEASE_S
_JOINING_S = 3.0
_RETRY_S = 0.1
_REPEATABLE = (
    methods.Status, methods.Wait, methods.Get, methods.Peek, methods.Logs, methods.Export,
    methods.Start, methods.Stop,
)  # fmt: skip


class ClusterDispatcher(Dispatcher):
    def __init__(self, cluster: "Cluster", daemon: Daemon) -> None:
        super().__init__(daemon, cluster.log)
        self._cluster = cluster
        self._directory = cluster.directory

    def seats(self) -> list[Seat]:
        leads = self._cluster.leads.values()
        return [seat for lead in leads if lead.dispatcher for seat in lead.dispatcher.seats()]

    async def carry_out(self, call: methods.Params, running: bool) -> Result:
        match call:
            case methods.Load():
                return await self._load(call, running)
            case methods.Unload(name):
                return await self._unload(name)
            case methods.Hosts():
                return {"hosts": self._hosts(await self._census())}
            case methods.Status(None):
                return {"groups": await self._statuses(await self._census())}
            case methods.Reset() | methods.Upgrade() | methods.Rollback():
                await self._census_for_a_change()
        group = getattr(call, "name", None)
        if group is None or (isinstance(call, methods.Logs) and group == "meshd"):
            return await super().carry_out(call, running)
        return await self._route(group, call)

    async def _census(self) -> ClusterState:
        with suppress(EtcdAway):
            await self._directory.refresh()
        return self._directory.census

    async def _census_for_a_change(self) -> ClusterState:
        directory = self._directory
        with trio.move_on_after(_JOINING_S):
            while directory.trouble:  # it may just have started, or etcd just have come back
                await trio.sleep(_RETRY_S)
        try:
            if not (census := await directory.refresh()).has(directory.me.holder):
                raise EtcdAway(directory.trouble or "this host's lease has run out")
        except EtcdAway as error:
            raise Error(f"nothing can be changed just now: {error}") from None
        return census

    # What concerns the whole cluster.

    def _hosts(self, census: ClusterState) -> list[Result]:
        busy, own = census.members_by_host(), self._directory.me.build
        return [
            {
                "name": name,
                "address": host.address,
                "members": busy[name],
                "numpy": host.build.numpy,
                "differs": host.build.differences(own),
            }
            for name, host in sorted(census.hosts.items())
        ]

    async def _statuses(self, census: ClusterState) -> list[Result]:
        found: dict[str, Result] = {}

        async def ask(record: GroupRecord) -> None:
            found[record.name] = _absent(record)
            with trio.move_on_after(_LISTING_S):
                try:
                    found[record.name] = await self._route(record.name, methods.Status(record.name))
                except Error as error:
                    if error.code is Code.NOT_FOUND:
                        del found[record.name]

        async with trio.open_nursery() as nursery:
            for record in census.groups.values():
                nursery.start_soon(ask, record)
        return [found[name] for name in sorted(found)]

    async def _load(self, call: methods.Load, running: bool) -> Result:
        cluster, me = self._cluster, self._directory.me
        spec.check(request := load_request_of(call))
        source = catalog.find(request.program, request.cwd, cluster.programs)
        manifest = read_manifest(source)
        name = request.name or manifest.name
        async with cluster.founding:
            census = await self._census_for_a_change()
            if len(census.groups) >= MAX_GROUPS:
                raise Error(f"the cluster holds {MAX_GROUPS} groups; unload one", Code.BUSY)
            others = [host for host in census.fit_for(me.build) if host != cluster.name]
            record = GroupRecord(
                name=name, id=cluster.new_id(), term=1, leader=me.holder,
                deputy=census.hosts[others[0]].holder if others else None,
                placement=place([None] * request.size, cluster.name, others), build=me.build,
                version=VERSION,
            )  # fmt: skip
            if name in census.groups or not await self._directory.change(census, name, record):
                raise name_taken(name)
            lead = await cluster.start_lead(record, loading=True)
        warnings = [
            f"host {host['name']} gets no rank, since its bits could differ: "
            + "; ".join(host["differs"])
            for host in self._hosts(census)
            if host["differs"]
        ]
        try:
            for warning in warnings:
                self.log.log(name, warning)
            await cluster.readings.fetch(manifest.reads)
            await lead.opened.wait()
            with lead.serving() as dispatcher:
                status = await dispatcher.carry_out(call, running)
        except Error:
            lead.loaded()
            with trio.move_on_after(LEASE_S):  # so that the name is free when the client hears
                await lead.ended.wait()
            raise
        finally:
            lead.loaded()
        return _with_record(status, lead.record) | ({"warnings": warnings} if warnings else {})

    async def _unload(self, name: str) -> Result:
        while True:
            census = await self._census_for_a_change()
            lead = self._cluster.leads.get(_record(census, name).id)
            if await self._directory.change(census, name, None):
                break
        if lead:
            await lead.ended.wait()
        return {"name": name}

    # What concerns one group.

    async def _route(self, name: str, call: methods.Params) -> Result:
        directory, waiting_since_s = self._directory, math.inf
        await directory.refresh_if_in_doubt()
        while True:
            census = directory.census if name in directory.census.groups else await self._census()
            record, asked_s = _record(census, name), trio.current_time()
            try:
                if record.leader.name == self._cluster.name:
                    return await self._perform_here(name, call)
                return await self._forward(record, call)
            except (Deposed, Unreachable) as error:
                if not isinstance(error, (Deposed, NotSent)) and not isinstance(call, _REPEATABLE):
                    _record(await self._census(), name)
                    raise Error(f"{error}, so the call may or may not have taken effect") from None
                now_s = trio.current_time()
                waiting_since_s = (
                    now_s if now_s - asked_s > FAILOVER_S else min(waiting_since_s, now_s)
                )
                if now_s > waiting_since_s + FAILOVER_S:
                    raise Error(_leaderless(record, directory.trouble)) from None
            await directory.changed(_RETRY_S)

    async def _forward(self, record: GroupRecord, call: methods.Params) -> Result:
        """Folders are the client's host's, so a program travels there, and an export back."""
        cluster, program = self._cluster, None
        if isinstance(call, methods.Upgrade) and call.program:
            source = catalog.find(call.program, Path(call.cwd or "."), cluster.programs)
            program = await cluster.machine.offload(partial(files.pack_program, source))
            call = methods.Upgrade(call.name, str(source))
        elif isinstance(call, methods.Export):
            call = methods.Export(call.name, str(Path(call.cwd or ".", call.dir).absolute()))
            make_folder(Path(call.dir))
        method, params = type(call).__name__.lower(), msgspec.structs.asdict(call)
        ask = messages.Ask(record.name, method, params, program)
        result: Result = await cluster.peers.call(record.leader.name, ask)
        if isinstance(call, methods.Export):
            arrived = result.pop("files")
            await cluster.machine.offload(
                partial(files.unpack, Path(call.dir), arrived, cluster.machine)
            )
        return result

    async def answer(self, ask: messages.Ask) -> Result:
        """A call that another host has forwarded."""
        await self._directory.refresh_if_in_doubt()
        call, machine = parse(ask.method, [ask.params]), self._cluster.machine
        if isinstance(call, methods.Export):
            with tempfile.TemporaryDirectory() as folder:
                await self._perform_here(ask.group, methods.Export(call.name, folder))
                packed = await machine.offload(partial(files.pack_export, Path(folder)))
            return {"dir": call.dir, "files": packed}
        if isinstance(call, methods.Upgrade) and ask.program is not None:
            lead = await self._lead(ask.group)
            with tempfile.TemporaryDirectory() as copy, lead.serving() as dispatcher:
                await machine.offload(partial(files.unpack, Path(copy), ask.program, machine))
                status = upgraded(
                    *await dispatcher.daemon.upgrade(call.name, copy, Path(), call.program)
                )
            return self.log_outcome(call, _with_record(status, lead.record))
        return self.log_outcome(call, await self._perform_here(ask.group, call))

    async def _lead(self, name: str) -> Lead:
        if self._cluster.parting or not (lead := self._cluster.lead_of(name)):
            raise Deposed(f"host {self._cluster.name} does not lead {name}")
        await lead.opened.wait()
        return lead

    async def _perform_here(self, name: str, call: methods.Params) -> Result:
        lead = await self._lead(name)
        with lead.serving() as dispatcher:
            if isinstance(call, methods.Task | methods.Req | methods.Input | methods.Advance):
                await self._cluster.readings.fetch(lead.reads)
                if self._directory.in_doubt:  # a deputy that has taken over will say so
                    await dispatcher.daemon.roster.persist()
            result = await dispatcher.carry_out(call, True)
            if isinstance(call, methods.Get):  # what a client has seen, no takeover may undo
                await dispatcher.daemon.roster.persist()
        return _with_record(result, lead.record) if "recoveries" in result else result


def _with_record(status: Result, record: GroupRecord) -> Result:
    return status | {
        "recoveries": status["recoveries"] + record.term - 1,
        "leader": record.leader.name,
        "deputy": record.deputy and record.deputy.name,
    }


def _record(census: ClusterState, name: str) -> GroupRecord:
    if name not in census.groups:
        raise no_such_group(name, census.groups)
    return census.groups[name]


def _leaderless(record: GroupRecord, trouble: str | None = None) -> str:
    holders = " or ".join(holder.name for holder in (record.leader, record.deputy) if holder)
    remedy = trouble or (
        f"bring back host {holders} with its --state, numpy {record.build.numpy} and the same CPU "
        "features, or unload the group"
    )
    return f"{record.name} has no leader in reach; {remedy}"


def _absent(record: GroupRecord) -> Result:
    members = [
        MemberStatus(rank, host, None, 0, None, None, {}, 0.0)
        for rank, host in enumerate(record.placement)
    ]
    status = GroupStatus(
        name=record.name, program="", state=State.RECOVERING, step=0, steps=None,
        committed_step=None, link="relay", recoveries=0, error=None,
        last_fault=_leaderless(record), checkpoint_error=None, waiting_for=[], waited_s=0.0,
        published=0, missed=0, metrics={}, fields={}, members=members,
    )  # fmt: skip
    return _with_record(msgspec.to_builtins(status), record)
