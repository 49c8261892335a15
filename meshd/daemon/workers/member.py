"""One rank's mailbox, and what its workers have said about its open tickets."""

from dataclasses import dataclass
from functools import cached_property

from meshd.core.actions import Publish
from meshd.core.events import Completed
from meshd.mailbox.gauges import PUSH_MESSAGES
from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.region import read_bytes
from meshd.mailbox.tickets import NO_LIMIT, OP_RECORDS, OP_TASK, R_NONE, U32_MAX, TicketStatus
from meshd.mailbox.view import MAX_VIEW_BYTES, Array, end_of
from meshd.worker import messages
from meshd.worker.snapshot import Snapshot

Note = messages.Committed | messages.Response | messages.Trouble
Result = tuple[int, int, int]  # a ticket, its result and its status

_STATUSES = {int(status): status for status in TicketStatus}


@dataclass(frozen=True)
class ViewLayout:
    size_bytes: int
    arrays: tuple[Array, ...]

    @cached_property
    def in_view(self) -> tuple[Array, ...]:
        return tuple(array for array in self.arrays if array.in_view)

    @cached_property
    def state_bytes(self) -> int:
        """With the arrays that the program kept outside its view when it was launched."""
        return end_of(self.arrays, self.size_bytes)

    @property
    def most_state_bytes(self) -> int:
        return self.size_bytes if self.in_view == self.arrays else MAX_VIEW_BYTES

    def check(self, reserved_bytes: int) -> None:
        if not 0 <= self.size_bytes <= reserved_bytes or not all(map(self._holds, self.arrays)):
            raise ValueError("it reports arrays outside its view")

    def describes(self, saved: Snapshot) -> bool:
        theirs = ViewLayout(saved.view_bytes, saved.arrays)
        same_view = (theirs.size_bytes, theirs.in_view) == (self.size_bytes, self.in_view)
        return same_view and all(self._holds(it) for it in saved.arrays if not it.in_view)

    def _holds(self, array: Array) -> bool:
        if array.in_view:
            return 0 <= array.offset <= array.end <= self.size_bytes
        return self.size_bytes <= array.offset <= array.end <= self.most_state_bytes


@dataclass(slots=True)
class _Open:
    number: int  # the core's. A ring counts only the tickets that are addressed to it
    is_explained: bool  # a note comes with it even if all is well
    attachment: bytes | None
    grant_limit: int | None
    note: Note | None = None


class LocalMember:
    def __init__(self, rank: int, mailbox: Mailbox) -> None:
        self.rank = rank
        self.mailbox = mailbox
        self.layout: ViewLayout | None = None  # once its program is constructed
        self.may_offer = False  # it has been asked to commit, and has not asked for room yet
        self.push_messages = 0  # that have been read
        self._open: dict[int, _Open] = {}  # by the ticket's 32 bits

    def publish(self, order: Publish) -> None:
        ticket, mailbox = order.ticket, self.mailbox
        arg = ticket.arg
        if ticket.add_view_u32 is not None:
            arg += int.from_bytes(read_bytes(mailbox.view.fd, ticket.add_view_u32, 4), "little")
        if ticket.op == OP_RECORDS and ticket.attachment:
            mailbox.put_records(ticket.attachment)
        on_ring = mailbox.publish(ticket.op, arg & U32_MAX, ticket.limit)
        is_explained = ticket.limit != NO_LIMIT and ticket.op not in (OP_TASK, OP_RECORDS)
        limit = ticket.limit if ticket.limit != NO_LIMIT and ticket.op == OP_TASK else None
        self._open[on_ring & U32_MAX] = _Open(order.number, is_explained, ticket.attachment, limit)

    def end_hold(self, limit: int) -> None:
        past = [ticket for ticket, it in self._open.items() if (it.grant_limit or 0) > limit]
        for ticket in past:
            self._open[ticket].grant_limit = limit
        self.mailbox.end_hold(dict.fromkeys(past, limit))

    def attachment(self, ticket: int) -> bytes:
        return self._opened(ticket).attachment or b""

    def number_of(self, ticket: int) -> int:
        return self._opened(ticket).number

    def add_note(self, ticket: int, note: Note) -> None:
        self._opened(ticket).note = note

    def _opened(self, ticket: int) -> _Open:
        if ticket not in self._open:
            raise ValueError("it speaks of a ticket that it was never given")
        return self._open[ticket]

    def await_task(self, timeout_s: float) -> bool:
        tasks = (n for n, it in reversed(self._open.items()) if it.grant_limit is None)
        return (ticket := next(tasks, None)) is not None and self.mailbox.wait(ticket, timeout_s)

    def collect(self) -> list[Result]:
        mailbox, results = self.mailbox, []
        for ticket in list(mailbox.open):
            if completion := mailbox.collect(ticket):
                results.append((ticket & U32_MAX, *completion))
            elif len(mailbox.gauges) == 1:
                break  # never report a later ticket before an earlier one
        return results

    def has_notes_for(self, results: list[Result]) -> bool:
        """A worker sends a note before it completes the ticket, so it can be read by now."""
        if results and self.push_messages != sum(
            it.words[PUSH_MESSAGES] for it in self.mailbox.gauges
        ):
            return True
        return any(status or self._open[ticket].is_explained for ticket, _, status in results)

    def close_ticket(self, ticket: int, result: int, status_code: int) -> Completed:
        opened, status = self._open.pop(ticket), _STATUSES.get(status_code, TicketStatus.LOST)
        rank, number = self.rank, opened.number
        match opened.note:
            case messages.Committed(snapshot=snapshot, cost_s=cost_s, traffic=traffic):
                return Completed(rank, number, result, status, "", snapshot, cost_s, None, traffic)
            case messages.Response(data=data):
                return Completed(rank, number, result, status, response=data)
            case messages.Trouble(text=text):
                return Completed(rank, number, result, status, text)
        return Completed(rank, number, result, status)

    def lose(self, tickets: list[int], text: str) -> list[Completed]:
        numbers = (self._open.pop(ticket & U32_MAX).number for ticket in tickets)
        return [Completed(self.rank, number, R_NONE, TicketStatus.LOST, text) for number in numbers]
