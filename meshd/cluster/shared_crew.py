"""One host's share of a group: its ranks, and their connections to the ranks elsewhere."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING

import trio
from msgspec import msgpack
from msgspec.structs import replace

from meshd.cluster import messages
from meshd.cluster.crossing import Crossing
from meshd.cluster.network import REDIAL_S, SILENCE_S, Unreachable
from meshd.core import actions
from meshd.daemon.crew import Crew, Supplies
from meshd.program.spec import Spec
from meshd.relay.frames import FrameRelay
from meshd.relay.links import Link

if TYPE_CHECKING:
    from meshd.cluster.cluster import Cluster


class SharedCrew(Crew, ABC):
    def __init__(self, cluster: "Cluster", spec: Spec, supplies: Supplies) -> None:
        super().__init__(spec, supplies)
        self.placing = messages.Placing("", ())
        self._cluster = cluster
        self._own_link = spec.link

    @abstractmethod
    def out_of_reach(self, host: str) -> None: ...

    def launch_share(self, order: actions.Launch, placing: messages.Placing) -> None:
        cluster, self.placing = self._cluster, placing
        self.ranks = placing.ranks_on(cluster.name)
        for place in [place for place in self.children if place[0] not in self.ranks]:
            self._dismiss(place)
        spans_hosts = len(self.ranks) < self._spec.size
        self._spec = replace(self._spec, link=Link.RELAY if spans_hosts else self._own_link)
        Crew.launch(self, order)
        if spans_hosts and self._links:
            crossing = Crossing(cluster.network.start_courier(FrameRelay(self._links)), placing)
            cluster.crossings[placing.epoch_id] = crossing
            self._memory.callback(cluster.crossings.pop, placing.epoch_id)
            self._memory.callback(crossing.courier.close)
            self._memory.callback(crossing.scope.cancel)
            cluster.nursery.start_soon(self._dial_all, crossing)

    async def _dial_all(self, crossing: Crossing) -> None:
        with crossing.scope:
            async with trio.open_nursery() as nursery:
                for host in sorted(set(crossing.placing.hosts)):
                    if host > self._cluster.name:
                        nursery.start_soon(self._keep_dialling, crossing, host)

    async def _keep_dialling(self, crossing: Crossing, host: str) -> None:
        opening = msgpack.encode(messages.OpenRounds(crossing.placing.epoch_id, self._cluster.name))
        heard_s = trio.current_time()
        while True:
            with suppress(Unreachable):
                connection = await self._cluster.peers.dial(host)
                try:
                    await connection.send(opening)
                    await crossing.use(connection, host)
                finally:
                    connection.close()
                heard_s = trio.current_time()
            if trio.current_time() > heard_s + SILENCE_S:
                heard_s = trio.current_time()
                self.out_of_reach(host)
            await trio.sleep(REDIAL_S)
