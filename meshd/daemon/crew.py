"""A group's workers and shared memory: actions go in, and events come out."""

import os
import select
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from meshd.core import actions, events
from meshd.core.events import Place
from meshd.daemon.buffers import Buffers
from meshd.daemon.child import Child
from meshd.daemon.spares import Spares
from meshd.errors import InputError
from meshd.mailbox.gauges import PULSE, STEP
from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.region import Budget
from meshd.mailbox.tickets import R_NONE, U32_MAX, Status
from meshd.mailbox.view import Array, ViewCopy
from meshd.program.spec import Spec
from meshd.relay.links import Links
from meshd.worker import messages
from meshd.worker.channel import close_all

if TYPE_CHECKING:
    from meshd.daemon.machine import Machine

_MESSAGES_PER_TURN = 256  # more than a full ring can need explained
_Note = messages.Committed | messages.Response | messages.Trouble
_LAST_READS = 32  # enough to empty a pipe, even if a stray grandchild keeps writing to it


class Supplies(NamedTuple):
    machine: "Machine"
    budget: Budget
    spares: Spares
    buffers: Buffers
    on_lines: Callable[[int, list[str]], None]
    look_up: Callable[[str], ViewCopy | None]


class Crew:
    def __init__(self, spec: Spec, supplies: Supplies) -> None:
        machine, budget, spares, buffers, on_lines, look_up = supplies
        self.ranks: Sequence[int] = range(spec.size)  # those on this host
        self.children: dict[Place, Child] = {}
        self.mailboxes: dict[int, Mailbox] = {}
        self.arrays: dict[int, tuple[Array, ...]] = {}
        self.last_exit = 0
        self._spec = spec
        self._machine = machine
        self._budget = budget
        self._spares = spares
        self._buffers = buffers
        self._on_lines = on_lines
        self._look_up = look_up
        self._epoch = -1
        self._explained: dict[int, set[int]] = {}  # by rank: tickets with a note if all is well
        self._attachments: dict[tuple[int, int], bytes] = {}  # by rank and ticket, as are notes
        self._links: Links | None = None
        self._memory = ExitStack()
        self.view_bytes: dict[int, int] = {}
        self._notes: dict[tuple[int, int], _Note] = {}
        self._news: list[events.Event] = []

        # One descriptor stands for all of the group's, so one task serves it, in a fixed order.
        self._poll = select.epoll()
        self._watched: dict[int, tuple[Place, Callable[[Place], object]]] = {}
        self._completion_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poll.register(self._completion_fd, select.EPOLLIN)

    def fileno(self) -> int:
        """Readable when `gather` has something to do."""
        return self._poll.fileno()

    # Actions.

    def launch(self, order: actions.Launch) -> None:
        spec, epoch, commit = self._spec, order.epoch, order.commit
        self._close_memory()
        self._epoch = epoch
        self._explained = {rank: set() for rank in self.ranks}
        self._links = self._machine.make_links(
            spec, self._budget, commit.round if commit else 0, self.ranks
        )
        self._memory.callback(self._links.close)
        self._links.start()
        for rank in self.ranks:
            view_bytes = commit.snapshots[rank].view_bytes if commit else spec.manifest.view_bytes
            self.mailboxes[rank] = Mailbox(
                spec.manifest.nodes, view_bytes, self._budget, spin=False
            )
            self._memory.callback(self.mailboxes[rank].close)  # rings close before links do
        for place in product(self.ranks, range(spec.manifest.nodes)):
            self.launch_one(place, order)

    def launch_one(self, place: Place, order: actions.Launch | None = None) -> None:
        """Without an order, it joins a mailbox that is in use."""
        commit = order.commit if order else None
        if self._links is None:
            return
        child, rank = self.children.get(place) or self._hire(place), place[0]
        with ExitStack() as stack:
            restore = None
            if commit:
                buffer_fd = self._buffers.get(commit.buffer, rank).reopen_read_only()
                stack.callback(os.close, buffer_fd)
                restore = commit.snapshots[rank], buffer_fd
            stack.enter_context(_delivering(child))
            child.launch(
                self._spec, place, self.mailboxes[rank], self._links, epoch=self._epoch,
                completion_fd=self._completion_fd, restore=restore,
                counters=order.counters[rank] if order and order.counters else None,
                relaunch=order is None or order.epoch > 0 or commit is not None,
            )  # fmt: skip

    def _hire(self, place: Place) -> Child:
        child = self.children[place] = self._spares.take()
        for fd, handler in (
            (child.channel.socket.fileno(), self._read_messages),
            (child.output_fd, self._read_output),
            (child.exit_fd, self._bury),
        ):
            self._watched[fd] = place, handler
            self._poll.register(fd, select.EPOLLIN)
        return child

    def make_buffers(self, count: int) -> None:
        for index, rank in product(range(count), self.view_bytes):
            self._buffers.make(index, rank, self.view_bytes[rank])

    def publish(self, order: actions.Publish) -> None:
        for rank, mailbox in self.mailboxes.items():
            arg = order.arg
            if order.add_view_u32 is not None:
                arg += int.from_bytes(mailbox.view.read(order.add_view_u32, 4), "little")
            if order.buffer is not None:
                self._tell((rank, 0), messages.Lend(), self._buffers.get(order.buffer, rank).fd)
            ticket = mailbox.publish(order.op, arg & U32_MAX, order.limit)
            if order.buffer is not None or order.attachment is not None:
                self._explained[rank].add(ticket)
            if order.attachment is not None:
                self._attachments[rank, ticket & U32_MAX] = order.attachment

    def _tell(self, place: Place, message: messages.ToWorker, *fds: int) -> None:
        if child := self.children.get(place):
            with _delivering(child):
                child.channel.send(message, fds)

    def kill(self, place: Place) -> None:
        if child := self.children.get(place):
            child.kill()

    def release(self) -> None:
        for child in self.children.values():
            child.kill()
        for place in list(self.children):
            self._dismiss(place)
        self._close_memory()

    def _close_memory(self) -> None:
        self._memory.close()
        self._links, self.mailboxes, self._notes, self._attachments = None, {}, {}, {}

    def close(self) -> None:
        self.release()
        self._poll.close()
        os.close(self._completion_fd)

    # Events.

    def gather(self) -> list[events.Event]:
        for fd, _ in self._poll.poll(0):
            if fd == self._completion_fd:
                with suppress(BlockingIOError):
                    os.eventfd_read(fd)
                for rank, mailbox in self.mailboxes.items():
                    if mailbox.open:
                        self._collect(rank)
            elif fd in self._watched:
                place, handler = self._watched[fd]
                handler(place)
        news, self._news = self._news, []
        return news

    def await_newest(self, timeout_s: float) -> list[events.Event]:
        """Block for a lone member's only open ticket, and gather that alone."""
        if self._spec.size == len(self.mailboxes) == 1 == len(self.mailboxes[0].open):
            self._collect(0, timeout_s)
        news, self._news = self._news, []
        return news

    def sample(self) -> list[events.Event]:
        if len(samples := self.samples()) < self._spec.size:
            return []
        return [events.Sampled(tuple(samples[rank] for rank in range(self._spec.size)))]

    def samples(self) -> dict[int, events.Sample]:
        if self._links is None:
            return {}
        return {
            rank: events.Sample(
                round=self._links.relay.released(rank),
                step=mailbox.gauges[0].words[STEP],
                pulses=tuple(node.words[PULSE] for node in mailbox.gauges),
                task_edges=mailbox.task_edges(),
                counters=mailbox.counters(self._spec.manifest.counter_names),
                metrics=mailbox.metrics(),
                round_wait_s=self._links.relay.slept_s(rank),
            )
            for rank, mailbox in self.mailboxes.items()
        }

    def pids(self) -> dict[int, int]:
        return {rank: child.pid for (rank, node), child in self.children.items() if node == 0}

    def hosts(self) -> Sequence[str]:
        """By rank, in a cluster."""
        return ()

    def _collect(self, rank: int, timeout_s: float = 0.0) -> None:
        mailbox, nodes = self.mailboxes[rank], self._spec.manifest.nodes
        completions = []
        for ticket in list(mailbox.open):
            if completion := mailbox.collect(ticket, timeout_s):
                completions.append((ticket, *completion))
            elif nodes == 1:
                break  # never report a later ticket before an earlier one
        if any(status or ticket in self._explained[rank] for ticket, _, status in completions):
            for node in range(nodes):  # only now: a ticket is explained before it is completed
                self._read_messages((rank, node))
        for ticket, result, number in completions:
            self._explained[rank].discard(ticket)
            status = Status(number) if number < len(Status) else Status.LOST
            match self._notes.pop((rank, ticket & U32_MAX), None):
                case messages.Committed(snapshot=snapshot, cost_s=cost_s):
                    event = events.Completed(rank, ticket, result, status, "", snapshot, cost_s)
                case messages.Response(data=data):
                    event = events.Completed(rank, ticket, result, status, response=data)
                case messages.Trouble(text=text):
                    self._news += self.sample()  # which tells the step that it happened in
                    event = events.Completed(rank, ticket, result, status, text)
                case _:
                    event = events.Completed(rank, ticket, result, status)
            self._news.append(event)

    def _read_messages(self, place: Place) -> None:
        child = self.children.get(place)
        if child is None or child.channel.socket.fileno() not in self._watched:
            return
        try:
            for _ in range(_MESSAGES_PER_TURN):
                message, fds = child.channel.receive()
                close_all(fds)
                self._on_message(place, message)
        except BlockingIOError:
            pass
        except (EOFError, OSError):  # it is exiting, and `_bury` will say how
            self._unwatch(child.channel.socket.fileno())
        except ValueError as error:
            self._unwatch(child.channel.socket.fileno())
            self._news.append(events.ProtocolViolation(place, str(error)))

    def _on_message(self, place: Place, message: messages.FromWorker) -> None:
        rank = place[0]
        if message.epoch != self._epoch or rank not in self.mailboxes:
            return  # if it waits for an answer, the next launch is that
        mailbox = self.mailboxes[rank]
        match message:
            case messages.Reserve():
                self._tell(place, messages.Reserved(mailbox.grow(message.view_bytes)))
            case messages.Fetch(ticket=ticket):
                self._tell(place, messages.Attachment(self._attachments.pop((rank, ticket), b"")))
            case messages.Read(group=group):
                try:
                    self._tell(place, messages.Copied(self._look_up(group)))
                except InputError as refusal:
                    self._tell(place, messages.Copied(None, str(refusal)))
            case messages.Ready():
                self.children[place].has_joined = True
                _check_layout(message.arrays, message.view_bytes, mailbox.view.reserved_bytes)
                self.arrays[rank], self.view_bytes[rank] = message.arrays, message.view_bytes
                self._news.append(
                    events.Ready(place, message.has_step, message.view_bytes, message.default_steps)
                )
            case messages.Trouble(ticket=None):
                self._news.append(events.LaunchFailed(place, Status(message.status), message.text))
            case (
                messages.Committed(ticket=ticket)
                | messages.Response(ticket=ticket)
                | messages.Trouble(ticket=int(ticket))
            ):
                if isinstance(message, messages.Committed):
                    saved = message.snapshot
                    _check_layout(saved.arrays, saved.view_bytes, self.view_bytes.get(rank, 0))
                if len(self._notes) > _MESSAGES_PER_TURN * self._spec.size:
                    raise ValueError("it explains tickets that it was never given")
                self._notes[rank, ticket] = message

    def _read_output(self, place: Place) -> bool:
        child = self.children[place]
        data = child.read_output() if child.output_fd in self._watched else None
        if data == b"":
            self._unwatch(child.output_fd)
        if data is not None and (lines := child.output.feed(data)):
            self._on_lines(place[0], lines)
        return bool(data)

    def read_output(self) -> None:
        """Catch up with everything printed so far."""
        for place in self.children:
            self._drain_output(place)

    def _drain_output(self, place: Place) -> None:
        for _ in range(_LAST_READS):
            if not self._read_output(place):
                break

    def _bury(self, place: Place) -> None:
        rank, node = place
        self._read_messages(place)
        self._collect(rank)
        child = self.children[place]
        status = self.last_exit = self._dismiss(place)
        self._news += [*self.sample(), events.Exited(place, status, child.output.last_words())]
        text = (
            f"rank {rank} {messages.name_exit(status)} during the task, which may have run in part"
        )
        self._lose_tickets(rank, self.mailboxes[rank].bury(node), text)
        if not child.has_joined and all(other != rank for other, _ in self.children):
            text = f"rank {rank} cannot start again, so the task did not run; see the daemon's log"
            self._lose_tickets(rank, self.mailboxes[rank].withdraw(), text)

    def _lose_tickets(self, rank: int, tickets: list[int], text: str) -> None:
        for ticket in tickets:
            self._explained[rank].discard(ticket)
            self._attachments.pop((rank, ticket & U32_MAX), None)
            self._notes.pop((rank, ticket & U32_MAX), None)
            self._news.append(events.Completed(rank, ticket, R_NONE, Status.LOST, text))

    def _dismiss(self, place: Place) -> int:
        child = self.children[place]
        child.kill()
        self._drain_output(place)
        if lines := child.output.feed(b""):
            self._on_lines(place[0], lines)
        for fd in (child.channel.socket.fileno(), child.output_fd, child.exit_fd):
            self._unwatch(fd)
        return self.children.pop(place).close()

    def _unwatch(self, fd: int) -> None:
        if self._watched.pop(fd, None):
            self._poll.unregister(fd)


@contextmanager
def _delivering(child: Child) -> Iterator[None]:
    """A worker that cannot be told something is dead or has stopped reading. Its exit follows."""
    try:
        yield
    except (BlockingIOError, ConnectionError):
        child.kill()


def _check_layout(arrays: tuple[Array, ...], view_bytes: int, reserved_bytes: int) -> None:
    inside = (0 <= a.offset <= a.end <= view_bytes for a in arrays)
    if not 0 <= view_bytes <= reserved_bytes or not all(inside):
        raise ValueError("it reports arrays outside its view")
