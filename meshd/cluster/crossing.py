"""An epoch's connections to the other hosts, which its rounds travel on."""

import trio

from meshd.cluster import messages
from meshd.cluster.network import Connection, Courier


class Crossing:
    """Of two hosts, the first by name dials."""

    def __init__(self, courier: Courier, placing: messages.Placing) -> None:
        self.courier = courier
        self.placing = placing
        self.scope = trio.CancelScope()

    async def use(self, connection: Connection, host: str) -> None:
        await self.courier.use(connection, self.placing.ranks_on(host))
