"""The owner's end of a group's exchange pages, and the relay between them."""

import os
import select
from collections.abc import Sequence
from contextlib import ExitStack
from enum import StrEnum
from typing import Any, NamedTuple

from meshd import native
from meshd.mailbox.region import Budget, Region, allocate, check_file_limit, reopen_read_only
from meshd.relay.wire import Wiring

ROUND_BOUND_S = 0.1  # the longest that a member waits without giving its caller control

_MAX_SLOT_BYTES = 128 << 10  # both ends of a copy this large still fit a core's own cache
_DIRECT_ROUND_BYTES = 1 << 20  # with no relay to copy them, a few members gain from larger slots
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


def geometry_of(size: int, link: Link = Link.RELAY) -> Geometry:
    """A relayed group has 2 * size² slots, and any may have size² channels. So both shrink."""
    relayed = link is Link.RELAY and size > 1
    if relayed:
        slot_bytes = min(_MAX_SLOT_BYTES, _GROUP_SLOTS_BYTES // (2 * size * size))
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
        """`ranks` are those on this host. Unless that is all, the link is direct, the other ranks'
        pages are stand-ins, and the members need `lines`."""
        self.ranks = range(size) if ranks is None else ranks
        self.spans_hosts = len(self.ranks) < size
        self.lines: dict[int, dict[int, Any]] = {rank: {} for rank in self.ranks}  # by both ends
        self.wiring: Wiring | None = None  # once every line is there
        self.geometry = geometry_of(size, Link.DIRECT if self.spans_hosts else link)
        self.relayed = self.geometry.relayed
        self._budget = budget
        self._channels_bytes = 0
        self._read_only_fds: list[int] = []
        with ExitStack() as stack:
            self.wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            stack.callback(os.close, self.wake_fd)
            self._doors = Region("doors", size * native.DOOR_BYTES, budget)
            stack.callback(self._doors.close)
            self.doors = self._doors.map()
            self._knock_fd = (
                stack.enter_context(select.epoll()).fileno() if self.spans_hosts else -1
            )
            self._pages = [self._make_page(stack) for _ in range(size)]
            self.relay = native.Relay(
                [page.map(whole=True) for page in self._pages], [page.fd for page in self._pages],
                self.doors, self.geometry, last_round, self.wake_fd, self._knock_fd,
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
            self._read_only_fds.append(reopen_read_only(page.fd))
            stack.callback(os.close, self._read_only_fds[-1])
        return page

    def start(self) -> None:
        if self.relayed or self.spans_hosts:
            self.relay.start()

    @property
    def is_ready(self) -> bool:
        return not self.spans_hosts or self.wiring is not None

    def fds_for(self, rank: int) -> list[int]:
        """What a member needs: its page and the relay's bell, or every page; and then the doors.
        Between hosts, what `Wire` needs follows."""
        if self.relayed:
            return [self._pages[rank].fd, self.wake_fd, self._doors.fd]
        fds = [*self._read_only_fds, self._doors.fd]
        for other, page in enumerate(self._pages):
            if other == rank or other not in self.ranks:
                fds[other] = page.fd
        return fds + self._wire_fds(rank) if self.wiring else fds

    def _wire_fds(self, rank: int) -> list[int]:
        return [self._knock_fd, *(line.fileno() for _, line in sorted(self.lines[rank].items()))]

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
