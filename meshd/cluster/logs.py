"""Each host keeps a copy of what the others log about their groups.

So `logs` is whole through any daemon, and its position stays good through a takeover.
"""

from contextlib import suppress

import msgspec
import trio

from meshd.cluster.calls import GetLog
from meshd.cluster.membership.membership import Membership
from meshd.cluster.peers import Peers
from meshd.daemon.log import Log, LogLine
from meshd.errors import Error

Answer = tuple[str, list[tuple[int, LogLine]]]  # the host's boot, and lines with their positions

_PAUSE_S = 0.05
_RETRY_S = 0.5
_CATCHING_UP_S = 1.0


class ClusterLogs:
    def __init__(self, log: Log, boot: str, membership: Membership, peers: Peers) -> None:
        self._log = log
        self._boot = boot
        self._membership = membership
        self._peers = peers
        self._copied: dict[str, tuple[str, int]] = {}  # by host: its boot, and how far

    def _others(self) -> list[str]:
        return sorted(self._membership.state.hosts.keys() - {self._membership.me.holder.name})

    async def answer(self, call: GetLog) -> Answer:
        after = call.after if call.boot == self._boot else 0
        while not (lines := self._log.own_lines(after)) and call.waits:
            await self._log.changed.wait()
        return self._boot, lines

    async def follow(self) -> None:
        async def follow_host(name: str) -> None:
            while name in self._others():
                await trio.sleep(_PAUSE_S if await self._copy(name, waits=True) else _RETRY_S)
            followed.remove(name)

        followed: set[str] = set()
        async with trio.open_nursery() as nursery:
            while True:
                for name in set(self._others()) - followed:
                    followed.add(name)
                    nursery.start_soon(follow_host, name)
                await self._membership.changed()

    async def catch_up(self) -> None:
        with trio.move_on_after(_CATCHING_UP_S):
            async with trio.open_nursery() as nursery:
                for name in self._others():
                    nursery.start_soon(lambda it: self._copy(it, waits=False), name)

    async def _copy(self, name: str, *, waits: bool) -> bool:
        with suppress(Error):
            answer = await self._peers.call(name, GetLog(*self._copied.get(name, ("", 0)), waits))
            boot, lines = msgspec.convert(answer, Answer)
            known_boot, after = self._copied.get(name, ("", 0))
            if new := [it for it in lines if boot != known_boot or it[0] > after]:
                self._copied[name] = boot, new[-1][0]
                self._log.add_copies([line for _, line in new])
            return True
        return False
