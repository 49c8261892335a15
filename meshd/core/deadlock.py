"""Telling a deadlock from a slow peer, without a clock.

Each stalled member reports the counters that it has released to every other, and those that it has
seen from every other. Suppose that all have reported, and that each has seen exactly what the
others had released. To be the first to move again, a member would have to see something more, which
only another's move could supply. So none ever moves, however old the reports are.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

from meshd.core.events import Sample
from meshd.core.tickets import Tickets
from meshd.errors import OutOfStep
from meshd.mailbox.tickets import U32_MAX
from meshd.relay.stall import MAX_INBOX_BYTES, SUBGROUPS_DIFFER, Stall, WaitingCall
from meshd.text import name_bytes, name_ranks

_SAME_CALLS = "all members must make the same calls, and call ctx.finish() in the same step"
_MAX_LETTERS_SHOWN = 8


class StallReports:
    """One epoch's."""

    def __init__(self, size: int) -> None:
        # A commit did not count, since these two had counted their messages differently. The
        # receiver will soon report which one is left over.
        self.unbalanced: tuple[int, int] | None = None
        self._size = size
        self._stalls: dict[int, Stall] = {}

    def add(self, rank: int, stall: Stall) -> None:
        self._stalls[rank] = stall
        if left_over := stall.left_over(rank):
            raise OutOfStep(left_over)

    def calls(self) -> dict[int, list[WaitingCall]]:
        return {rank: [stall.call] for rank, stall in self._stalls.items() if stall.call}

    def find_deadlock(self, tickets: Tickets[Any]) -> tuple[int, str] | None:
        def is_current(rank: int, stall: Stall) -> bool:
            has_taken_all = stall.tickets == tickets.published[rank] & U32_MAX
            return bool(stall.call) or (has_taken_all and not tickets.owed[rank])

        stalls = self._stalls
        if not all(starmap(is_current, stalls.items())) or not nothing_can_move(stalls, self._size):
            return None
        if waiting := [rank for rank, stall in stalls.items() if stall.call]:
            return min(waiting), describe_deadlock(stalls)
        if self.unbalanced:
            sender, receiver = self.unbalanced
            raise OutOfStep(f"a message from rank {sender} to rank {receiver} was left over")
        return None


def nothing_can_move(stalls: Mapping[int, Stall], size: int) -> bool:
    return len(stalls) == size and all(
        stall.seen == tuple(stalls[other].released[rank] for other in range(size))
        for rank, stall in stalls.items()
    )


def describe_deadlock(stalls: Mapping[int, Stall]) -> str:
    ranks_by_state: dict[str, list[int]] = {}
    for rank, stall in sorted(stalls.items()):
        state = f"has finished {stall.when}, and is at a hold"
        if stall.call:
            state = f"waits in {stall.call.text} in {stall.when}, at {stall.call.where}"
        ranks_by_state.setdefault(state, []).append(rank)
    lines = [
        f"{'each of ' if len(ranks) > 1 else ''}{name_ranks(ranks)} {state}"
        for state, ranks in ranks_by_state.items()
    ]
    letters = [
        f"{letter.story(rank)}, which has not been received"
        for rank, stall in sorted(stalls.items())
        for letter in stall.letters
    ]
    head = "deadlock: no member can go on"
    return "\n  ".join([head, *lines, *letters[:_MAX_LETTERS_SHOWN]]) + "".join(
        f"\n{cause}" for cause in _likely_causes(stalls)
    )


def _likely_causes(stalls: Mapping[int, Stall]) -> Iterator[str]:
    if full := sorted(rank for rank, stall in stalls.items() if stall.inbox_is_full):
        yield (
            f"Messages that nobody has received fill the inbox of {name_ranks(full)}, whose limit "
            f"is {name_bytes(MAX_INBOX_BYTES)} or the memory left; receive them sooner."
        )
    calls = {rank: stall.call for rank, stall in stalls.items() if stall.call}
    subgroups = {rank: call.subgroup for rank, call in calls.items() if call.subgroup}
    strangers = any(it.in_unknown_subgroup for stall in stalls.values() for it in stall.letters)
    if strangers or any(
        subgroups.get(other, own) != own and rank in subgroups[other]
        for rank, own in subgroups.items()
        for other in own
    ):
        yield f"It seems that {SUBGROUPS_DIFFER}."
    elif any(call.in_round for call in calls.values()):
        yield f"Their collectives do not match: {_SAME_CALLS}."


def find_abandoned_round(members: Sequence[Sample], owed: Sequence[int]) -> tuple[int, str] | None:
    """For members that report no stalls: a rank in a round that others have finished without."""
    front = max(range(len(members)), key=lambda rank: members[rank].round)
    round = members[front].round
    gone = [rank for rank, member in enumerate(members) if not owed[rank] and member.round < round]
    if not gone:
        return None
    return front, (
        f"deadlock: collectives do not match: rank {front} waits in round {round}, which "
        f"{name_ranks(gone)} finished without; all members must make the same calls"
    )
