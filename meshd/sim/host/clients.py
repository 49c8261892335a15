"""What the simulated daemon's users do: see the group through, and get in its way."""

from contextlib import suppress

import trio
from msgspec.structs import replace

from meshd.core.events import Milestone
from meshd.core.status import State
from meshd.daemon.service import Daemon
from meshd.daemon.storage.images import KeptImage
from meshd.errors import Code, Error
from meshd.mailbox.tickets import OP_TASK
from meshd.program.manifest import Policy
from meshd.program.spec import Spec
from meshd.sim.host.machine import SimulatedMachine
from meshd.sim.plan import FaultKind, PlannedFault
from meshd.sim.record import Applied, History
from meshd.sim.world.world import World

LOST_VIEW = "an upgrade to the same code lost the view"
_RETRY_S = 0.05


class Clients:
    """Of one life of the daemon. What it says once it is dead, nobody hears."""

    def __init__(
        self, world: World, machine: SimulatedMachine, spec: Spec, daemon: Daemon,
        requests: trio.Nursery,
    ) -> None:  # fmt: skip
        self._world = world
        self._machine = machine
        self._spec = spec
        self._name = spec.name
        self._daemon = daemon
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
        if not self._world.subject.has_step:
            return await self._send_tasks(patient=False)
        for task in (*script, Applied(self._world.subject.steps, OP_TASK, 0)):
            with suppress(Error):  # it may have finished early, or refuse the task
                if task.step > step:
                    await daemon.advance(name, task.step - step)
                step = task.step
                if task.op != OP_TASK:
                    await daemon.task(name, task.op, task.arg, task.data)
        await daemon.set_running(name, False)
        await daemon.driver(name).reach(Milestone.FRESH)
        self._conclude()

    async def see_through(self) -> None:
        await self._load()
        if not self._world.subject.has_step:
            await self._send_tasks(patient=True)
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
        while self._requests.child_tasks:
            await trio.sleep(_RETRY_S)
        await self._daemon.set_running(self._name, False)
        self._conclude()

    def _conclude(self) -> None:
        if self._machine.life.alive:
            self._world.conclude(self._daemon.driver(self._name).group)

    async def _run_request(self, fault: PlannedFault) -> None:
        daemon, name = self._daemon, self._name
        with suppress(Error):  # a refusal promises nothing
            if fault.kind is FaultKind.TASK:
                task = Applied(0, fault.op, fault.arg)
                done = await daemon.task(name, task.op, task.arg, task.data)
                if self._machine.life.alive and self._world.subject.has_step:
                    answer = done.result if done.response is None else done.response
                    self._world.record.acknowledged.append((task._replace(step=done.step), answer))
            elif fault.kind is FaultKind.STOP:
                await daemon.set_running(name, False)
                await trio.sleep(fault.lasts_s)
                await daemon.set_running(name, True)
            elif not await daemon.registry.upgrade(daemon.registry.entry(name), self._image()):
                self._machine.failed(name, Error(LOST_VIEW))
