"""One host's part in the rounds of a group that spans hosts. It does no I/O.

A frame is a rank and its slot, stamp and all. Each goes once to every other host, in order. Nothing
is acknowledged: a member releases round n + 2 only after all have folded round n, so whatever a
broken connection has lost is among each rank's last two frames, and a new one starts with those.
"""

from collections import deque
from collections.abc import Collection

from meshd.relay.links import Links

_RANK_BYTES = 4


class FrameRelay:
    def __init__(self, links: Links) -> None:
        self.links = links
        self._recent: dict[int, deque[bytes]] = {rank: deque(maxlen=2) for rank in links.ranks}

    def collect(self) -> list[bytes]:
        """Deliver what this host's members have released, and return it for the other hosts."""
        relay, frames = self.links.relay, []
        for rank, recent in self._recent.items():
            while relay.due(rank):
                frames.append(rank.to_bytes(_RANK_BYTES, "little") + relay.next_slot(rank))
                recent.append(frames[-1])
                relay.copy(rank)
                relay.forward(rank)
        return frames

    def recent(self) -> list[bytes]:
        return [frame for frames in self._recent.values() for frame in frames]

    def accept(self, frame: bytes | bytearray, senders_ranks: Collection[int]) -> None:
        """A repeat is passed over."""
        rank, relay = int.from_bytes(frame[:_RANK_BYTES], "little"), self.links.relay
        if rank in senders_ranks and relay.put(rank, memoryview(frame)[_RANK_BYTES:]):
            relay.forward(rank)
