"""One host's part in the rounds and channels of a group that spans hosts. It does no I/O.

A frame is a rank's slot, for every other host, or news of a channel, for one. Nothing is
acknowledged, since what a broken connection may have lost is still at hand, and a new one starts
with that. A member releases round n + 2 only after all have folded round n, so for rounds it is
each rank's last two frames. For a channel it is the bytes that have not been taken.
"""

import struct
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from meshd.relay.links import Links

_HEAD = struct.Struct("<hh")  # the source, and the target
_EVERYONE = -1


class Frame(NamedTuple):
    target: int
    data: bytes

    def is_for(self, ranks: Collection[int]) -> bool:
        return self.target == _EVERYONE or self.target in ranks


def _frame(source: int, target: int, body: bytes) -> Frame:
    return Frame(target, _HEAD.pack(source, target) + body)


class FrameRelay:
    def __init__(self, links: Links) -> None:
        self.links = links
        self._recent: dict[int, deque[Frame]] = {rank: deque(maxlen=2) for rank in links.ranks}

    def collect(self) -> list[Frame]:
        """Deliver what this host's members have released, and return it for the other hosts."""
        relay, frames = self.links.relay, []
        for rank, recent in self._recent.items():
            for target in relay.flows_due(rank):
                new_bytes = relay.copy_flow(rank, target)
                if target in self._recent:
                    relay.forward_flow(rank, target)
                elif body := relay.flow_frame(rank, target, new_bytes):
                    frames.append(_frame(rank, target, body))
            while relay.due(rank):
                frames.append(_frame(rank, _EVERYONE, relay.next_slot(rank)))
                recent.append(frames[-1])
                relay.copy(rank)
                relay.forward(rank)
        return frames

    def recent(self, their_ranks: Collection[int]) -> list[Frame]:
        relay, most_bytes = self.links.relay, self.links.geometry.channel_bytes
        return [frame for frames in self._recent.values() for frame in frames] + [
            _frame(rank, target, body)
            for rank in self._recent
            for target in their_ranks
            if (body := relay.flow_frame(rank, target, most_bytes))
        ]

    def accept(self, frame: bytes | bytearray, senders_ranks: Collection[int]) -> None:
        """A repeat is passed over."""
        if len(frame) < _HEAD.size:
            return
        (source, target), body = _HEAD.unpack_from(frame), memoryview(frame)[_HEAD.size :]
        relay = self.links.relay
        if source not in senders_ranks:
            return
        if target in self._recent:
            relay.put_flow(source, target, body)
        elif target == _EVERYONE and relay.put(source, body):
            relay.forward(source)
