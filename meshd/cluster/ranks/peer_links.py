"""The connections between members, for each epoch that has ranks on this host.

Each pair of members on two hosts has a *line*. The daemons make it, and keep it open, so that it
does not break just because a worker dies. Each pair of hosts also has a *watch*: an idle connection
that notices when they lose each other, which a busy line would take minutes to.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import trio
from msgspec import msgpack

from meshd.cluster.calls import OpenWatch
from meshd.cluster.network.interface import REDIAL_S, Line, LineId, Network, Unreachable
from meshd.cluster.peers import Peers
from meshd.cluster.ranks.messages import Placement
from meshd.core import events
from meshd.core.cluster.leadership import SILENCE_S
from meshd.daemon.bell import Bell
from meshd.daemon.workers.interface import OnLines, Share
from meshd.relay.links import Links
from meshd.relay.wire import Wiring

_LAUNCH_LAG_S = 2.0  # how long a connection waits for this host's launch of its epoch
_DIALLED_AT_ONCE = 8


class _Epoch:
    def __init__(self, links: Links, wiring: Wiring, on_lines: OnLines) -> None:
        self.ended = trio.Event()
        self.missing = {(rank, far) for rank in links.ranks for far in wiring.far_from(rank)}
        self._links = links
        self._wiring = wiring
        self._on_lines = on_lines

    async def hold(self, line: Line, rank: int, far: int) -> None:
        """Until the epoch ends."""
        self.missing.remove((rank, far))
        self._links.lines[rank][far] = line
        if not self.missing:
            self._links.wiring = self._wiring
            self._on_lines(None)

        async def report_break() -> None:
            await line.wait_broken()
            if not self.ended.is_set():
                self._on_lines(events.LineBroke(rank, far))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(report_break)
            await self.ended.wait()
            nursery.cancel_scope.cancel()


class PeerLinks:
    """Of two hosts, the first by name dials."""

    def __init__(self, me: str, network: Network, peers: Peers, nursery: trio.Nursery) -> None:
        self._me = me
        self._network = network
        self._peers = peers
        self._nursery = nursery
        self._epochs: dict[str, _Epoch] = {}
        self._launched = Bell()

    def share_of(self, placement: Placement, on_silence: Callable[[str], None]) -> Share:
        connect = partial(self._connect, placement, on_silence)
        return Share(placement.ranks_on(self._me), placement.host_numbers, connect)

    @contextmanager
    def _connect(
        self, placement: Placement, on_silence: Callable[[str], None], links: Links,
        on_lines: OnLines,
    ) -> Iterator[None]:  # fmt: skip
        wiring = Wiring(placement.host_numbers, placement.epoch_id, *self._network.line_security)
        epoch = self._epochs[placement.epoch_id] = _Epoch(links, wiring, on_lines)
        self._launched.ring()
        self._nursery.start_soon(self._dial_all, epoch, placement, on_silence)
        try:
            yield
        finally:
            del self._epochs[placement.epoch_id]
            epoch.ended.set()

    async def _dial_all(
        self, epoch: _Epoch, placement: Placement, on_silence: Callable[[str], None]
    ) -> None:
        async with trio.open_nursery() as nursery:
            for host in sorted(it for it in set(placement.hosts) if it > self._me):
                nursery.start_soon(self._watch, host, on_silence)
                turns = trio.Semaphore(_DIALLED_AT_ONCE)
                for rank, far in sorted(epoch.missing):
                    if placement.hosts[far] == host:
                        line_id = LineId(placement.epoch_id, rank, far)
                        nursery.start_soon(self._dial, epoch, host, line_id, turns)
            await epoch.ended.wait()
            nursery.cancel_scope.cancel()

    async def _dial(self, epoch: _Epoch, host: str, line_id: LineId, turns: trio.Semaphore) -> None:
        line = None
        async with turns:
            while not line:
                try:
                    line = await self._peers.dial_line(host, line_id)
                except Unreachable:
                    await trio.sleep(REDIAL_S)
        with closing(line):
            if not epoch.ended.is_set():
                await epoch.hold(line, line_id.source, line_id.target)

    async def _watch(self, host: str, on_silence: Callable[[str], None]) -> None:
        heard_s = trio.current_time()
        while True:
            with suppress(Unreachable), closing(await self._peers.dial(host)) as connection:
                await connection.send(msgpack.encode(OpenWatch()))
                with suppress(Unreachable):
                    await connection.receive()
                heard_s = trio.current_time()
            if trio.current_time() > heard_s + SILENCE_S:
                heard_s = trio.current_time()
                on_silence(host)
            await trio.sleep(REDIAL_S)

    async def _await_epoch(self, epoch_id: str) -> _Epoch | None:
        with trio.move_on_after(_LAUNCH_LAG_S):
            while epoch_id not in self._epochs:
                await self._launched.wait()
        return self._epochs.get(epoch_id)

    async def answer_line(self, line: Line, line_id: LineId) -> None:
        """Only hosts of the group know its epoch's id, so nobody else is answered."""
        epoch = await self._await_epoch(line_id.epoch_id)
        if epoch and (line_id.target, line_id.source) in epoch.missing:
            line.accept()
            await epoch.hold(line, line_id.target, line_id.source)
