"""What a member that has waited for a whole bound tells its owner."""

from msgspec import Struct

MAX_INBOX_BYTES = 256 << 20  # once its unreceived messages reach this, a member admits no more
SUBGROUPS_DIFFER = (
    "the ranks disagree about a subgroup: each must list the same ranks, in the same order"
)


class WaitingCall(Struct, frozen=True):
    text: str  # such as "recv(source=1, tag=0)"
    where: str  # its file and line
    in_round: bool = False
    subgroup: tuple[int, ...] | None = None


class Letter(Struct, frozen=True):
    """A message that has reached a member, and has not been received."""

    source: int
    what: str  # such as "a message with tag 3"
    when: str  # such as "step 7"
    is_left_over: bool  # the member has finished the step that it belongs to
    in_unknown_subgroup: bool

    def story(self, holder: int) -> str:
        return f"rank {self.source} sent rank {holder} {self.what} in {self.when}"

    def as_left_over(self, holder: int) -> str:
        advice = (
            SUBGROUPS_DIFFER
            if self.in_unknown_subgroup
            else "a message must be received in the step that sent it"
        )
        return f"a message was left over: {self.story(holder)}, and it was never received; {advice}"


class Stall(Struct, frozen=True):
    """Given the counters that it has `seen`, the member can do nothing."""

    call: WaitingCall | None  # None at a hold
    when: str  # what it is in, or has come to the end of
    tickets: int  # how many it has taken, modulo 2³²
    released: tuple[int, ...]  # by rank: the sum of the counters that it has released to that one
    seen: tuple[int, ...]  # and of that one's counters that have reached it
    letters: tuple[Letter, ...]  # the oldest few of each source
    inbox_is_full: bool

    def left_over(self, rank: int) -> str | None:
        return next((it.as_left_over(rank) for it in self.letters if it.is_left_over), None)
