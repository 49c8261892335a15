"""The real worker's epoch, on simulated hardware and under observation."""

import os
from bdb import BdbQuit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray

from meshd import native
from meshd.mailbox.gauges import STEP
from meshd.mailbox.tickets import OP_INPUT, OP_RECORDS, OP_REQUEST, TicketStatus
from meshd.mailbox.view import Array
from meshd.program.base import Program
from meshd.program.context import MemberState
from meshd.program.pushes import Pushes
from meshd.relay.exchange import Exchange
from meshd.relay.wire import Wiring
from meshd.sim.host.fingerprints import fingerprints
from meshd.sim.host.hardware import SimulatedExchange, SimulatedRing
from meshd.sim.host.lines import connect
from meshd.sim.host.links import SimulatedLinks
from meshd.sim.host.process import Gone, Overrun, SimulatedProcess
from meshd.sim.plan import Point
from meshd.sim.record import Applied, Capture, Digests, History, Moment, Sign
from meshd.sim.world.checks import MOMENT_COUNTER
from meshd.worker import messages
from meshd.worker.awaiting import Work
from meshd.worker.device import INITS, Device
from meshd.worker.items import ItemRunner
from meshd.worker.session import Owner, WorkerSession


class SimulatedSession(WorkerSession):
    _PASSES_THROUGH = (*WorkerSession._PASSES_THROUGH, Gone, Overrun, KeyboardInterrupt)
    _device: Device

    def __init__(
        self, process: SimulatedProcess, links_by_page: dict[int, SimulatedLinks], owner: Owner,
        assignment: messages.Assignment, fds: list[int],
    ) -> None:  # fmt: skip
        self._process = process
        self._world = world = process.world
        self._history: History = ()
        self._relaunched = assignment.restore is not None
        self._stepped_at_s: float | None = None
        # The links follow the control block, the view, the eventfd and, for a restore, the store.
        first_page = fds[4 if assignment.restore else 3]
        self._links = process.links = links_by_page[os.fstat(first_page).st_ino]
        process.rank, process.traps = assignment.rank, world.traps[assignment.rank]
        process.on_send = self._sending
        # Whatever the daemon has been told of images and steps, the program gets the user's.
        spec = replace(world.subject.spec, link=assignment.spec.link)
        super().__init__(owner, replace(assignment, spec=spec), fds)

    def serve(self) -> None:
        process = self._process
        process.reach(Point.LAUNCH)
        if trace := self._world.trace:
            trace.mark(process, "launch", epoch=self._assignment.epoch)
        try:
            super().serve()
        finally:
            if trace and not self._world.unwinding:
                trace.end_all(process)

    def _attach(self, node: native.Node) -> SimulatedRing:
        return SimulatedRing(node, self._process, self._links)

    def _join(self, exchange: native.Exchange) -> SimulatedExchange:
        return SimulatedExchange(exchange, self._process, self._links)

    def _connect(self, exchange: native.Exchange, wiring: Wiring) -> None:
        self._lines = connect(exchange, wiring, self._process, self._links)

    def _confine(self) -> None:
        """Cores, `mem_mb` and `nice` would bind the simulator."""

    def _allocate(self, start: int, end: int) -> None:
        """Pages are made when they are touched, since most of a large group's never are."""

    def _cpu_s(self) -> float:
        return 0.0

    def _clock(self) -> Callable[[], float]:
        return lambda: self._world.timeline.now_s

    def _report(self, ticket: int | None, error: BaseException) -> TicketStatus:
        if isinstance(error, BdbQuit):
            raise KeyboardInterrupt
        return super()._report(ticket, error)

    # Watching the program.

    def _make_device(self, cls: type[Program], exchange: Exchange, state: MemberState) -> Device:
        assignment, counters = self._assignment, state.gauges.counters
        if (saved := state.saved) and self._world.subject.has_commits:
            view = memoryview(state.view)
            restored = _digests(
                {
                    it: view[it.offset : it.end] if it.in_view else saved.read(name).data
                    for name, it in saved.arrays.items()
                }
            )
            self._history = self._world.checks.restored(self._links, assignment, restored)
        in_use = (assignment.restore or counters[INITS]) and assignment.spec.manifest.nodes == 1
        before = (state.view[: assignment.reserved_bytes], counters.tolist()) if in_use else None

        device = self._device = super()._make_device(cls, exchange, state)
        if before:
            self._check_constructor(*before)
        self._intercept(device)
        return device

    def _intercept(self, device: Device) -> None:
        task, request, put_input = device.task, device.request, device.put_input
        vars(device).update(
            task=lambda op, arg: self._apply(op, arg, lambda: task(op, arg)),
            request=lambda body: self._apply(OP_REQUEST, int(body), lambda: request(body)),
            put_input=lambda data: self._apply(OP_INPUT, int(data), lambda: put_input(data)),
            consume=partial(self._consume, device.consume),
        )
        if device.stepper:
            self._new_step, device.stepper.new_step = device.stepper.new_step, self._step
        self._view_array = np.frombuffer(device.state.view, np.uint8)
        self._bound = [n for n, it in _arrays_of(device.program) if self._in_view(it)]

    def _consume(
        self, consume: Callable[[bytes, int, Pushes], int], data: bytes, count: int, pushes: Pushes
    ) -> int:
        """One at a time. A stand-in's record begins with its number."""
        shape, state = self._assignment.spec.manifest.inbox_shape, self._device.state
        for index in range(count):
            if state.finished or not shape:
                return index
            record = data[index * shape.record_bytes : (index + 1) * shape.record_bytes]
            number = int.from_bytes(record, "little")
            if not self._device.stepper:
                self._world.step = max(self._world.step, number - 1)
            self._apply(OP_RECORDS, number, partial(consume, record, 1, pushes))
        return count

    def _items(self, device: Device) -> ItemRunner:
        def before_item(index: int) -> None:
            self._world.step = max(self._world.step, index)
            self._compute("item", index)

        runner = super()._items(device)
        runner.before_item = before_item
        return runner

    def _in_view(self, array: NDArray[Any]) -> bool:
        return np.may_share_memory(array, self._view_array)

    def _check_constructor(self, view: bytes, counters: list[int]) -> None:
        state, manifest = self._device.state, self._assignment.spec.manifest
        changed = [
            f"array {name!r}"
            for name, array in state.layout.arrays.items()
            if array.end <= len(view)
            and state.view[array.offset : array.end] != view[array.offset : array.end]
        ]
        now = zip(manifest.counter_names, counters, state.gauges.counters, strict=False)
        changed += [f"counter {name!r}" for name, old, new in now if old != new]
        if changed:
            self._world.end(Sign.CONSTRUCTOR, ", ".join(changed))

    def _step(self) -> Work:
        world, process = self._world, self._process
        step, now_s = self._gauges.words[STEP], world.timeline.now_s
        world.step = max(world.step, step)
        if process.rank == 0:
            if self._stepped_at_s is not None:
                world.record.stepping_s += now_s - self._stepped_at_s
            self._stepped_at_s = now_s
        if world.probe:
            self._observe(step)
        self._compute("step", step)
        return self._new_step()

    def _apply(self, op: int, arg: int, run: Callable[[], int | bytes]) -> int | bytes:
        step = self._gauges.words[STEP]
        if not self._device.stepper:
            self._compute("compute", step)
        if not self._world.subject.has_commits:
            return run()
        if self._world.probe:
            self._observe(step)
        if not self._device.state.finished:
            self._history += (Applied(step, op, arg),)
        result = run()
        if self._process.rank == 0:
            self._world.record.answers[self._history] = result
        return result

    def _compute(self, name: str, step: int) -> None:
        world, process = self._world, self._process
        if world.trace:
            world.trace.end(process, name)
            world.trace.begin(process, name, step=step)
        if process.traps:
            process.reach(Point.STEP)
        process.sleep(world.stretch(world.plan.pace.step_s))

    def _sending(self, message: object) -> None:
        if isinstance(message, messages.Committed):
            moment, digests = self._observe(message.snapshot.step, always=True)
            message.snapshot.counters[MOMENT_COUNTER] = self._world.checks.mark(moment, digests)
            for name, array in _arrays_of(self._device.program):
                if name in self._bound and not self._in_view(array):
                    self._world.end(Sign.REBOUND, f"self.{name}")
            self._process.reach(Point.COMMIT)

    def _observe(self, step: int, *, always: bool = False) -> tuple[Moment, Digests]:
        probe, record = self._world.probe, self._world.record
        moment, digests = Moment(step, self._history, self._process.rank), Digests(0, 0)
        if always or (probe and step in probe.digest):
            digests = _digests(self._device.arrays())
            record.seen.append((moment, digests))
        relaunched, self._relaunched = self._relaunched, False
        if probe and (moment[:2] in probe.capture or (relaunched and probe.relaunches)):
            arrays, process = self._device.arrays(), self._process
            capture = Capture(
                {
                    it.name: np.frombuffer(bytes(data), it.dtype).reshape(it.shape)
                    for it, data in arrays.items()
                },
                {array.name for array in arrays if not array.replicated},
                fingerprints(self._device.program, process.modules, process.ambient.generators()),
                relaunched,
            )
            record.captures.append((moment, capture))
        return moment, digests


def _arrays_of(program: Program) -> list[tuple[str, NDArray[Any]]]:
    return [(name, it) for name, it in vars(program).items() if isinstance(it, np.ndarray)]


def _digests(arrays: dict[Array, memoryview]) -> Digests:
    digests = xxhash.xxh3_64(), xxhash.xxh3_64()
    for array, data in arrays.items():
        digests[not array.replicated].update(data)
    return Digests(digests[0].intdigest(), digests[1].intdigest())
