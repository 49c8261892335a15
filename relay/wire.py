"""Setting up a member's wire: a line to each rank on another host. `native/wire.h` uses it.

The daemons make the TCP connections. Over each, the two members then shake hands by mutual TLS and
greet each other. Only if both allow it do they go on without encryption.
"""

import select
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from meshd.relay.openssl import Session

Stream = tuple[int, ...]  # the addresses of a `struct stream`

_PLAIN: Stream = 0, 0, 0, 0
_HANDSHAKE_LOOK_S = 0.05  # for a write that had no room; reads end the wait sooner


class Wiring(NamedTuple):
    """One epoch's."""

    hosts: tuple[int, ...]  # by rank
    epoch_id: str
    tls_folder: bytes
    encrypts: bool
    absent: tuple[int, ...] = ()  # the ranks of a script that have ended

    def far_from(self, rank: int) -> list[int]:
        return [other for other, host in enumerate(self.hosts) if host != self.hosts[rank]]

    def carries_slots(self, source: int, target: int) -> bool:
        """One member of each host takes a rank's slots. The members share that work evenly."""
        neighbours = [it for it, host in enumerate(self.hosts) if host == self.hosts[target]]
        return neighbours[self.far_from(target).index(source) % len(neighbours)] == target


def lines_of(
    wiring: Wiring, rank: int, page_fds: Sequence[int], ends: Mapping[int, tuple[int, Stream]]
) -> list[Any]:
    """For `connect`. `ends` has a socket and a stream for each rank that can be reached."""
    lines: list[Any] = [None] * len(wiring.hosts)
    for other in wiring.far_from(rank):
        fd, stream = ends.get(other, (-1, _PLAIN))
        lines[other] = other in ends, wiring.carries_slots(rank, other), fd, page_fds[other], stream
    return lines


class Wire:
    def __init__(self, member: Any, wiring: Wiring, rank: int, fds: Sequence[int]) -> None:
        """`fds` are those of `Links.fds_for`. It returns once all the other ends have joined."""
        from meshd.relay.openssl import Context, Session

        size = len(wiring.hosts)
        knock_fd, sockets = (
            fds[size + 1],
            dict(zip(wiring.far_from(rank), fds[size + 2 :], strict=True)),
        )
        self._cleanup = ExitStack()
        with closing(Context(wiring.tls_folder)) as context:
            sessions = {
                other: self._cleanup.enter_context(
                    closing(Session(context, fd, is_client=rank < other))
                )
                for other, fd in sockets.items()
                if other not in wiring.absent
            }
        ends = {
            other: (sockets[other], sessions[other].as_stream() if encrypts else _PLAIN)
            for other, encrypts in _greet(wiring, rank, sessions, sockets).items()
        }
        poll = self._cleanup.enter_context(select.epoll())
        self.fd = poll.fileno()
        member.connect(self.fd, knock_fd, list(wiring.hosts), lines_of(wiring, rank, fds, ends))

    def close(self) -> None:
        self._cleanup.close()


def _greet(
    wiring: Wiring, rank: int, sessions: Mapping[int, "Session"], sockets: Mapping[int, int]
) -> dict[int, bool]:
    """Says for each line that works whether it stays encrypted. The daemons notice the others."""

    def greeting(source: int, target: int, encrypts: bool) -> bytes:
        return f"{wiring.epoch_id} {source} {target} {int(encrypts)}".encode()

    unwritten, unread, answers = set(sessions), set(sessions), dict[int, bool]()
    poll = select.poll()
    for other in sessions:
        poll.register(sockets[other], select.POLLIN)
    while unread:
        for other in sorted(unread):
            try:
                if other in unwritten and sessions[other].write(
                    greeting(rank, other, wiring.encrypts)
                ):
                    unwritten.remove(other)
                wanted = {greeting(other, rank, it): it for it in (False, True)}
                if other in unwritten or not (heard := sessions[other].read(1000)):
                    continue
                answers[other] = wanted[heard] or wiring.encrypts
            except (ConnectionError, KeyError):
                _hang_up(sockets[other])
            unread.remove(other)
            poll.unregister(sockets[other])
        if unread:
            poll.poll(_HANDSHAKE_LOOK_S * 1000)
    return answers


def _hang_up(fd: int) -> None:
    with suppress(OSError), socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
        copy.shutdown(socket.SHUT_RDWR)
