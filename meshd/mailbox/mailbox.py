"""The owner's end of a mailbox: it makes the memory, publishes tickets and collects results."""

import mmap
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from meshd import native
from meshd.errors import Code, Error, InputError
from meshd.mailbox.gauges import RECORD_SLOT_BYTES, Gauges, control_bytes, record_slot
from meshd.mailbox.region import Budget, Region
from meshd.mailbox.tickets import NO_LIMIT, U32_MAX
from meshd.mailbox.view import MAX_VIEW_BYTES

_RING_ENTRIES = native.RING_ENTRIES


class Mailbox:
    """Tickets are numbered without end here, and wrap to 32 bits in the ring."""

    def __init__(
        self, nodes: int, view_bytes: int, budget: Budget, door: tuple[mmap.mmap, int], *,
        spin: bool, first_ticket: int = 0, has_inbox: bool = False,
    ) -> None:  # fmt: skip
        """`door` is the group's doors and the member's rank: a step program sleeps there."""
        with ExitStack() as regions:
            slots_bytes = _RING_ENTRIES * RECORD_SLOT_BYTES if has_inbox else 0
            self.control = Region("control block", control_bytes(nodes) + slots_bytes, budget)
            regions.callback(self.control.close)
            self.view = Region("view", max(view_bytes, mmap.PAGESIZE), budget, MAX_VIEW_BYTES)
            regions.callback(self.view.close)
            memory = self._memory = self.control.map()
            self._regions = regions.pop_all()
        self._ring = native.Publisher(memory, *door, first_ticket, spin)
        self.gauges = [Gauges(memory, node) for node in range(nodes)]
        self.try_call = self._ring.call  # only while no ticket is open
        self.open: dict[int, None] = {}  # published and not collected, oldest first

    @property
    def next_ticket(self) -> int:
        return self._ring.next_ticket()

    def publish(self, op: int, arg: int, limit: int = NO_LIMIT) -> int:
        ticket = self._ring.next_ticket()
        if ticket - _RING_ENTRIES in self.open:
            raise Error(f"the ring already holds {_RING_ENTRIES} open tickets", Code.BUSY)
        self._ring.publish(op, arg, limit)
        self.open[ticket] = None
        return ticket

    def put_records(self, data: bytes) -> None:
        """For the next ticket, which releases them. A worker asks for any that do not fit."""
        if len(data) <= RECORD_SLOT_BYTES:
            self._memory[record_slot(len(self.gauges), self.next_ticket, len(data))] = data

    def leave_open(self) -> int:
        """The ticket of a `try_call` that gave None."""
        self.open[ticket := self.next_ticket - 1] = None
        return ticket

    def collect(self, ticket: int, timeout_s: float = 0.0) -> tuple[int, int] | None:
        """An open ticket's result and status, if it completes in time. That closes it."""
        completion = self._ring.collect(ticket & U32_MAX, timeout_s)
        if completion is not None:
            del self.open[ticket]
        return completion

    def wait(self, ticket: int, timeout_s: float) -> bool:
        """Whether an open ticket completes in time. It stays open."""
        return self._ring.collect(ticket & U32_MAX, timeout_s) is not None

    def hold(self) -> int:
        """Until `end_hold`, the member begins no step at or past the one returned."""
        return self._ring.hold()

    def end_hold(self, limits: Mapping[int, int]) -> None:
        """`limits` are the new ones of open grants, by ticket."""
        for ticket, limit in limits.items():
            self._ring.lower_limit(ticket & U32_MAX, limit)
        self._ring.end_hold()

    def grow(self, view_bytes: int) -> str | None:
        """Reserve more of the view for a worker. Returns the reason if that is refused."""
        try:
            self.view.reserve(min(view_bytes, MAX_VIEW_BYTES))
        except InputError as refusal:
            return str(refusal)
        return None

    def counters(self, names: Sequence[str]) -> dict[str, int]:
        return {
            name: sum(node.counters[index] for node in self.gauges) % 2**64
            for index, name in enumerate(names)
        }

    def task_edges(self) -> tuple[int, ...]:
        """By node: it rises as each task starts and as it ends, so it is odd during one."""
        return tuple(map(self._ring.edges, range(len(self.gauges))))

    def metrics(self) -> dict[str, float]:
        return {name: value for node in self.gauges for name, value in node.metrics().items()}

    def forget_node(self, node: int) -> list[int]:
        """Close and return the tickets that a dead node had taken. Collect its results first."""
        self._ring.forget_node(node)
        lost = [ticket for ticket in self.open if self._ring.claimant(ticket & U32_MAX) == node]
        for ticket in lost:
            del self.open[ticket]
        return lost

    def withdraw(self) -> list[int]:
        """Close and return all open tickets. Only while no node is attached."""
        tickets, self.open = list(self.open), {}
        return tickets

    def close(self) -> None:
        """Tell the nodes to leave. The memory goes when the last of them has."""
        self._ring.close()
        self._regions.close()
