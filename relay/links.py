"""The owner's end of a group's exchange pages, and the relay between them."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from enum import StrEnum
from typing import NamedTuple

from meshd import native
from meshd.mailbox.region import Budget, Region, allocate, check_file_limit

ROUND_BOUND_S = 0.1  # the longest that a member waits without giving its caller control

_MAX_SLOT_BYTES = 128 << 10  # both ends of a copy this large still fit a core's own cache
_DIRECT_ROUND_BYTES = 1 << 20  # with no relay to copy them, a few members gain from larger slots
_MAX_SENT_SLOT_BYTES = 256 << 10  # between hosts, each round also costs four wake-ups
_MIN_SLOT_BYTES = 4 << 10
_GROUP_SLOTS_BYTES = 32 << 20
_MAX_CHANNEL_BYTES = 256 << 10
_MIN_CHANNEL_BYTES = 4 << 10
_GROUP_CHANNELS_BYTES = 128 << 20  # if every pair talks. A relay's copies take as much again


class Link(StrEnum):
    RELAY = "relay"
    DIRECT = "direct"


class Geometry(NamedTuple):
    size: int
    slot_bytes: int
    channel_bytes: int
    relayed: bool


def geometry_of(size: int, link: Link = Link.RELAY, *, spans_hosts: bool = False) -> Geometry:
    """A relayed group has 2 * size² slots, and any may have size² channels. So both shrink."""
    relayed = link is Link.RELAY and size > 1
    if relayed:
        most = _MAX_SENT_SLOT_BYTES if spans_hosts else _MAX_SLOT_BYTES
        slot_bytes = min(most, _GROUP_SLOTS_BYTES // (2 * size * size))
    else:
        slot_bytes = max(_MAX_SLOT_BYTES, _DIRECT_ROUND_BYTES // size if size > 1 else 0)
    fair_bytes = min(_MAX_CHANNEL_BYTES, _GROUP_CHANNELS_BYTES // (size * size))
    fair_bytes = max(fair_bytes, _MIN_CHANNEL_BYTES)  # the simulator has larger groups
    return Geometry(
        size=size,
        slot_bytes=max(1, slot_bytes // _MIN_SLOT_BYTES) * _MIN_SLOT_BYTES,
        channel_bytes=1 << fair_bytes.bit_length() - 1,
        relayed=relayed,
    )


class Links:
    """One epoch's pages, whose round counters all start at `last_round`."""

    def __init__(
        self, size: int, link: Link, budget: Budget, last_round: int = 0,
        ranks: Sequence[int] | None = None,
    ) -> None:  # fmt: skip
        """`ranks` are those on this host. Unless that is all, a `FrameRelay` drives the relay."""
        self.ranks = range(size) if ranks is None else ranks
        self._spans_hosts = len(self.ranks) < size
        self.geometry = geometry_of(size, link, spans_hosts=self._spans_hosts)
        self.relayed = self.geometry.relayed
        self._budget = budget
        self._channels_bytes = 0
        self._pages: dict[int, Region] = {}
        self._read_only_fds: list[int] = []
        with ExitStack() as stack:
            self.wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            stack.callback(os.close, self.wake_fd)
            self._doors = Region("doors", size * native.DOOR_BYTES, budget)
            stack.callback(self._doors.close)
            self.doors = self._doors.map()
            for rank in self.ranks:
                self._pages[rank] = self._make_page(stack)
            pages = [self._pages.get(rank) for rank in range(size)]
            self.relay = native.Relay(
                [page.map(whole=True) if page else None for page in pages],
                [page.fd if page else -1 for page in pages],
                self.doors, self.geometry, last_round, self.wake_fd,
            )  # fmt: skip
            stack.callback(self.relay.close)
            self._cleanup = stack.pop_all()

    def _make_page(self, stack: ExitStack) -> Region:
        size_bytes, span_bytes = native.page_bytes(self.geometry)
        check_file_limit(span_bytes, "exchange page")
        page = Region("exchange page", size_bytes, self._budget, span_bytes)
        stack.callback(page.close)
        if not self._budget.lazy:
            allocate(page.fd, 0, size_bytes, "exchange page")
        if not self.relayed:
            self._read_only_fds.append(page.reopen_read_only())
            stack.callback(os.close, self._read_only_fds[-1])
        return page

    def start(self) -> None:
        if self.relayed and not self._spans_hosts:
            self.relay.start()

    def fds_for(self, rank: int) -> list[int]:
        """What a member needs: its page and the relay's bell, or every page; and then the doors."""
        if self.relayed:
            return [self._pages[rank].fd, self.wake_fd, self._doors.fd]
        fds = [*self._read_only_fds, self._doors.fd]
        fds[rank] = self._pages[rank].fd
        return fds

    def slept_s(self, rank: int) -> float:
        """How long it has waited for others. A stopped process does not go on waiting."""
        before_s, so_far_s = self.relay.slept_s(rank)
        return before_s + min(so_far_s, ROUND_BOUND_S)

    def charge_for_channels(self) -> None:
        """Members open them without asking, so they count against the budget afterwards. This
        raises OSError if the system has refused the relay the memory for one."""
        self._charge(self.relay.open_channels() * self.geometry.channel_bytes)

    def _charge(self, size_bytes: int) -> None:
        self._budget.used_bytes += size_bytes - self._channels_bytes
        self._channels_bytes = size_bytes

    def close(self) -> None:
        self._charge(0)
        self._cleanup.close()
