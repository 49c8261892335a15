"""What a script's rank and the daemon say to each other, over a SOCK_SEQPACKET pair.

A message is its class's name and its fields, marshalled. The daemon checks the fields' types.
"""

import array
import marshal
import socket
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

MAX_MESSAGE_BYTES = 128 << 10
MAX_TEXT_CHARS = 1000
_MAX_FDS = 160

# The ops of a script's tickets. A rank completes each at once, and then does what it asks.
OP_PAUSE = 1
OP_CHOOSE = 2

# In stdout and stderr, this and then eight bytes give the rank's count of calls. It is no UTF-8.
OUTPUT_MARK = b"\xff\xc0meshd\xf7\x1d\x9b\xfe"
MARK_OF_FAILURE = 2**63  # whatever follows has not been shown before


class Choice(IntEnum):
    """What a waiting rank could do, if it were told that no other can move."""

    NONE = 0
    FINALIZE = 1  # return from Finalize, if all the others are there too
    SAY_NO = 2  # let a poll fail
    PICK = 3  # take one of several outcomes


class PastCollective(NamedTuple):
    context: int
    number: int  # among those of its communicator
    chain: int  # a checksum of it and all before it
    text: str
    where: str


class History(NamedTuple):
    latest: tuple[PastCollective, ...] = ()
    totals: tuple[tuple[int, int, int], ...] = ()  # each communicator's context, number and chain


# To a rank.


class Assignment(NamedTuple):
    """It carries the descriptors of the control block, the log, and then the links."""

    rank: int
    geometry: tuple[int, int, int, bool]
    spin: bool
    takes_snapshots: bool
    order: int | None
    sync_sends: bool
    folder: bytes  # private to the run
    snapshot: int  # the one that it starts from, or 0
    checks_redo: bool
    has_terminal: bool
    trace_folder: str | None
    wiring: tuple[Any, ...] | None  # if it has ranks on other hosts


class GoOn(NamedTuple):
    """Answers `Joined`, `Paused`, `Forked`, `Unchecked` and `Failing`."""

    granted: bool = True  # the snapshot is kept, or the traceback is wanted


class Fork(NamedTuple):
    """Answers `Paused`."""

    number: int
    last_round: int  # every rank has released it
    sent: tuple[int, ...]  # how many bytes each rank has released to this one


class Typed(NamedTuple):
    """Answers `Debugging`."""

    line: str


# From a rank.


class Joined(NamedTuple):
    pass


class Paused(NamedTuple):
    """It releases nothing until it is answered."""

    by_its_wish: bool  # it is about to start a thread or a process


class Blocked(NamedTuple):
    """It was asked to pause, and has not, since it cannot be forked."""

    obstacle: str


class Forked(NamedTuple):
    """Unless there was an obstacle, it carries a socket to the frozen copy."""

    number: int
    pid: int = 0
    later_cost_s: float = 0.0  # of the page faults that will follow
    obstacle: str | None = None


class Changed(NamedTuple):
    """It has changed a file, for the first time since the last snapshot."""


class Stalled(NamedTuple):
    """Given the counters that it has `seen`, it can do nothing."""

    released: tuple[int, ...]  # by rank: the sum of its channels' counters towards that one
    seen: tuple[int, ...]
    rounds: tuple[int, ...]  # by rank: the last that it has seen released
    calls: tuple[tuple[str, str], ...]  # each waiting thread's call, and its file and line
    in_collective: bool
    may_move: bool  # another thread, or a timeout, may yet end the wait
    choice: Choice
    choices_made: int
    letters: tuple[str, ...]  # the oldest few messages that it has not received
    inbox_is_full: bool
    history: History


class Moving(NamedTuple):
    """It has left the wait that it last reported."""


class Mismatched(NamedTuple):
    """Its collective does not go with another rank's. It waits in that call from now on."""

    reason: str


class Differed(NamedTuple):
    """After a recovery, a call of its has sent other bytes than it did the first time."""

    where: str


class Unchecked(NamedTuple):
    """It is about to end, and has redone nothing that it could compare. It waits, for a kill."""


class Debugging(NamedTuple):
    """It is at a breakpoint."""

    text: bytes
    wish: int


class Ending(NamedTuple):
    history: History


class Failing(NamedTuple):
    """It waits for its turn to print a traceback."""

    status: int
    summary: str
    aborts: bool  # the others are to end at once


# Between the daemon and a frozen copy.


class Wake(NamedTuple):
    """It carries the new rank's channel, lifeline, stdin, stdout and stderr."""


class Woken(NamedTuple):
    pid: int


FromRank = (
    Joined | Paused | Blocked | Forked | Changed | Stalled | Moving | Mismatched | Ending | Failing
    | Differed | Unchecked | Debugging | Woken
)  # fmt: skip
ToRank = Assignment | GoOn | Fork | Typed | Wake


def send(sock: socket.socket, message: FromRank | ToRank, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    data = marshal.dumps((type(message).__name__, _plain(message)), 4)
    sock.sendmsg([data], rights, socket.MSG_NOSIGNAL)


def receive(sock: socket.socket) -> tuple[Any, Any, list[int]]:
    """A message's class, fields and descriptors. Raises EOFError once the other end is gone."""
    fds = array.array("i")
    room = socket.CMSG_SPACE(_MAX_FDS * fds.itemsize)
    data, ancillary, _, _ = sock.recvmsg(MAX_MESSAGE_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    for _, _, rights in ancillary:
        fds.frombytes(rights)
    name, fields = marshal.loads(data)
    return globals()[name], fields, list(fds)


def _plain(value: object) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, str):
        return value[:MAX_TEXT_CHARS].encode(errors="backslashreplace").decode()
    return int(value) if isinstance(value, IntEnum) else value
