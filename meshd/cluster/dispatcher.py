"""Clients' calls in a cluster. Each is carried out by its group's leader, wherever it comes in."""

import math
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import trio

from meshd.cluster import files
from meshd.cluster.calls import ForwardedCall
from meshd.cluster.leading.groups import ClusterGroups
from meshd.cluster.leading.leader import Leader
from meshd.cluster.leading.pipes import ask_about_pipes, ask_about_pipes_of
from meshd.cluster.logs import ClusterLogs
from meshd.cluster.membership.membership import LEASE_S
from meshd.cluster.membership.store import EtcdAway
from meshd.cluster.network.interface import Unreachable
from meshd.cluster.peers import Deposed, NotSent
from meshd.control import methods
from meshd.control.dispatch import (
    Dispatcher,
    load_request_of,
    parse,
    script_request_of,
    unloaded,
    upgraded,
)
from meshd.control.job_calls import item_file_of
from meshd.core import events
from meshd.core.cluster.state import VERSION, ClusterState, GroupRecord, HostRecord, place_ranks
from meshd.core.pipes.topology import find_misfit
from meshd.core.status import GroupStatus, MemberStatus, State
from meshd.daemon.driver import Driver
from meshd.daemon.entry import GroupEntry
from meshd.daemon.jobs import no_such_job
from meshd.daemon.registry import MAX_GROUPS, no_such_group
from meshd.daemon.replays import REPLAY, remove_replay
from meshd.daemon.storage.disk import make_output_folder
from meshd.errors import Code, Error, InputError
from meshd.program import catalog, spec
from meshd.program.manifest import Manifest, read_manifest

Result = dict[str, Any]

FAILOVER_S = 30.0  # how long a call waits for its group to have a leader
_LISTING_S = 2.0 * LEASE_S
_JOINING_S = 3.0
_RETRY_S = 0.1
_WATCH_S = 0.4
_REPEATABLE = (
    methods.Status, methods.Wait, methods.Get, methods.Peek, methods.Export,
    methods.Start, methods.Stop, methods.Resize, methods.Jobs, methods.JobStatus, methods.JobWait,
    methods.JobResults, methods.Records, methods.Stacks, methods.History,
)  # fmt: skip
_WORK = methods.Task, methods.Req, methods.Input, methods.Advance


class ClusterDispatcher(Dispatcher):
    def __init__(self, groups: ClusterGroups, logs: ClusterLogs) -> None:
        super().__init__(groups.host.daemon, groups.host.log)
        self.logs = logs
        self._groups = groups
        self._host = groups.host
        self._membership = groups.host.membership
        self._disk = groups.host.machine.disk

    def entries(self) -> list[GroupEntry]:
        dispatchers = (leader.dispatcher for leader in self._groups.leaders)
        return [entry for it in dispatchers if it for entry in it.entries()]

    async def carry_out(self, call: methods.Params, running: bool) -> Result:
        match call:
            case methods.Load():
                return await self._load(call, running)
            case methods.Exec():
                request = script_request_of(call)
                request.check()
                return await self._create_group(request.group_name, request.size, (), call, running)
            case methods.Unload(name):
                return await self._unload(name)
            case methods.Hosts():
                return {"hosts": self._hosts(await self._state())}
            case methods.Status(None):
                return {"groups": await self._statuses(await self._state())}
            case methods.Changes():
                return await super().carry_out(call, running)
            case methods.Logs(name, lines, after):
                if after is None:
                    await self.logs.catch_up()
                found, position = await self.log.read(name, lines, after)
                if name is not None and not found and name != "meshd":
                    _record(await self._state(), name)  # a misspelt name is no empty log
                return {"lines": msgspec.to_builtins(found), "next": position}
            case methods.Jobs():
                return {"jobs": await self._jobs(await self._state())}
            case _ if isinstance(call, methods.AboutAJob):
                return await self._route(await self._group_of_job(call.job), call)
            case methods.Reset() | methods.Upgrade() | methods.Rollback():
                await self._state_for_a_change()
            case methods.Resize(_, size):
                spec.check_size(size, "resize")
                await self._state_for_a_change()
        group = getattr(call, "name", None)
        if group is None:
            return await super().carry_out(call, running)
        return await self._route(group, call)

    async def _await_change(self, name: str | None) -> None:
        await trio.sleep(_WATCH_S)  # other hosts do not say when their groups change

    async def _state(self) -> ClusterState:
        with suppress(EtcdAway):
            await self._membership.refresh()
        return self._membership.state

    async def _state_for_a_change(self) -> ClusterState:
        membership = self._membership
        with trio.move_on_after(_JOINING_S):
            while membership.trouble:  # it may just have started, or etcd just have come back
                await trio.sleep(_RETRY_S)
        try:
            if not (state := await membership.refresh()).has(membership.me.holder):
                raise EtcdAway(membership.trouble or "this host's lease has run out")
        except EtcdAway as error:
            raise Error(f"nothing can be changed just now: {error}") from None
        return state

    # What concerns the whole cluster.

    def _hosts(self, state: ClusterState) -> list[Result]:
        busy, me = state.members_by_host, self._membership.me
        return [
            {
                "name": name,
                "address": host.address,
                "members": busy[name],
                "numpy": host.build.numpy,
                "differs": host.differences(me) + host.other_libraries(me),
            }
            for name, host in sorted(state.hosts.items())
        ]

    async def _statuses(self, state: ClusterState) -> list[Result]:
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
            for record in state.groups.values():
                nursery.start_soon(ask, record)
        return [found[name] for name in sorted(found)]

    async def _jobs(self, state: ClusterState) -> list[Result]:
        """Of the groups whose leaders are in reach."""
        found: dict[str, list[Result]] = {}

        async def ask(name: str) -> None:
            with trio.move_on_after(_LISTING_S), suppress(Error):
                found[name] = (await self._route(name, methods.Jobs()))["jobs"]

        async with trio.open_nursery() as nursery:
            for name in state.groups:
                nursery.start_soon(ask, name)
        return [job for name in sorted(found) for job in found[name]]

    async def _group_of_job(self, job: str) -> str:
        def owner_in(state: ClusterState) -> str | None:
            records = state.groups.values()
            return next((it.name for it in records if job.startswith(f"{it.job_id_prefix}.")), None)

        if not (name := owner_in(self._membership.state) or owner_in(await self._state())):
            raise no_such_job(job)
        return name

    async def _load(self, call: methods.Load, running: bool) -> Result:
        spec.check(request := load_request_of(call))
        manifest = read_manifest(catalog.find(request.program, request.cwd, self.daemon.programs))
        if manifest.has_pipes:
            await self._check_pipes(request.name or manifest.name, manifest)
        name = request.name or manifest.name
        return await self._create_group(name, request.size, manifest.reads, call, running)

    async def _check_pipes(self, name: str, manifest: Manifest) -> None:
        others = {it: facts.manifest for it, facts in (await ask_about_pipes(self._host)).items()}
        if reason := find_misfit(name, others | {name: manifest}):
            raise InputError(reason)

    async def _create_group(
        self, name: str, size: int, reads: Sequence[str], call: methods.Params, running: bool
    ) -> Result:
        """Make a record for a new group, and have its daemon carry out the call that loads it."""
        state = await self._state_for_a_change()
        if len(state.groups) >= MAX_GROUPS:
            raise Error(f"the cluster holds {MAX_GROUPS} groups; unload one", Code.BUSY)
        record = self._first_record(state, name, size)
        leader = await self._groups.create_group(record)
        warnings = list(_differences(state, self._membership.me, record))
        try:
            for warning in warnings:
                self.log.log(record.name, warning)
            await self._groups.readings.fetch(reads)
            await leader.opened.wait()
            with leader.serving() as dispatcher:
                status = await dispatcher.carry_out(call, running)
        except Exception:
            leader.check_for_group()
            with trio.move_on_after(LEASE_S):  # so that the name is free when the client hears
                await leader.ended.wait()
            raise
        return _with_record(status, leader.record) | ({"warnings": warnings} if warnings else {})

    def _first_record(self, state: ClusterState, name: str, size: int) -> GroupRecord:
        me = self._membership.me
        others = [host for host in state.fit_for(me.build) if host != self._host.name]
        return GroupRecord(
            name=name,
            id=self._host.new_id(),
            term=1,
            leader=me.holder,
            deputy=state.hosts[others[0]].holder if others else None,
            placement=place_ranks([None] * size, self._host.name, others),
            build=me.build,
            version=VERSION,
        )

    async def _unload(self, name: str) -> Result:
        record = self._membership.state.groups.get(name)
        facts = record and await ask_about_pipes_of(self._host, record)
        while True:
            state = await self._state_for_a_change()
            _record(state, name)
            leader = self._groups.leader_of(name)
            if await self._membership.change(state, name, None):
                break
        if leader:
            await leader.ended.wait()
        return unloaded(name, facts.waiting_records if facts else 0)

    # What concerns one group.

    async def _route(self, name: str, call: methods.Params) -> Result:
        membership, waiting_since_s = self._membership, math.inf
        await membership.refresh_if_in_doubt()
        while True:
            state = membership.state if name in membership.state.groups else await self._state()
            record, asked_s = _record(state, name), trio.current_time()
            try:
                if record.leader.name == self._host.name:
                    return await self._perform_here(name, call)
                return await self._forward(record, call)
            except (Deposed, Unreachable) as error:
                if not isinstance(error, (Deposed, NotSent)) and not isinstance(call, _REPEATABLE):
                    _record(await self._state(), name)
                    raise Error(f"{error}, so the call may or may not have taken effect") from None
                now_s = trio.current_time()
                waiting_since_s = (
                    now_s if now_s - asked_s > FAILOVER_S else min(waiting_since_s, now_s)
                )
                if now_s > waiting_since_s + FAILOVER_S:
                    raise Error(_leaderless(record, membership.trouble)) from None
            await membership.changed(_RETRY_S)

    async def _forward(self, record: GroupRecord, call: methods.Params) -> Result:
        """Folders are the client's host's, so programs and items go there, and exports back."""
        offload, program = self._disk.offload, None
        if isinstance(call, methods.Upgrade) and call.program:
            source = catalog.find(call.program, Path(call.cwd or "."), self.daemon.programs)
            program = await offload(partial(files.pack_program, source))
            call = methods.Upgrade(call.name, str(source))
        elif isinstance(call, methods.Export):
            call = methods.Export(call.name, str(Path(call.cwd or ".", call.dir).absolute()))
            await offload(partial(make_output_folder, Path(call.dir)))
        elif isinstance(call, methods.JobSubmit) and (path := item_file_of(call)):
            lines = await offload(partial(files.pack_items, path))
            call = msgspec.structs.replace(call, items={"lines": lines})
        method, params = methods.name_of(type(call)), msgspec.structs.asdict(call)
        forwarded = ForwardedCall(record.name, method, params, program)
        result: Result = await self._host.peers.call(record.leader.name, forwarded)
        if isinstance(call, methods.Export):
            await offload(partial(remove_replay, Path(call.dir, REPLAY)))  # an earlier run's
            await offload(partial(files.unpack, Path(call.dir), result.pop("files"), self._disk))
        return result

    async def answer(self, forwarded: ForwardedCall) -> Result:
        await self._membership.refresh_if_in_doubt()
        name, call = forwarded.group, parse(forwarded.method, [forwarded.params])
        if isinstance(call, methods.Export):
            with tempfile.TemporaryDirectory() as folder:
                await self._perform_here(name, methods.Export(call.name, folder))
                packed = await self._disk.offload(partial(files.pack_export, Path(folder)))
            return {"dir": call.dir, "files": packed}
        if isinstance(call, methods.Upgrade) and forwarded.program is not None:
            leader = await self._leader(name)
            with tempfile.TemporaryDirectory() as copy, leader.serving() as dispatcher:
                unpack = partial(files.unpack, Path(copy), forwarded.program, self._disk)
                await self._disk.offload(unpack)
                outcome = await dispatcher.daemon.upgrade(call.name, copy, Path(), call.program)
            return _with_record(upgraded(*outcome), leader.record)
        result = await self._perform_here(name, call)
        return {key: b"".join(it) if isinstance(it, deque) else it for key, it in result.items()}

    async def _leader(self, name: str) -> Leader:
        if self._groups.draining or not (leader := self._groups.leader_of(name)):
            raise Deposed(f"host {self._host.name} does not lead {name}")
        await leader.opened.wait()
        return leader

    async def _perform_here(self, name: str, call: methods.Params) -> Result:
        leader = await self._leader(name)
        with leader.serving() as dispatcher:
            if isinstance(call, _WORK):
                await leader.fetch_readings()
                await self._confirm_if_in_doubt(dispatcher.daemon.driver(name))
            async with (
                leader.resizing(call.n) if isinstance(call, methods.Resize) else nullcontext()
            ):
                result = await dispatcher.carry_out(call, True)
            if isinstance(call, methods.Start | methods.Stop):  # even if it changed nothing here
                await self._confirm_if_in_doubt(dispatcher.daemon.driver(name))
        return _with_record(result, leader.record) if "recoveries" in result else result

    async def _confirm_if_in_doubt(self, driver: Driver) -> None:
        if self._membership.in_doubt:  # a deputy that has taken over will say so
            await driver.ask(events.Confirm)


def _differences(state: ClusterState, me: HostRecord, record: GroupRecord) -> Iterator[str]:
    for name, host in sorted(state.hosts.items()):
        if found := host.differences(me):
            yield f"host {name} gets no rank, since its bits could differ: {'; '.join(found)}"
        elif name in record.placement and (found := host.other_libraries(me)):
            yield f"on host {name}, {'; '.join(found)}; a program that uses that may get other bits"


def _with_record(status: Result, record: GroupRecord) -> Result:
    return status | {
        "recoveries": status["recoveries"] + record.term - 1,
        "leader": record.leader.name,
        "deputy": record.deputy and record.deputy.name,
    }


def _record(state: ClusterState, name: str) -> GroupRecord:
    if name not in state.groups:
        raise no_such_group(name, state.groups)
    return state.groups[name]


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
        committed_step=None, digest=None, link="relay", recoveries=0, error=None,
        last_fault=_leaderless(record), checkpoint_error=None, waiting_for=[], waited_s=0.0,
        published=0, missed=0, metrics={}, fields={}, members=members,
    )  # fmt: skip
    return _with_record(msgspec.to_builtins(status), record)
