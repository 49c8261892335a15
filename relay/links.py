"""The owner's end of a group's exchange pages, and the relay between them."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from enum import StrEnum

from meshd import native
from meshd.mailbox.region import Budget, Region

ROUND_BOUND_S = 0.1

_MAX_SLOT_BYTES = 128 << 10  # both ends of a copy this large still fit a core's own cache
_DIRECT_ROUND_BYTES = 1 << 20  # with no relay to copy them, a few members gain from larger slots
_MAX_SENT_SLOT_BYTES = 256 << 10  # between hosts, each round also costs four wake-ups
_MIN_SLOT_BYTES = 4 << 10
_GROUP_SLOTS_BYTES = 32 << 20


class Link(StrEnum):
    RELAY = "relay"
    DIRECT = "direct"


def slot_bytes(size: int, link: Link = Link.RELAY, *, spans_hosts: bool = False) -> int:
    """A group has 2 * size² slots, so they shrink as it grows."""
    fair = _GROUP_SLOTS_BYTES // (2 * size * size)
    most = _MAX_SENT_SLOT_BYTES if spans_hosts else _MAX_SLOT_BYTES
    if link is Link.DIRECT and size > 1:
        most = max(most, _DIRECT_ROUND_BYTES // size)
    return max(1, min(most, fair) // _MIN_SLOT_BYTES) * _MIN_SLOT_BYTES


class Links:
    """One epoch's pages, whose counters all start at `last_round`."""

    def __init__(
        self, size: int, link: Link, budget: Budget, last_round: int = 0,
        ranks: Sequence[int] | None = None,
    ) -> None:  # fmt: skip
        """`ranks` are those on this host. Unless that is all, a `FrameRelay` drives the relay."""
        self.relayed = link is Link.RELAY and size > 1
        self.ranks = range(size) if ranks is None else ranks
        self._spans_hosts = len(self.ranks) < size
        self.slot_bytes = slot_bytes(size, link, spans_hosts=self._spans_hosts)
        self._pages: dict[int, Region] = {}
        self._read_only_fds: list[int] = []
        with ExitStack() as stack:
            self.wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            stack.callback(os.close, self.wake_fd)
            for rank in self.ranks:
                page = Region("exchange page", native.page_bytes(size, self.slot_bytes), budget)
                stack.callback(page.close)
                self._pages[rank] = page
                if not self.relayed:
                    self._read_only_fds.append(page.reopen_read_only())
                    stack.callback(os.close, self._read_only_fds[-1])
            memory = [self._pages[r].map() if r in self._pages else None for r in range(size)]
            self.relay = native.Relay(memory, self.slot_bytes, last_round, self.wake_fd)
            stack.callback(self.relay.close)
            self._cleanup = stack.pop_all()

    def start(self) -> None:
        if self.relayed and not self._spans_hosts:
            self.relay.start()

    def fds_for(self, rank: int) -> list[int]:
        """What a member needs to join: its page and the relay's bell, or every rank's page."""
        if self.relayed:
            return [self._pages[rank].fd, self.wake_fd]
        fds = self._read_only_fds.copy()
        fds[rank] = self._pages[rank].fd
        return fds

    def close(self) -> None:
        self._cleanup.close()
