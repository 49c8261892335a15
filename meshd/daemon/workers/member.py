"""One rank's mailbox, and what its workers have said about its open tickets."""

from dataclasses import dataclass

from meshd.core.actions import Publish
from meshd.core.events import Completed
from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.region import read_bytes
from meshd.mailbox.tickets import NO_LIMIT, OP_TASK, R_NONE, U32_MAX, TicketStatus
from meshd.mailbox.view import Array
from meshd.worker import messages

Note = messages.Committed | messages.Response | messages.Trouble
Result = tuple[int, int, int]  # a ticket, its result and its status

_STATUSES = {int(status): status for status in TicketStatus}


@dataclass(frozen=True)
class ViewLayout:
    size_bytes: int
    arrays: tuple[Array, ...]

    def check(self, reserved_bytes: int) -> None:
        inside = (0 <= array.offset <= array.end <= self.size_bytes for array in self.arrays)
        if not 0 <= self.size_bytes <= reserved_bytes or not all(inside):
            raise ValueError("it reports arrays outside its view")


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
        self._open: dict[int, _Open] = {}  # by the ticket's 32 bits

    def publish(self, order: Publish) -> None:
        ticket, mailbox = order.ticket, self.mailbox
        arg = ticket.arg
        if ticket.add_view_u32 is not None:
            arg += int.from_bytes(read_bytes(mailbox.view.fd, ticket.add_view_u32, 4), "little")
        on_ring = mailbox.publish(ticket.op, arg & U32_MAX, ticket.limit)
        is_explained = ticket.limit != NO_LIMIT and ticket.op != OP_TASK
        limit = ticket.limit if ticket.limit != NO_LIMIT and ticket.op == OP_TASK else None
        self._open[on_ring & U32_MAX] = _Open(order.number, is_explained, ticket.attachment, limit)

    def end_hold(self, limit: int) -> None:
        past = [ticket for ticket, it in self._open.items() if (it.grant_limit or 0) > limit]
        for ticket in past:
            self._open[ticket].grant_limit = limit
        self.mailbox.end_hold(dict.fromkeys(past, limit))

    def attachment(self, ticket: int) -> bytes:
        return self._opened(ticket).attachment or b""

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
