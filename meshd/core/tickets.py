"""An epoch's open tickets. Members that get the same tickets get them in the same order."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from meshd.core.actions import Action, Publish, Ticket
from meshd.core.events import Completed
from meshd.core.invariant import invariant
from meshd.native import RING_ENTRIES

Purpose = TypeVar("Purpose")


@dataclass
class OpenTicket(Generic[Purpose]):
    purpose: Purpose
    ranks: tuple[int, ...]
    published: list[int]  # by rank: how many tickets came before it
    completions: dict[int, Completed] = field(default_factory=dict)

    def by_rank(self) -> list[Completed]:
        return [self.completions[rank] for rank in sorted(self.completions)]

    def awaits(self, rank: int) -> bool:
        return rank in self.ranks and rank not in self.completions


class Tickets(Generic[Purpose]):
    def __init__(self, size: int, actions: list[Action]) -> None:
        self.open: dict[int, OpenTicket[Purpose]] = {}
        self.owed = [0] * size  # how many each rank has yet to complete
        self.published = [0] * size
        self._everyone = tuple(range(size))
        self._next = 0
        self._actions = actions

    def has_room(self, count: int = 1, ranks: tuple[int, ...] = ()) -> bool:
        """On the rings of these ranks, or else of all. A ring wraps at its oldest open ticket."""
        if self._next + count - next(iter(self.open), self._next) <= RING_ENTRIES:
            return True
        return all(
            self.published[rank] + count - ticket.published[rank] <= RING_ENTRIES
            for ticket in self.open.values()
            for rank in ticket.ranks
            if not ranks or rank in ranks
        )

    def publish(self, purpose: Purpose, ticket: Ticket, ranks: tuple[int, ...] = ()) -> None:
        """To these ranks, or else to all."""
        invariant(self.has_room(1, ranks), "no ring is given more tickets than it holds")
        ranks = ranks or self._everyone
        self.open[self._next] = OpenTicket(purpose, ranks, self.published.copy())
        self._actions.append(Publish(self._next, ticket, ranks))
        self._next += 1
        for rank in ranks:
            self.owed[rank] += 1
            self.published[rank] += 1

    def complete(self, completion: Completed) -> OpenTicket[Purpose] | None:
        """Returns the ticket once each of its ranks has completed it."""
        ticket = self.open[completion.ticket]
        invariant(ticket.awaits(completion.rank), "a rank completes each of its tickets once")
        ticket.completions[completion.rank] = completion
        self.owed[completion.rank] -= 1
        if len(ticket.completions) < len(ticket.ranks):
            return None
        return self.open.pop(completion.ticket)

    def drop(self, purpose: Purpose) -> OpenTicket[Purpose]:
        return self.open.pop(
            next(n for n, ticket in self.open.items() if ticket.purpose == purpose)
        )

    def current(self, rank: int) -> Purpose | None:
        """The oldest ticket that a rank has not completed."""
        return next((t.purpose for t in self.open.values() if t.awaits(rank)), None)

    def has_open(self, purpose: type) -> bool:
        return any(isinstance(ticket.purpose, purpose) for ticket in self.open.values())

    def purposes(self) -> list[Purpose]:
        return [ticket.purpose for ticket in self.open.values()]
