"""A worker's one epoch: it constructs the program, and serves its ring until that closes.

A recovery starts new workers on fresh memory. So nothing that an abandoned step still does can
reach the next epoch.
"""

import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import msgpack

from meshd import limits, native
from meshd.errors import InputError
from meshd.mailbox.gauges import PUSH_MESSAGES, RECORD_SLOT_BYTES, STEP, Gauges, record_slot
from meshd.mailbox.region import allocate, map_whole
from meshd.mailbox.tickets import (
    NO_LIMIT,
    OP_EXPORT,
    OP_INIT,
    OP_TASK,
    R_NONE,
    U32_MAX,
    TicketKind,
    TicketStatus,
    kind_of,
)
from meshd.mailbox.view import Layout, ViewCopy
from meshd.program.base import Program
from meshd.program.context import MemberState
from meshd.program.curves import Curves
from meshd.program.loader import load_class
from meshd.program.pushes import PushedRun, Pushes
from meshd.relay.exchange import CutOff, Exchange, join
from meshd.relay.wire import Wire, Wiring
from meshd.text import name_bytes
from meshd.worker import commit, messages
from meshd.worker.awaiting import DroppedCalls, Work, check_parked
from meshd.worker.channel import Channel, close_all
from meshd.worker.device import Device
from meshd.worker.imports import ImportLog
from meshd.worker.items import ItemRunner
from meshd.worker.leases import Lease
from meshd.worker.set_up import set_up_process
from meshd.worker.stalls import StallReporter
from meshd.worker.stepper import Ring
from meshd.worker.troubles import describe_trouble

_RESERVE_STEP_BYTES = 64 << 10
_OK, _FINISHED = int(TicketStatus.OK), int(TicketStatus.FINISHED)

Expected = TypeVar("Expected")


class Abandoned(BaseException):
    """The owner has ended this epoch, or has gone."""


class Owner:
    """The daemon, or the test harness. It speaks only when it is asked."""

    def __init__(self, channel: Channel[messages.ToWorker], imports: ImportLog) -> None:
        self.imports = imports
        self._channel = channel

    def send(self, message: messages.FromWorker) -> None:
        try:
            self._channel.send(message)
        except ConnectionError:
            raise Abandoned from None

    def ask(
        self, question: messages.FromWorker, kind: type[Expected]
    ) -> tuple[Expected, list[int]]:
        self.send(question)
        try:
            answer, fds = self._channel.receive()
        except EOFError:
            raise Abandoned from None
        if not isinstance(answer, kind):
            raise TypeError(f"{type(answer).__name__} does not answer {type(question).__name__}")
        return answer, fds

    def await_end(self) -> None:
        with suppress(EOFError):
            self._channel.receive()


def run_epoch(
    owner: Owner,
    pid: int,
    make_session: Callable[[Owner, messages.Assignment, list[int]], "WorkerSession"],
) -> None:
    with suppress(Abandoned):
        assignment, fds = owner.ask(messages.Started(pid), messages.Assignment)
        try:
            make_session(owner, assignment, fds).serve()
        finally:
            native.flush_subnormals(False)
            close_all(fds)
        owner.await_end()  # an exit of our own would look like a second fault


class WorkerSession:
    _PASSES_THROUGH: tuple[type[BaseException], ...] = (Abandoned, SystemExit)

    def __init__(self, owner: Owner, assignment: messages.Assignment, fds: list[int]) -> None:
        self._owner = owner
        self._assignment = assignment
        self._reserved_bytes = assignment.reserved_bytes
        self._allocated_bytes = 0
        self._ticket = 0  # the last that it has taken
        self._stalls: StallReporter | None = None  # only a step program has channels
        self._dropped = DroppedCalls(assignment.spec.image)
        self._writer = commit.CommitWriter(
            assignment.restore, lambda offer: owner.ask(offer, messages.Room)
        )
        given, node = iter(fds), assignment.node
        control = self._control = map_whole(next(given))
        self._inbox = assignment.spec.manifest.inbox_shape
        self._view_fd = next(given)
        completion_fd = next(given) if assignment.notify else -1
        self._store_fd = next(given) if assignment.restore else -1
        self._link_fds = list(given)
        self._ring = self._attach(
            native.Node(control, node, assignment.next_ticket, completion_fd, assignment.spin)
        )
        self._nodes = [Gauges(control, node) for node in range(assignment.spec.manifest.nodes)]
        self._gauges = self._nodes[node]

    def serve(self) -> None:
        with self._dropped.watching():
            self._serve()

    def _serve(self) -> None:
        try:
            device = self._construct()
            self._dropped.check()
            arrays = tuple(device.arrays())
        except self._PASSES_THROUGH:
            raise
        except BaseException as error:
            self._report(None, error)
            return
        layout, steps = device.state.layout, device.state.default_steps
        self._report_imports()
        self._owner.send(messages.Constructed(device.kind, layout.size_bytes, arrays, steps))
        if device.stepper:
            spec, send = self._assignment.spec, self._owner.send
            self._stalls = StallReporter(spec, device, self._exchange, self._ring, send)
        try:
            self._take_tickets(device)
        finally:
            if device.stepper:
                device.stepper.close()

    # Where it meets the machine. The simulator puts its own in place of these eight.

    def _attach(self, node: native.Node) -> Ring:
        return node

    def _join(self, exchange: native.Exchange) -> Exchange:
        return exchange

    def _connect(self, exchange: native.Exchange, wiring: Wiring) -> None:
        self._wire = Wire(exchange, wiring, self._assignment.rank, self._link_fds)

    def _confine(self) -> None:
        set_up_process(self._assignment, lambda it: self._owner.ask(it, messages.Typed)[0].line)

    def _allocate(self, start: int, end: int) -> None:
        allocate(self._view_fd, start, end, "view")

    def _make_device(self, cls: type[Program], exchange: Exchange, state: MemberState) -> Device:
        return Device(cls, self._assignment.spec, exchange, state)

    def _cpu_s(self) -> float:
        return time.thread_time()  # not the clock: a pause must not look like a cost

    def _clock(self) -> Callable[[], float]:
        return time.monotonic

    # Launching.

    def _construct(self) -> Device:
        assignment = self._assignment
        spec, saved = assignment.spec, assignment.restore
        self._confine()
        if assignment.check_inputs:
            spec.check_inputs()
        exchange = join(
            self._link_fds, assignment.rank, assignment.geometry, assignment.epoch,
            spin=assignment.spin,
        )  # fmt: skip
        if assignment.wiring:
            self._connect(exchange, assignment.wiring)
        self._exchange = CutOff.of(exchange) if assignment.is_cut_off else self._join(exchange)
        cls = load_class(spec.image, spec.source, sanitize=spec.options.sanitize)
        state = self._prepare_state()
        native.flush_subnormals(spec.manifest.flushes_subnormals)
        try:
            device = self._make_device(cls, self._exchange, state)
        finally:
            native.flush_subnormals(False)
        if saved:
            commit.fit_view(state, saved, device.taken_by_keeper)
        return device

    def _prepare_state(self) -> MemberState:
        assignment = self._assignment
        manifest, saved = assignment.spec.manifest, assignment.restore
        # Under `ulimit -v`, a third of what is left stays free for the program's other memory.
        span_bytes = min(os.fstat(self._view_fd).st_size, limits.free_address_bytes() * 2 // 3)
        self._view = mmap.mmap(self._view_fd, max(span_bytes, self._reserved_bytes))
        state = MemberState(
            view=self._view,
            reserve=self._reserve,
            layout=Layout(manifest.view_bytes, manifest.progress),
            gauges=self._gauges,
            curves=Curves(
                self._gauges,
                saved.curves if saved else {},
                is_timed=self._clock() is time.monotonic,
            ),
            look_up=self._look_up,
        )
        self._reserve(max(self._reserved_bytes, state.layout.size_bytes))
        if saved:
            commit.restore(state, saved, self._store_fd, assignment.offsets)
            self._gauges.words[STEP] = saved.step
        if assignment.node == 0 and (counters := saved.counters if saved else assignment.counters):
            for index, name in enumerate(manifest.counter_names):
                self._gauges.counters[index] = counters.get(name, 0)
        return state

    def _reserve(self, view_bytes: int) -> None:
        """The owner counts the memory against its budget, and we have the kernel make the pages."""
        if view_bytes > self._reserved_bytes:
            wanted_bytes = view_bytes + -view_bytes % _RESERVE_STEP_BYTES
            answer, _ = self._owner.ask(messages.Reserve(wanted_bytes), messages.Reserved)
            if answer.refusal:
                raise InputError(answer.refusal)
            self._reserved_bytes = wanted_bytes
        if view_bytes > len(self._view):
            raise InputError(
                f"the view needs {name_bytes(view_bytes)}, which leaves too little of "
                f"{limits.name_address_limit()}"
            )
        if self._allocated_bytes < self._reserved_bytes:
            self._allocate(self._allocated_bytes, self._reserved_bytes)
            self._allocated_bytes = self._reserved_bytes

    def _report_imports(self) -> None:
        if self._owner.imports.pending:
            self._owner.send(self._owner.imports.take())

    # Tickets.

    def _take_tickets(self, device: Device) -> None:
        take = self._stalls.take_ticket if self._stalls else self._ring.take
        complete, imports = self._ring.complete, self._owner.imports
        flushes = self._assignment.spec.manifest.flushes_subnormals
        state, task, dropped = device.state, device.task, self._dropped
        runtime_ops = {OP_INIT, OP_TASK} if device.stepper else {OP_INIT}
        state.pushes = pushes = self._make_pushes()
        while ticket := take():
            number, op, arg, limit = ticket
            self._ticket = number
            if flushes:
                native.flush_subnormals(True)
            try:
                if limit == NO_LIMIT and op not in runtime_ops:
                    result = task(op, arg)
                else:
                    result = self._perform(device, pushes, kind_of(op, limit), arg, limit)
                if dropped.first:
                    dropped.check()
                status = _FINISHED if state.finished else _OK
            except self._PASSES_THROUGH:
                raise
            except BaseException as error:
                native.flush_subnormals(False)
                pushes.flush()
                status = self._report(number, error)
                complete(number, self._balance() if op == OP_EXPORT else R_NONE, status)
                # A step that fails half-way leaves a state that only a recovery can mend.
                in_step = op == OP_TASK and device.stepper is not None
                if in_step or status is TicketStatus.MISMATCH:
                    break
            else:
                if flushes:
                    native.flush_subnormals(False)
                if pushes.needs_tending:
                    pushes.flush()
                complete(number, result, status)
                if imports.pending:
                    self._report_imports()
        if self._stalls:
            self._stalls.fall_silent()
        while ticket := take():
            complete(ticket[0], R_NONE, TicketStatus.LOST)

    def _perform(
        self, device: Device, pushes: Pushes, kind: TicketKind, arg: int, limit: int
    ) -> int:
        number, is_first = self._ticket, self._assignment.rank == 0
        match kind:
            case TicketKind.RECORDS if self._inbox:
                return device.consume(
                    self._records(number, arg * self._inbox.record_bytes), arg, pushes
                )
            case TicketKind.GRANT if device.stepper:
                return self._checked(self._drive(device.run_to(device.stepper, limit, self._ring)))
            case TicketKind.TASK if device.stepper:  # op 0 without a limit, from the test harness
                steps = device.stepper.run_batch(limit, self._ring)
                if self._stalls and device.stepper.parked:
                    self._stalls.report()
                return self._checked(steps)
            case TicketKind.INIT:
                return self._checked(self._drive(device.init(self._nodes)))
            case TicketKind.COMMIT:
                return self._commit(device, number)
            case TicketKind.INPUT:
                return device.put_input(self._fetch(number))
            case TicketKind.READINGS:
                return device.put_readings(self._fetch(number))
            case TicketKind.REQUEST:
                response = device.request(self._fetch(number))
                if is_first:
                    self._owner.send(messages.Response(number, response))
                return len(response)
            case TicketKind.LEASE:
                report = self._items(device).run(msgpack.decode(self._fetch(number), type=Lease))
                self._owner.send(messages.Response(number, msgpack.encode(report)))
                return report.count
            case TicketKind.EXPORT:
                folder = Path(os.fsdecode(self._fetch(number)))
                self._drive(device.export(folder))
                self._owner.imports.take()  # no recovery waits for what only an export imports
                return self._balance()
        raise ValueError(f"a program without `step` cannot take a {kind.name.lower()}")

    def _items(self, device: Device) -> ItemRunner:
        spec = self._assignment.spec
        return ItemRunner(
            device.program, device.ctx, spec.manifest, self._assignment.node, self._clock(),
            lambda error: describe_trouble(error, spec, None)[1],
        )  # fmt: skip

    def _make_pushes(self) -> Pushes:
        def send(step: int, runs: list[PushedRun], asks: bool) -> int:
            message = messages.Pushed(self._ticket, step, runs, asks)
            self._gauges.words[PUSH_MESSAGES] += 1
            if asks:
                return self._owner.ask(message, messages.Allowance)[0].records
            self._owner.send(message)
            return 0

        feeds = [feed.consumer for feed in self._assignment.spec.manifest.feed_shapes]
        return Pushes(feeds, self._clock(), None if self._assignment.rank else send)

    def _balance(self) -> int:
        """Messages sent minus messages received. An export returns this even if it fails, and the
        sum over all ranks is the number that nobody has received."""
        sent, received = self._exchange.message_counts()
        return (sum(sent) - sum(received)) & U32_MAX

    def _checked(self, result: int) -> int:
        self._dropped.check()
        if self._stalls:
            self._stalls.check_for_leftovers()
        return result

    def _fetch(self, ticket: int) -> bytes:
        return self._owner.ask(messages.Fetch(ticket), messages.Attachment)[0].data

    def _records(self, ticket: int, size_bytes: int) -> bytes:
        if size_bytes > RECORD_SLOT_BYTES:
            return self._fetch(ticket)
        return self._control[record_slot(len(self._nodes), ticket, size_bytes)]

    def _look_up(self, group: str) -> ViewCopy | None:
        answer, _ = self._owner.ask(messages.ReadView(group), messages.OtherView)
        if answer.refusal:
            raise InputError(answer.refusal)
        return answer.copy

    def _drive(self, work: Work) -> int:
        """Resume `work` each time that it parks, until it ends or the epoch does."""
        try:
            while True:
                check_parked(work, work.send(None))
                if self._ring.closed():
                    with suppress(Exception):
                        work.close()
                    raise Abandoned
                self._dropped.check()  # a likelier cause of this wait than any deadlock
                if self._stalls:
                    self._stalls.report(work)
        except StopIteration as stop:
            return int(stop.value)

    def _commit(self, device: Device, ticket: int) -> int:
        began_s = self._cpu_s()
        snapshot, contents = device.snapshot()
        inline = self._writer.write(snapshot, contents)
        cost_s, traffic = self._cpu_s() - began_s, self._exchange.message_counts()
        self._owner.send(messages.Committed(ticket, snapshot, cost_s, inline, traffic))
        return R_NONE

    def _report(self, ticket: int | None, error: BaseException) -> TicketStatus:
        status, text = describe_trouble(error, self._assignment.spec, self._dropped.first)
        self._owner.send(messages.Trouble(ticket, status, text))
        return status
