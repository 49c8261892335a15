"""What the simulator notes down while a plan plays."""

from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from numpy.typing import NDArray

from meshd.errors import Error
from meshd.mailbox.tickets import OP_INPUT, OP_RECORDS, OP_REQUEST
from meshd.sim.plan import PlannedFault
from meshd.worker.snapshot import Snapshot


class Applied(NamedTuple):
    """A client's task, or a record by its number, as a member ran it."""

    step: int
    op: int
    arg: int

    @property
    def data(self) -> bytes | None:
        """A request or an input spells out its argument."""
        return b"%d\n" % self.arg if self.op in (OP_REQUEST, OP_INPUT) else None


History = tuple[Applied, ...]


class Moment(NamedTuple):
    """A member between two steps or tasks. Its state is a function of this alone."""

    step: int
    history: History
    rank: int

    @property
    def cause(self) -> str:
        """What led up to it."""
        if self.history and (last := self.history[-1]).step == self.step:
            if last.op == OP_RECORDS:
                return f"record {last.arg}, before step {self.step}"
            return f"task(op={last.op}, arg={last.arg}) before step {self.step}"
        return f"step {self.step - 1}" if self.step else "init"


class Digests(NamedTuple):
    replicated: int
    local: int


class Capture(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    local: set[str]
    outside: dict[str, str]  # fingerprints of whatever the program keeps beside its view
    relaunched: bool  # it is the first moment since the program was constructed anew


class Sign(Enum):
    BROKEN = auto()  # one of the runtime's invariants
    CONSTRUCTOR = auto()
    REBOUND = auto()  # an attribute no longer refers to the view
    DIVERGED = auto()
    DIFFERS = auto()
    FAILED = auto()
    STUCK = auto()


class Symptom(NamedTuple):
    sign: Sign
    text: str


@dataclass(frozen=True)
class Probe:
    """How closely to look. Commits are always digested."""

    digest: Container[int] = ()  # the steps at which to digest the view
    capture: Container[tuple[int, History]] = ()  # the moments at which to copy everything
    relaunches: bool = False  # also copy everything after each relaunch


@dataclass
class Record:
    symptom: Symptom | None = None
    error: Error | None = None  # what failed the group
    fired: list[tuple[PlannedFault, int]] = field(default_factory=list)  # each with its step
    seen: list[tuple[Moment, Digests]] = field(default_factory=list)
    captures: list[tuple[Moment, Capture]] = field(default_factory=list)
    answers: dict[History, int | bytes] = field(default_factory=dict)  # rank 0's, to each last task
    acknowledged: list[tuple[Applied, int | bytes]] = field(default_factory=list)
    changed_answer: str | None = None
    history: History = ()  # of the last commit
    final: tuple[Snapshot, ...] = ()
    digest: str | None = None  # as status shows it for rank 0 or, with split arrays, for the group
    uses: dict[str, dict[str, None]] = field(default_factory=dict)  # by source: where it was read
    # Of a job.
    job: str | None = None  # its id, once it has been acknowledged
    told_outcomes: set[str] = field(default_factory=set)
    outcomes: list[str] = field(default_factory=list)  # by item, at the end
    # Of pipes, as their far ends see them.
    delivered: dict[str, dict[int, bytes]] = field(default_factory=dict)  # by consumer and number
    producer_id: str | None = None
    offered: int = 0  # records, for its inbox
    received_through: int = 0
    pushed: list[bytes] = field(default_factory=list)  # the last of them, at the end
    stepping_s: float = 0.0  # from rank 0's first step to its last
    bytes_between_hosts: int = 0  # that members have sent
