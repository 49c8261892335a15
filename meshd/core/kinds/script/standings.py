"""Where each of a script's ranks stands in one epoch, and what follows from that.

`meshd.core.deadlock` has the proof that nothing can move. A rank that has ended never moves, and
the daemon reads what it had released.
"""

from collections import defaultdict
from collections.abc import Iterator

from meshd.core.events import Counters
from meshd.script.messages import Choice, History, PastCollective, Stalled
from meshd.text import name_ranks

_SAME_CALLS = "all ranks of a communicator must make the same collective calls, in the same order"
_MAX_LETTERS_SHOWN = 8


class Standings:
    def __init__(self, size: int) -> None:
        self.stalls: dict[int, Stalled] = {}
        self.ended: dict[int, Counters] = {}
        self.histories: dict[int, History] = {}
        self._size = size

    @property
    def all_wait_or_have_ended(self) -> bool:
        return len(self.stalls.keys() | self.ended.keys()) == self._size

    @property
    def nothing_moves(self) -> bool:
        def released(by: int, to: int) -> int:
            if counters := self.ended.get(by):
                return counters.sent[to] + counters.taken[to]
            return self.stalls[by].released[to]

        def has_seen_its_round(rank: int, of: int) -> bool:
            """Slots from other hosts come through a neighbour, and that one may have ended. Then
            no later round can end anyway."""
            own = self.stalls[rank].rounds[rank]
            theirs = self.ended[of].round if of in self.ended else self.stalls[of].rounds[of]
            is_hopeless = any(it.round < own for it in self.ended.values())
            return is_hopeless or self.stalls[rank].rounds[of] >= min(own, theirs)

        return self.all_wait_or_have_ended and all(
            stall.seen[other] == released(other, rank) and has_seen_its_round(rank, other)
            for rank, stall in self.stalls.items()
            for other in range(self._size)
            if other != rank
        )

    def take_choosers(self) -> list[int]:
        """Once nothing moves: who is to go on. It depends on the ranks' states alone."""
        stalls = self.stalls
        choosers = []
        if all(stall.choice is Choice.FINALIZE for stall in stalls.values()):
            choosers = list(stalls)
        elif able := [rank for rank, stall in stalls.items() if stall.choice > Choice.FINALIZE]:
            choosers = [min(able, key=lambda it: (-stalls[it].choice, stalls[it].choices_made, it))]
        for rank in choosers:
            del stalls[rank]
        return choosers

    def deadlock(self) -> str | None:
        """Once nothing moves, and nobody can choose."""
        if not self.stalls or any(stall.may_move for stall in self.stalls.values()):
            return None
        letters = [
            f"{letter}, which has not been received"
            for _, stall in sorted(self.stalls.items())
            for letter in stall.letters
        ]
        lines = ["deadlock: no rank can go on", *self._states(), *letters[:_MAX_LETTERS_SHOWN]]
        text = "\n  ".join(lines)
        if full := sorted(rank for rank, stall in self.stalls.items() if stall.inbox_is_full):
            text += (
                f"\nMessages that nobody has received fill the inbox of {name_ranks(full)}; "
                "receive them sooner."
            )
        elif any(stall.in_collective for stall in self.stalls.values()):
            text += f"\nTheir collectives do not match: {_SAME_CALLS}."
        return text

    def mismatch(self, reason: str) -> str:
        head = f"the ranks' collectives do not match: {reason}"
        return (
            "\n  ".join([head, *self._states()])
            + f"\nNote that {_SAME_CALLS}, on buffers that fit."
        )

    def ended_out_of_step(self) -> bool:
        totals: dict[int, tuple[int, int]] = {}
        return any(
            totals.setdefault(context, (number, chain)) != (number, chain)
            for history in self.histories.values()
            for context, number, chain in history.totals
        )

    def _states(self) -> Iterator[str]:
        differing = self._first_that_differ()
        ranks_by_state: defaultdict[str, list[int]] = defaultdict(list)
        for rank in range(self._size):
            stall, past = self.stalls.get(rank), differing.get(rank)
            state = "has ended" if rank in self.ended else "is running"
            if stall:
                state = " and ".join(f"waits in {text} at {where}" for text, where in stall.calls)
            if past and not (stall and past.where in dict(stall.calls).values()):
                state = f"called {past.text} at {past.where}, and {state}"
            ranks_by_state[state].append(rank)
        for state, ranks in ranks_by_state.items():
            yield f"{'each of ' if len(ranks) > 1 else ''}{name_ranks(ranks)} {state}"

    def _first_that_differ(self) -> dict[int, PastCollective]:
        """A rank that only sends, such as a broadcast's root, may be well past its mistake."""
        calls: defaultdict[tuple[int, int], dict[int, PastCollective]] = defaultdict(dict)
        counts: defaultdict[int, list[int]] = defaultdict(list)
        for rank, history in self.histories.items():
            for past in history.latest:
                calls[past.number, past.context][rank] = past
            for context, number, _ in history.totals:
                counts[context].append(number)
        for (number, context), by_rank in sorted(calls.items()):
            is_lacking = min(counts[context], default=number) < number
            if is_lacking or len({past.chain for past in by_rank.values()}) > 1:
                return by_rank
        return {}
