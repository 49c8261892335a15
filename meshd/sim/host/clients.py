"""What the simulated daemon's users do: see the group through, and get in its way."""

from contextlib import suppress
from typing import Any, cast

import trio
from msgspec.structs import replace

from meshd.control import methods
from meshd.control.dispatch import Dispatcher
from meshd.core.events import Milestone
from meshd.core.status import State
from meshd.daemon.log import Log
from meshd.daemon.service import Daemon
from meshd.daemon.storage.images import KeptImage
from meshd.errors import Code, Error
from meshd.mailbox.tickets import OP_RECORDS, OP_TASK
from meshd.program.kinds import ProgramKind
from meshd.program.manifest import Policy
from meshd.program.spec import Spec
from meshd.sim.host.job_client import see_job_through
from meshd.sim.host.machine import SimulatedMachine
from meshd.sim.host.neighbours import Neighbours
from meshd.sim.plan import FaultKind, PlannedFault
from meshd.sim.record import Applied, History
from meshd.sim.world.world import World

LOST_VIEW = "an upgrade to the same code lost the view"
_RETRY_S = 0.05


class Clients:
    """Of one life of the daemon. What it says once it is dead, nobody hears."""

    def __init__(
        self, world: World, machine: SimulatedMachine, spec: Spec, daemon: Daemon,
        neighbours: Neighbours, requests: trio.Nursery,
    ) -> None:  # fmt: skip
        self._world = world
        self._machine = machine
        self._spec = spec
        self._name = spec.name
        self._daemon = daemon
        self._neighbours = neighbours
        self._requests = requests
        world.run_request = lambda fault: requests.start_soon(self._run_request, fault)

    def _image(self) -> KeptImage:
        """The daemon only keeps an image, and runs nothing from it. So it gets an empty one."""
        images = self._daemon.registry.home.images
        folder = images.path / f"image{len(self._world.record.fired)}"
        if self._world.plan.durable:
            folder.mkdir(exist_ok=True)
        return KeptImage(replace(self._spec, image=str(folder)), images)

    async def _load(self) -> None:
        if self._name in self._daemon.registry.entries:
            await self._daemon.set_running(self._name, True)
        else:
            await self._daemon.registry.load(self._image(), running=True)

    async def follow(self, script: History) -> None:
        """Run exactly these tasks at exactly these steps."""
        daemon, name, step = self._daemon, self._name, 0
        await self._load()
        if (subject := self._world.subject).kind is ProgramKind.JOB:
            return await self._run_job()
        if subject.kind is ProgramKind.TASK:
            return await self._send_tasks(patient=False)
        for task in script:
            with suppress(Error):  # it may have finished early, or refuse the task
                if task.step > step:
                    await daemon.advance(name, task.step - step)
                step = task.step
                if task.op == OP_RECORDS:
                    await self._have_consumed(task.arg)
                else:
                    await daemon.task(name, task.op, task.arg, task.data)
        with suppress(Error):
            if subject.has_step and subject.steps > step:
                await daemon.advance(name, subject.steps - step)
        await self._stop_and_conclude()

    async def _have_consumed(self, number: int) -> None:
        self._neighbours.offer(number)
        while self._state is not State.DONE:
            driver = self._daemon.driver(self._name)
            if not (inbox := driver.group.pipes.inbox) or inbox.consumed >= number:
                return
            await driver.changed.wait()

    async def _run_job(self) -> None:
        dispatcher = Dispatcher(self._daemon, cast(Log, self._machine))

        async def call(params: methods.Params) -> dict[str, Any] | None:
            with suppress(Error):
                result = await dispatcher.carry_out(params, True)
                return result if self._machine.life.alive else None
            return None

        await see_job_through(self._world, call)
        await self._stop_and_conclude()

    async def _stop_and_conclude(self) -> None:
        while self._requests.child_tasks:
            await trio.sleep(_RETRY_S)
        await self._daemon.set_running(self._name, False)
        await self._daemon.driver(self._name).reach(Milestone.FRESH)
        # An upgrade may still come, during the stop's commit, and bring another driver.
        while not (driver := self._daemon.driver(self._name)).group.pipes.is_drained:
            await driver.changed.wait()
        self._conclude()

    async def see_through(self) -> None:
        await self._load()
        self._neighbours.offer((subject := self._world.subject).steps)
        if subject.kind is ProgramKind.JOB:
            await self._run_job()
        elif subject.kind is ProgramKind.TASK:
            await self._send_tasks(patient=True)
        elif subject.kind is ProgramKind.CONSUMER:
            await self._have_consumed(subject.steps)
            await self._stop_and_conclude()
        while self._world.subject.has_step:
            await self._finish()
            if not self._requests.child_tasks and self._state is State.DONE:
                return self._conclude()
            await trio.sleep(_RETRY_S)

    @property
    def _state(self) -> State:
        return self._daemon.driver(self._name).group.state

    async def _finish(self) -> None:
        if self._spec.manifest.policy is Policy.ON_DEMAND:
            with suppress(Error):  # it was stopped, or is done
                await self._daemon.advance(self._name, self._world.subject.steps)
        else:
            await self._daemon.wait(self._name)

    async def _send_tasks(self, *, patient: bool) -> None:
        world = self._world
        while world.step < world.subject.steps and self._state is not State.DONE:
            try:
                await self._daemon.task(self._name, OP_TASK, world.step)
            except Error as error:
                if error.code is not Code.INVALID:  # which is the program's own refusal
                    if not patient:
                        raise
                    await trio.sleep(_RETRY_S)
                    continue
            world.step += 1
        await self._stop_and_conclude()

    def _conclude(self) -> None:
        if self._machine.life.alive:
            self._world.conclude(self._daemon.driver(self._name).group)

    async def _run_request(self, fault: PlannedFault) -> None:
        daemon, name = self._daemon, self._name
        with suppress(Error):  # a refusal promises nothing
            if fault.kind is FaultKind.TASK:
                task = Applied(0, fault.op, fault.arg)
                done = await daemon.task(name, task.op, task.arg, task.data)
                if self._machine.life.alive and self._world.subject.has_commits:
                    answer = done.result if done.response is None else done.response
                    self._world.record.acknowledged.append((task._replace(step=done.step), answer))
            elif fault.kind is FaultKind.STOP:
                await daemon.set_running(name, False)
                await trio.sleep(fault.lasts_s)
                await daemon.set_running(name, True)
            elif not await daemon.registry.upgrade(daemon.registry.entry(name), self._image()):
                self._machine.failed(name, Error(LOST_VIEW))
