"""An epoch's open tickets. Every member gets the same ones, in the same order."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from meshd.core.actions import Action, Publish
from meshd.core.events import Completed
from meshd.native import RING_ENTRIES

Purpose = TypeVar("Purpose")


@dataclass
class Ticket(Generic[Purpose]):
    purpose: Purpose
    completions: dict[int, Completed] = field(default_factory=dict)

    def by_rank(self) -> list[Completed]:
        return [self.completions[rank] for rank in sorted(self.completions)]


class Tickets(Generic[Purpose]):
    def __init__(self, size: int, actions: list[Action]) -> None:
        self.open: dict[int, Ticket[Purpose]] = {}
        self.owed = [0] * size  # how many each rank has yet to complete
        self._next = 0
        self._actions = actions

    def has_room(self, count: int = 1) -> bool:
        return self._next + count - next(iter(self.open), self._next) <= RING_ENTRIES

    def publish(self, purpose: Purpose, action: Publish) -> None:
        self.open[self._next] = Ticket(purpose)
        self._next += 1
        self.owed = [count + 1 for count in self.owed]
        self._actions.append(action)

    def complete(self, completion: Completed) -> Ticket[Purpose] | None:
        """Returns the ticket once every member has completed it."""
        ticket = self.open[completion.ticket]
        ticket.completions[completion.rank] = completion
        self.owed[completion.rank] -= 1
        return (
            self.open.pop(completion.ticket) if len(ticket.completions) == len(self.owed) else None
        )

    def drop(self, purpose: Purpose) -> Ticket[Purpose]:
        return self.open.pop(
            next(n for n, ticket in self.open.items() if ticket.purpose == purpose)
        )

    def current(self, rank: int) -> Purpose | None:
        """The oldest ticket that a rank has not completed."""
        return next((t.purpose for t in self.open.values() if rank not in t.completions), None)

    def purposes(self) -> list[Purpose]:
        return [ticket.purpose for ticket in self.open.values()]
