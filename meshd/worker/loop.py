"""The worker's loop: join a group, serve its ring until that closes, and wait for the next launch.

A recovery is just another launch, on fresh memory. So nothing that an abandoned step still does,
in a `finally` block for example, can reach the new epoch.
"""

import itertools
import os
import resource
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from meshd import native
from meshd.errors import InputError, Reshaped
from meshd.mailbox.gauges import PULSE, STEP, Gauges
from meshd.mailbox.region import map_whole, read_into
from meshd.mailbox.tickets import (
    NO_LIMIT,
    OP_COMMIT,
    OP_EXPORT,
    OP_INIT,
    OP_INPUT,
    OP_REQUEST,
    OP_TASK,
    R_NONE,
    Status,
)
from meshd.mailbox.view import Layout, ViewCopy
from meshd.program.base import Program
from meshd.program.context import MemberState
from meshd.program.curves import Curves
from meshd.program.loader import load_class
from meshd.relay import rounds
from meshd.worker import messages
from meshd.worker.channel import Channel, close_all
from meshd.worker.device import Device
from meshd.worker.stepper import Work, check_parked

MAX_TROUBLE_CHARS = 16_000
_RESERVE_STEP_BYTES = 64 << 10
_RUNTIME = str(Path(__file__).parent.parent)
_OK, _FINISHED = int(Status.OK), int(Status.FINISHED)

Expected = TypeVar("Expected")


class Abandoned(BaseException):
    """The owner has closed this epoch's ring."""


class Ring(Protocol):
    """What the loop needs of `native.Node`."""

    def take(self) -> tuple[int, int, int, int] | None: ...
    def complete(self, ticket: int, result: int, status: int, /) -> None: ...
    def closed(self) -> bool: ...


class Owner:
    """The daemon, or the test harness."""

    def __init__(self, channel: Channel[messages.ToWorker]) -> None:
        self.send = channel.send
        self._channel = channel
        self._early: deque[tuple[messages.ToWorker, list[int]]] = deque()

    def next_launch(self) -> tuple[messages.Launch, list[int]]:
        while True:
            message, fds = self._early.popleft() if self._early else self._channel.receive()
            if isinstance(message, messages.Launch):
                return message, fds
            close_all(fds)  # meant for an epoch that is over

    def expect(self, kind: type[Expected]) -> tuple[Expected, list[int]]:
        """A buffer lent for a later commit may overtake the answer to a question of ours."""
        for index in itertools.count():
            if index == len(self._early):
                self._early.append(self._channel.receive())
            message, fds = self._early[index]
            if isinstance(message, kind):
                del self._early[index]
                return message, fds
            if isinstance(message, messages.Launch):
                break
        raise Abandoned


def stay(
    owner: Owner, move_in: Callable[[Owner, messages.Launch, list[int]], "WorkerSession"]
) -> None:
    """Wait for the next launch, and serve it until its epoch ends."""
    launch, fds = owner.next_launch()
    try:
        with suppress(Abandoned):
            move_in(owner, launch, fds).serve()
    finally:
        native.flush_subnormals(False)
        close_all(fds)


class WorkerSession:
    """One worker's stay in one epoch."""

    def __init__(self, owner: Owner, launch: messages.Launch, fds: list[int]) -> None:
        self._owner = owner
        self._launch = launch
        self._reserved_bytes = launch.reserved_bytes
        given = iter(fds)
        control = map_whole(next(given))
        self._view_fd = next(given)
        completion_fd = next(given) if launch.notify else -1
        self._buffer_fd = next(given) if launch.restore else -1
        self._link_fds = list(given)
        self._ring = self._attach(
            native.Node(control, launch.node, launch.next_ticket, completion_fd, launch.spin)
        )
        self._gauges = Gauges(control, launch.node)
        self._gauges.words[PULSE] = 1
        self._nodes = [Gauges(control, node) for node in range(launch.spec.manifest.nodes)]

    def serve(self) -> None:
        if self._ring.closed():
            return
        try:
            device = self._construct()
        except Exception as error:
            self._report(None, error)
            return
        layout, steps = device.state.layout, device.state.default_steps
        has_step, arrays = bool(device.stepper), tuple(layout.arrays.values())
        self._owner.send(
            messages.Ready(self._launch.epoch, has_step, layout.size_bytes, arrays, steps)
        )
        try:
            self._take_tickets(device)
        finally:
            if device.stepper:
                device.stepper.close()

    # Where it meets the machine. The simulator puts its own in place of these five.

    def _attach(self, node: native.Node) -> Ring:
        return node

    def _join(self, exchange: native.Exchange) -> rounds.Exchange:
        return exchange

    def _confine(self) -> None:
        manifest = self._launch.spec.manifest
        with suppress(OSError):  # they have been taken from us meanwhile
            os.sched_setaffinity(0, self._launch.cores)
        if manifest.mem_mb is not None:
            resource.setrlimit(resource.RLIMIT_DATA, (manifest.mem_mb << 20,) * 2)
        if manifest.nice is not None:
            try:
                os.setpriority(os.PRIO_PROCESS, 0, manifest.nice)
            except PermissionError:
                raise InputError("program.toml: this user may not lower `nice` that far") from None

    def _make_device(
        self, cls: type[Program], exchange: rounds.Exchange, state: MemberState
    ) -> Device:
        return Device(cls, self._launch.spec, self._launch.rank, exchange, state)

    def _cpu_s(self) -> float:
        return time.thread_time()  # not the clock: a pause must not look like a cost

    # Launching.

    def _construct(self) -> Device:
        launch, spec, saved = self._launch, self._launch.spec, self._launch.restore
        self._confine()
        if launch.relaunch:
            spec.check_inputs()
        cls = load_class(spec.image, spec.source)
        state = MemberState(
            view=map_whole(self._view_fd),
            reserve=self._reserve,
            layout=Layout(spec.manifest.view_bytes, spec.manifest.progress),
            gauges=self._gauges,
            curves=Curves(self._gauges, saved.curves if saved else {}),
            look_up=self._look_up,
            readings=(dict(saved.readings) if saved else {}) if hasattr(cls, "step") else None,
        )
        self._reserve(state.layout.size_bytes)
        if saved:
            self._restore(state, saved)
        if launch.node == 0 and (counters := saved.counters if saved else launch.counters):
            for index, name in enumerate(spec.manifest.counter_names):
                self._gauges.counters[index] = counters.get(name, 0)
        exchange = rounds.join(
            self._link_fds,
            launch.rank,
            spec.size,
            spec.link,
            launch.epoch,
            spin=launch.spin,
            slot=launch.slot_bytes,
        )
        native.flush_subnormals(spec.manifest.flushes_subnormals)
        try:
            device = self._make_device(cls, self._join(exchange), state)
        finally:
            native.flush_subnormals(False)
        if saved and (changed := set(saved.arrays) ^ set(state.layout.arrays.values())):
            raise Reshaped(
                f"array {min(array.name for array in changed)!r} is not declared as it was at step "
                f"{saved.step}; __init__ must declare the same arrays at every launch"
            )
        return device

    def _restore(self, state: MemberState, saved: messages.Snapshot) -> None:
        read_into(self._buffer_fd, memoryview(state.view)[: saved.view_bytes])
        state.finished, state.reads_steps = saved.finished, saved.reads_steps
        self._gauges.words[STEP] = saved.step

    def _reserve(self, view_bytes: int) -> None:
        if view_bytes <= self._reserved_bytes:
            return
        view_bytes += -view_bytes % _RESERVE_STEP_BYTES
        self._owner.send(messages.Reserve(self._launch.epoch, view_bytes))
        answer, _ = self._owner.expect(messages.Reserved)
        if answer.refusal:
            raise InputError(answer.refusal)
        self._reserved_bytes = view_bytes

    # Tickets.

    def _take_tickets(self, device: Device) -> None:
        take, complete = self._ring.take, self._ring.complete
        flushes = self._launch.spec.manifest.flushes_subnormals
        state, task = device.state, device.task
        runtime_ops = {OP_INIT, OP_TASK} if device.stepper else {OP_INIT}
        while ticket := take():
            number, op, arg, limit = ticket
            if flushes:
                native.flush_subnormals(True)
            try:
                if limit == NO_LIMIT and op not in runtime_ops:
                    result = task(op, arg)
                else:
                    result = self._perform(device, number, op, limit)
                status = _FINISHED if state.finished else _OK
            except (Exception, rounds.Mismatch) as error:
                native.flush_subnormals(False)
                status = self._report(number, error)
                complete(number, R_NONE, status)
                # Half a step cannot be stepped on from. Only a recovery mends that.
                in_step = op == OP_TASK and device.stepper is not None
                if in_step or status is Status.MISMATCH:
                    break
            else:
                if flushes:
                    native.flush_subnormals(False)
                complete(number, result, status)
        while ticket := take():
            complete(ticket[0], R_NONE, Status.LOST)

    def _perform(self, device: Device, number: int, op: int, limit: int) -> int:
        if op == OP_INIT:
            return self._drive(device.init(self._nodes))
        if op == OP_TASK and device.stepper and limit == NO_LIMIT:
            return device.stepper.run_batch(limit)
        if op == OP_TASK and device.stepper:
            return self._drive(device.run_to(device.stepper, limit, self._ring.closed))
        if op == OP_COMMIT:
            self._commit(device, number)
            return R_NONE

        self._owner.send(messages.Fetch(self._launch.epoch, number))
        data, is_first = self._owner.expect(messages.Attachment)[0].data, self._launch.rank == 0
        if op == OP_EXPORT:
            return self._drive(device.export(Path(os.fsdecode(data)), is_first))
        if op == OP_REQUEST:
            response = device.request(data)
            if is_first:
                self._owner.send(messages.Response(self._launch.epoch, number, response))
            return len(response)
        return device.put_input(data) if op == OP_INPUT else device.put_readings(data)

    def _look_up(self, group: str) -> ViewCopy | None:
        self._owner.send(messages.Read(self._launch.epoch, group))
        answer, _ = self._owner.expect(messages.Copied)
        if answer.refusal:
            raise InputError(answer.refusal)
        return answer.copy

    def _drive(self, work: Work) -> int:
        """Resume `work` each time that it parks, until it ends or the epoch does."""
        try:
            while True:
                check_parked(work.send(None))
                self._gauges.words[PULSE] += 1
                if self._ring.closed():
                    with suppress(Exception):
                        work.close()
                    raise Abandoned
        except StopIteration as stop:
            return int(stop.value)

    def _commit(self, device: Device, number: int) -> None:
        _, (buffer_fd,) = self._owner.expect(messages.Lend)
        began_s = self._cpu_s()
        try:
            snapshot = device.commit(buffer_fd)
        finally:
            os.close(buffer_fd)
        cost_s = self._cpu_s() - began_s
        self._owner.send(messages.Committed(self._launch.epoch, number, snapshot, cost_s))

    def _report(self, ticket: int | None, error: BaseException) -> Status:
        spec = self._launch.spec
        if isinstance(error, Reshaped):
            status, text = Status.RESHAPED, str(error)
        elif isinstance(error, InputError):
            status, text = Status.REFUSED, str(error)
        elif isinstance(error, rounds.Mismatch):
            status, text = Status.MISMATCH, str(error)
        else:
            status, text = Status.RAISED, _format_traceback(error)
            if isinstance(error, MemoryError) and spec.manifest.mem_mb is not None:
                text += f"\nThat is past its memory cap: `mem_mb` is {spec.manifest.mem_mb}."
        text = text.replace(spec.image, spec.source).encode(errors="replace").decode()
        if len(text) > MAX_TROUBLE_CHARS:
            text = f"{text[: MAX_TROUBLE_CHARS // 2]}\n...\n{text[-MAX_TROUBLE_CHARS // 2 :]}"
        self._owner.send(messages.Trouble(self._launch.epoch, ticket, status, text))
        return status


def _format_traceback(error: BaseException) -> str:
    """Leave out the runtime's frames above the program's."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_code.co_filename.startswith((_RUNTIME, "<frozen ")):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()
