"""The owner's end of a group's exchange pages, and the relay between them."""

import os
from contextlib import ExitStack
from enum import StrEnum

from meshd import native
from meshd.mailbox.region import Budget, Region

ROUND_BOUND_S = 0.1

_MAX_SLOT_BYTES = 128 << 10  # both ends of a copy this large still fit a core's own cache
_MIN_SLOT_BYTES = 4 << 10
_GROUP_SLOTS_BYTES = 32 << 20


class Link(StrEnum):
    RELAY = "relay"
    DIRECT = "direct"


def slot_bytes(size: int) -> int:
    """A group has 2 * size² slots, so they shrink as it grows."""
    fair = _GROUP_SLOTS_BYTES // (2 * size * size)
    return max(_MIN_SLOT_BYTES, min(_MAX_SLOT_BYTES, fair - fair % _MIN_SLOT_BYTES))


class Links:
    """One epoch's pages, whose counters all start at `last_round`."""

    def __init__(self, size: int, link: Link, budget: Budget, last_round: int = 0) -> None:
        self.relayed = link is Link.RELAY and size > 1
        self._pages: list[Region] = []
        self._read_only_fds: list[int] = []
        with ExitStack() as stack:
            self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            stack.callback(os.close, self._wake_fd)
            for _ in range(size):
                page = Region("exchange page", native.page_bytes(size, slot_bytes(size)), budget)
                stack.callback(page.close)
                self._pages.append(page)
                if not self.relayed:
                    self._read_only_fds.append(page.reopen_read_only())
                    stack.callback(os.close, self._read_only_fds[-1])
            memory = [page.map() for page in self._pages]
            self.relay = native.Relay(memory, slot_bytes(size), last_round, self._wake_fd)
            stack.callback(self.relay.close)
            self._cleanup = stack.pop_all()

    def start(self) -> None:
        if self.relayed:
            self.relay.start()

    def fds_for(self, rank: int) -> list[int]:
        """What a member needs to join: its page and the relay's bell, or every rank's page."""
        if self.relayed:
            return [self._pages[rank].fd, self._wake_fd]
        fds = self._read_only_fds.copy()
        fds[rank] = self._pages[rank].fd
        return fds

    def close(self) -> None:
        self._cleanup.close()
