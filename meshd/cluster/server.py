"""What a host of a cluster does when another one connects to it."""

from contextlib import suppress
from typing import Any, get_args

import trio

from meshd.cluster import calls
from meshd.cluster.dispatcher import ClusterDispatcher
from meshd.cluster.leading.groups import ClusterGroups
from meshd.cluster.leading.pipes import FarPipes
from meshd.cluster.network.interface import Connection, Unreachable
from meshd.cluster.peers import Deposed
from meshd.cluster.ranks.hosted import HostedGroups
from meshd.cluster.ranks.server import RankServer
from meshd.control import methods
from meshd.daemon.driver import Driver

_WAITING_METHODS = {methods.name_of(it) for it in get_args(methods.Waiting)}


class PeerServer(RankServer):
    def __init__(
        self, groups: ClusterGroups, hosted: HostedGroups, dispatcher: ClusterDispatcher
    ) -> None:
        super().__init__(
            groups.host, hosted, lambda: (spec for it in groups.leaders for spec in it.specs)
        )
        self._groups = groups
        self._dispatcher = dispatcher

    def _led(self, name: str) -> tuple[FarPipes, Driver]:
        if not (leader := self._groups.leader_of(name)) or not leader.dispatcher:
            raise Deposed(f"host {self._host.name} does not lead {name}")
        return leader.pipes, leader.dispatcher.daemon.driver(name)

    async def _take_over(self, connection: Connection, opening: calls.Opening | None) -> None:
        if isinstance(opening, calls.OpenPipe):
            pipes, driver = self._led(opening.feed.consumer)
            await pipes.take_records(connection, opening, driver)
            return
        if isinstance(opening, calls.OpenWorkers):
            self._groups.check_term(opening.group_id, opening.term)
        await super()._take_over(connection, opening)

    async def _answer(self, connection: Connection, call: calls.PeerCall) -> calls.Answer:
        """A caller that goes away, as one that waits for a group may, takes its call with it."""

        async def watch() -> None:
            with suppress(Unreachable):
                await connection.receive()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            if isinstance(call, calls.GetLog) or getattr(call, "method", "") in _WAITING_METHODS:
                nursery.start_soon(watch)
            answer = await super()._answer(connection, call)
            nursery.cancel_scope.cancel()
            return answer
        raise Unreachable("the caller has gone")

    async def _result(self, call: calls.PeerCall) -> Any:
        match call:
            case calls.ForwardedCall():
                return await self._dispatcher.answer(call)
            case calls.GetView(name):
                return self._groups.readings.view_of(name)
            case calls.GetPipeFacts(name):
                pipes, driver = self._led(name)
                return pipes.facts_of(driver)
            case calls.GetLog():
                return await self._dispatcher.logs.answer(call)
            case calls.UpdateCopy():
                return await self._groups.take_copy(call)
        return await super()._result(call)
