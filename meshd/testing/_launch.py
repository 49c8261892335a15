"""Test a program on real mailboxes, workers and a relay, with the test as the publisher."""

import os
import select
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshd.core.deadlock import describe_deadlock, nothing_can_move
from meshd.core.pipe_records import Run
from meshd.errors import Error, InputError
from meshd.limits import raise_descriptor_limit
from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.region import Budget
from meshd.mailbox.tickets import OP_RECORDS, U32_MAX, TicketStatus
from meshd.program.manifest import RUNTIME_COUNTERS
from meshd.program.scratch import Scratch
from meshd.program.spec import LoadRequest, Spec, prepare
from meshd.relay.links import Links
from meshd.relay.stall import Stall
from meshd.worker import messages
from meshd.worker.assignment import assignment_for, should_spin
from meshd.worker.channel import Channel
from meshd.worker.process import Interpreter, Role

_LAUNCH_TIMEOUT_S = 120.0
_LIVENESS_S = 0.05  # how often a wait makes sure that the workers still live
_TIMEOUTS = RUNTIME_COUNTERS.index("timeouts")
_GOOD = (TicketStatus.OK.value, TicketStatus.FINISHED.value)


@contextmanager
def launch(
    program: str | os.PathLike[str],
    members: int = 1,
    *,
    link: str = "relay",
    config: dict[str, Any] | None = None,
) -> Iterator[Sequence["Member"]]:
    """Start a catalog program or a program folder, and give its members by rank.

    Nothing is published, not even init. `config` overrides settings.
    """
    raise_descriptor_limit()
    with ExitStack() as stack:
        request = LoadRequest(os.fspath(program), Path.cwd(), members, link=link, config=config)
        spec = prepare(request, stack.enter_context(Scratch()).path)
        budget = Budget()
        links = Links(spec.size, spec.link, budget)
        stack.callback(links.close)
        links.start()
        stalls: dict[int, Stall] = {}
        group = tuple(Member(spec, rank, links, stalls, budget, stack) for rank in range(spec.size))
        for member in group:
            member._assign()
        for member in group:
            member._await_ready()
        yield group


class _Worker:
    """A new interpreter, since the test's process has no daemon to be the parent of forks."""

    def __init__(self) -> None:
        self.process = Interpreter(Role.WORKER)
        self.channel = Channel[messages.FromWorker](self.process.socket, messages.FromWorker)


class Member:
    """One member's mailbox. Use it from one thread at a time."""

    rank: int
    pid: int
    view: NDArray[np.uint8]
    """The live view. It stays readable after the group has gone."""

    def __init__(
        self, spec: Spec, rank: int, links: Links, stalls: dict[int, Stall], budget: Budget,
        stack: ExitStack,
    ) -> None:  # fmt: skip
        manifest = spec.manifest
        self.rank = rank
        self._spec = spec
        self._mailbox = Mailbox(
            manifest.nodes, manifest.view_bytes, budget, (links.doors, rank),
            spin=should_spin(spec, links), has_inbox=manifest.inbox is not None,
        )  # fmt: skip
        stack.callback(self._mailbox.close)
        self._workers: list[_Worker] = []
        stack.callback(self._workers.clear)
        for _ in range(manifest.nodes):
            self._workers.append(worker := _Worker())
            stack.callback(worker.process.close)
        self.pid = self._workers[0].process.pid
        self._links = links
        self._stalls = stalls  # all members' reports of calls that they wait in
        self._timeouts = 0
        self._pushed: list[bytes] = []
        self._troubles: dict[int | None, messages.Trouble] = {}

    @property
    def counters(self) -> dict[str, int]:
        """The runtime's counters and those of the manifest, as they are now."""
        return self._mailbox.counters(self._spec.manifest.counter_names)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each metric."""
        return self._mailbox.metrics()

    @property
    def pushed(self) -> list[bytes]:
        """Every record that it has pushed so far. Only rank 0 has any."""
        self._listen()
        return list(self._pushed)

    def consume(self, record: bytes, timeout: float = 60.0) -> None:
        """Give its `consume` one record, and wait for that."""
        if not (inbox := self._spec.manifest.inbox_shape):
            raise InputError(f"{self._spec.name} has no `inbox` in its program.toml")
        if len(record) != inbox.record_bytes:
            raise InputError(f"its inbox takes {inbox.record_bytes} bytes, not {len(record)}")
        self._mailbox.put_records(bytes(record))
        self.wait(self._mailbox.publish(OP_RECORDS, 1, 0), timeout)

    def publish(self, op: int, arg: int = 0) -> int:
        """Publish a task and return its ticket. At most 64 can be waiting to be collected."""
        return self._mailbox.publish(op, arg)

    def wait(self, ticket: int, timeout: float = 60.0) -> int:
        """Collect a ticket's result.

        Raises TimeoutError, which leaves the ticket open; `meshd.InputError` if the program refused
        the task; and `meshd.Error` if it raised, its worker died, or all members wait in vain.
        """
        if ticket not in self._mailbox.open:
            raise InputError(f"ticket {ticket} is not open on rank {self.rank}")
        deadline = time.monotonic() + timeout
        while not (completion := self._mailbox.collect(ticket, min(timeout, _LIVENESS_S))):
            self._listen()
            if (timeout := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"ticket {ticket} is still open on rank {self.rank}")
        if (timeouts := self._mailbox.gauges[0].counters[_TIMEOUTS]) != self._timeouts:
            self._timeouts = timeouts
            self._listen()
        return completion[0] if completion[1] in _GOOD else self._fail(ticket)

    def call(self, op: int, arg: int = 0, timeout: float = 60.0) -> int:
        """Publish a task and wait for its result."""
        mailbox = self._mailbox
        if mailbox.open:
            return self.wait(mailbox.publish(op, arg), timeout)
        result = mailbox.try_call(op, arg)
        return self.wait(mailbox.leave_open(), timeout) if result is None else result

    def _fail(self, ticket: int | None) -> int:
        self._listen()
        trouble = self._troubles.pop(ticket if ticket is None else ticket & U32_MAX, None)
        if trouble and trouble.status == TicketStatus.REFUSED:
            raise InputError(trouble.text)
        raise Error(f"rank {self.rank}: {trouble.text if trouble else 'an earlier step failed'}")

    def _listen(self) -> None:
        if not self._workers:
            raise Error("the group has ended; use it inside its `with` block")
        for worker in self._workers:
            while self._receive(worker, 0):
                pass
        if not self._troubles and nothing_can_move(stalls := self._stalls.copy(), self._spec.size):
            raise Error(describe_deadlock(stalls))

    def _receive(self, worker: _Worker, timeout_s: float) -> messages.FromWorker | None:
        poll = select.poll()
        poll.register(worker.channel.socket, select.POLLIN)
        if not poll.poll(timeout_s * 1000):
            return None
        try:
            message, _ = worker.channel.receive()
        except (EOFError, OSError):
            raise Error(f"rank {self.rank} {messages.name_exit(worker.process.close())}") from None
        if isinstance(message, messages.Trouble):
            self._troubles[message.ticket] = message
        elif isinstance(message, messages.Stalled) and message.stall.call:
            self._stalls[self.rank] = message.stall
        elif isinstance(message, messages.Pushed):
            for run in message.runs:
                self._pushed += Run(1, run.count, run.to, run.data).records()
            if message.asks:
                worker.channel.send(messages.Allowance(U32_MAX))  # there is always room
        elif isinstance(message, messages.ReadView):
            worker.channel.send(messages.OtherView(None))  # no other group is loaded
        return message

    def _assign(self) -> None:
        mailbox, links = self._mailbox, self._links
        fds = [mailbox.control.fd, mailbox.view.fd, *links.fds_for(self.rank)]
        for node, worker in enumerate(self._workers):
            self._await_message(worker)  # which says that it has started
            worker.channel.send(assignment_for(self._spec, (self.rank, node), mailbox, links), fds)

    def _await_message(self, worker: _Worker) -> messages.FromWorker:
        if (message := self._receive(worker, _LAUNCH_TIMEOUT_S)) is None:
            raise TimeoutError(f"rank {self.rank} did not start in {_LAUNCH_TIMEOUT_S} s")
        return message

    def _await_ready(self) -> None:
        for worker in self._workers:
            while not isinstance(said := self._await_message(worker), messages.Constructed):
                if isinstance(said, messages.Reserve):
                    worker.channel.send(messages.Reserved(self._mailbox.grow(said.view_bytes)))
                elif isinstance(said, messages.Trouble):
                    self._fail(None)
            self.view = np.frombuffer(self._mailbox.view.map(), np.uint8, said.view_bytes)
