"""A simulated cluster: a real daemon on each host, and clients that go through any of them."""

import itertools
from contextlib import suppress
from typing import Any, cast

import trio

from meshd.cluster.host import ClusterHost, Site, open_host
from meshd.control import methods
from meshd.core.cluster.state import PROTOCOL, VERSION, Build, HostId, HostRecord
from meshd.core.group import Group
from meshd.core.status import State
from meshd.daemon.log import Log
from meshd.daemon.service import Options, open_daemon
from meshd.errors import Error
from meshd.mailbox.tickets import OP_INPUT, OP_REQUEST
from meshd.program.kinds import ProgramKind
from meshd.program.manifest import Policy
from meshd.program.spec import Spec
from meshd.sim.cluster.etcd import ModelEtcd, SimulatedStore
from meshd.sim.cluster.network import SimulatedNetwork, Switch
from meshd.sim.host.clients import LOST_VIEW
from meshd.sim.host.job_client import see_job_through
from meshd.sim.host.machine import SimulatedMachine
from meshd.sim.plan import FaultKind, PlannedFault
from meshd.sim.record import Applied, Sign
from meshd.sim.world.world import World

_LOOK_S = 0.1


class SimulatedCluster:
    def __init__(self, world: World, spec: Spec) -> None:
        self._world = world
        self._spec = spec
        self._switch, self._etcd = Switch(world), ModelEtcd()
        self._names = [f"host{number}" for number in range(world.subject.hosts)]
        self._up: dict[str, ClusterHost] = {}
        self._down_for_s: dict[str, float] = {}
        self._turns = itertools.count()
        self._requests = 0
        world.upset_host = self._upset

    async def run(self) -> None:
        world = self._world
        async with trio.open_nursery() as nursery:
            world.run_request = lambda fault: nursery.start_soon(self._run_request, fault)
            nursery.start_soon(self._etcd.expire_leases)
            for name in self._names:
                nursery.start_soon(self._live, name)
            nursery.start_soon(self._see_through)
            while not world.over:
                await trio.sleep(_LOOK_S)
            nursery.cancel_scope.cancel()

    async def _live(self, name: str) -> None:
        """A host that is killed comes back after a while, with its disk."""
        me = HostRecord(HostId(name, name), name, Build("", ()), VERSION, PROTOCOL)
        store = SimulatedStore(self._etcd, self._switch, name)
        for life in itertools.count():
            machine = SimulatedMachine(self._world, name)
            machine.path.mkdir(exist_ok=True)
            network = SimulatedNetwork(self._switch, name)
            site = Site(me, f"{name}.{life}", machine, store, network, machine)
            with machine.powered():
                async with (
                    open_daemon(machine, Options(machine=machine, home=machine)) as daemon,
                    open_host(site, daemon, cast(Log, machine)) as self._up[name],
                ):
                    await trio.sleep_forever()
            self._up.pop(name, None)
            await trio.sleep(self._down_for_s.get(name, _LOOK_S))

    def _upset(self, fault: PlannedFault, host: str) -> None:
        if fault.kind is FaultKind.HOST_KILL:
            self._down_for_s[host] = fault.lasts_s
            self._up.pop(host, None)
            self._switch.reset(host)
            self._world.kill_daemon(host)
        elif fault.kind is FaultKind.PARTITION:
            self._switch.cut_off(host, fault.lasts_s)
        elif fault.kind is FaultKind.LOST_CONNECTION:
            self._switch.reset(host)
        else:
            self._etcd.away_until_s = self._world.timeline.now_s + fault.lasts_s

    # Clients.

    async def _call(self, call: methods.Params) -> dict[str, Any] | None:
        """Through the next host that is up. None if it is refused, or the host dies."""
        result: dict[str, Any] | None = None
        done = trio.Event()

        async def perform() -> None:
            nonlocal result
            try:
                with suppress(Error):
                    answer = await host.dispatcher.carry_out(call, True)
                    result = answer if host in self._up.values() else None
            finally:
                done.set()

        if self._up:
            host = self._up[sorted(self._up)[next(self._turns) % len(self._up)]]
            host.nursery.start_soon(perform)
            await done.wait()
        return result

    def _group(self) -> Group | None:
        """As its rightful leader has it."""
        for host in self._up.values():
            current = host.membership.state.revision == self._etcd.revision
            if current and (leader := host.groups.leader_of(self._spec.name)) and leader.dispatcher:
                return next((entry.driver.group for entry in leader.dispatcher.entries()), None)
        return None

    async def _see_through(self) -> None:
        spec, world = self._spec, self._world
        load = methods.Load(spec.image, spec.size, spec.steps, spec.name)
        while not await self._call(load) and not self._group():
            await trio.sleep(_LOOK_S)
        if is_job := world.subject.kind is ProgramKind.JOB:
            await self._run_job(load)
        while True:
            if (group := self._group()) and not self._requests:
                if group.state is State.DONE or (is_job and group.state is State.STOPPED):
                    return world.conclude(group)
                if is_job:
                    await self._call(methods.Stop(spec.name))
                elif not group.running:
                    await self._call(methods.Start(spec.name))
                elif spec.manifest.policy is Policy.ON_DEMAND:
                    await self._call(methods.Advance(spec.name, world.subject.steps))
            elif not self._is_recorded:
                await self._call(load)  # its first load was cut short
            await trio.sleep(_LOOK_S)

    @property
    def _is_recorded(self) -> bool:
        return any(key.endswith(f"/groups/{self._spec.name}") for key in self._etcd.values)

    async def _run_job(self, load: methods.Load) -> None:
        async def call(params: methods.Params) -> dict[str, Any] | None:
            if not self._is_recorded:
                await self._call(load)
            elif (group := self._group()) and not group.running and not self._requests:
                await self._call(methods.Start(self._spec.name))
            return await self._call(params)

        await see_job_through(self._world, call)

    async def _run_request(self, fault: PlannedFault) -> None:
        name, task = self._spec.name, Applied(0, fault.op, fault.arg)
        self._requests += 1
        if fault.kind is FaultKind.STOP:
            await self._call(methods.Stop(name))
            await trio.sleep(fault.lasts_s)
        elif fault.kind is FaultKind.UPGRADE:
            done = await self._call(methods.Upgrade(name, self._spec.image))
            if done and done["view"] != "kept" and self._world.subject.has_commits:
                self._world.end(Sign.FAILED, LOST_VIEW)
        else:
            kinds = {OP_REQUEST: methods.Req, OP_INPUT: methods.Input}
            call = kinds[task.op](name, task.data) if task.data else methods.Task(name, *task[1:])
            if done := await self._call(call):
                answer = next(done[key] for key in ("result", "response", "bytes") if key in done)
                self._world.record.acknowledged.append((task._replace(step=done["step"]), answer))
        self._requests -= 1
