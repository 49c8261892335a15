"""The connections that rounds travel on, for each epoch that has ranks on this host."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import trio
from msgspec import msgpack

from meshd.cluster.calls import OpenRounds
from meshd.cluster.network.interface import REDIAL_S, Connection, Network, Transport, Unreachable
from meshd.cluster.peers import Peers
from meshd.cluster.ranks.messages import Placement
from meshd.core.cluster.leadership import SILENCE_S
from meshd.daemon.workers.local import Share
from meshd.relay.frames import FrameRelay
from meshd.relay.links import Links

_LAUNCH_LAG_S = 2 * REDIAL_S  # how long a connection waits for this host's launch of its epoch


class PeerLinks:
    """Of two hosts, the first by name dials."""

    def __init__(self, me: str, network: Network, peers: Peers, nursery: trio.Nursery) -> None:
        self._me = me
        self._network = network
        self._peers = peers
        self._nursery = nursery
        self._epochs: dict[str, tuple[Transport, Placement]] = {}
        self._launched = trio.Event()

    def share_of(self, placement: Placement, on_silence: Callable[[str], None]) -> Share:
        return Share(placement.ranks_on(self._me), partial(self._connect, placement, on_silence))

    @contextmanager
    def _connect(
        self, placement: Placement, on_silence: Callable[[str], None], links: Links
    ) -> Iterator[None]:
        dialling = {host: trio.CancelScope() for host in placement.hosts if host > self._me}
        with closing(self._network.start_transport(FrameRelay(links))) as transport:
            self._epochs[placement.epoch_id] = transport, placement
            self._launched.set()
            self._launched = trio.Event()
            for host, scope in dialling.items():
                self._nursery.start_soon(self._dial, placement.epoch_id, host, scope, on_silence)
            try:
                yield
            finally:
                del self._epochs[placement.epoch_id]
                for scope in dialling.values():
                    scope.cancel()

    async def _dial(
        self, epoch_id: str, host: str, scope: trio.CancelScope, on_silence: Callable[[str], None]
    ) -> None:
        opening, heard_s = msgpack.encode(OpenRounds(epoch_id, self._me)), trio.current_time()
        with scope:
            while True:
                with suppress(Unreachable), closing(await self._peers.dial(host)) as connection:
                    await connection.send(opening)
                    await self._use(connection, epoch_id, host)
                    heard_s = trio.current_time()
                if trio.current_time() > heard_s + SILENCE_S:
                    heard_s = trio.current_time()
                    on_silence(host)
                await trio.sleep(REDIAL_S)

    async def answer(self, connection: Connection, opening: OpenRounds) -> None:
        with trio.move_on_after(_LAUNCH_LAG_S):
            while opening.epoch_id not in self._epochs:
                await self._launched.wait()
        await self._use(connection, opening.epoch_id, opening.host)

    async def _use(self, connection: Connection, epoch_id: str, host: str) -> None:
        if epoch := self._epochs.get(epoch_id):
            transport, placement = epoch
            await transport.use(connection, placement.ranks_on(host))
