"""What a host does when another one connects to it."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import trio
from msgspec import msgpack

from meshd.cluster import calls, files
from meshd.cluster.dispatcher import ClusterDispatcher
from meshd.cluster.leading.groups import ClusterGroups
from meshd.cluster.leading.pipes import FarPipes
from meshd.cluster.network.interface import Connection, Unreachable
from meshd.cluster.peers import Deposed, answer_for
from meshd.cluster.ranks.hosted import HostedGroups
from meshd.daemon.driver import Driver
from meshd.errors import Error

_OPENINGS = msgpack.Decoder(calls.Opening)
_WAITING_METHODS = "wait", "records", "job_wait", "job_results"


class PeerServer:
    def __init__(
        self, groups: ClusterGroups, hosted: HostedGroups, dispatcher: ClusterDispatcher
    ) -> None:
        self._host = groups.host
        self._groups = groups
        self._hosted = hosted
        self._dispatcher = dispatcher

    async def serve(self, connection: Connection) -> None:
        try:
            await self._converse(connection)
        except* (Unreachable, msgspec.DecodeError):
            pass
        except* Exception:  # it ends this connection, and not the host
            self._host.log.internal_error("meshd")

    async def _converse(self, connection: Connection) -> None:
        while True:
            match _OPENINGS.decode(await connection.receive()):
                case calls.OpenWatch():
                    await connection.receive()
                case calls.OpenPipe() as opening:
                    return await self._open_pipe(connection, opening)
                case calls.OpenWorkers() as opening:
                    return await self._open_workers(connection, opening)
                case call:
                    await connection.send(msgpack.encode(await self._answer(connection, call)))

    async def _open_workers(self, connection: Connection, opening: calls.OpenWorkers) -> None:
        try:
            self._groups.check_term(opening.group_id, opening.term)
            workers = self._hosted.workers_for(opening)
        except Error as error:
            await connection.send(msgpack.encode(answer_for(error)))
        else:
            await workers.answer(connection, opening.received or 0)

    def _led(self, name: str) -> tuple[FarPipes, Driver]:
        if not (leader := self._groups.leader_of(name)) or not leader.dispatcher:
            raise Deposed(f"host {self._host.name} does not lead {name}")
        return leader.pipes, leader.dispatcher.daemon.driver(name)

    async def _open_pipe(self, connection: Connection, opening: calls.OpenPipe) -> None:
        try:
            pipes, driver = self._led(opening.feed.consumer)
            await pipes.take_records(connection, opening, driver)
        except Error as error:
            await connection.send(msgpack.encode(answer_for(error)))

    async def _answer(self, connection: Connection, call: calls.PeerCall) -> calls.Answer:
        """A caller that goes away, as one that waits for a group may, takes its call with it."""

        async def watch() -> None:
            with suppress(Unreachable):
                await connection.receive()
            nursery.cancel_scope.cancel()

        answer = answer_for(Error("the caller has gone"))
        async with trio.open_nursery() as nursery:
            if isinstance(call, calls.GetLog) or getattr(call, "method", "") in _WAITING_METHODS:
                nursery.start_soon(watch)
            try:
                answer = calls.Answer(await self._result(call))
            except Unreachable:
                connection.close()  # the caller cannot know what became of it, as if we had died
            except Error as error:
                answer = answer_for(error)
            except Exception as error:
                answer = answer_for(self._dispatcher.report_bug(error, f"host {self._host.name}"))
            nursery.cancel_scope.cancel()
        return answer

    async def _result(self, call: calls.PeerCall) -> Any:
        match call:
            case calls.ForwardedCall():
                return await self._dispatcher.answer(call)
            case calls.GetView(name):
                return self._groups.readings.view_of(name)
            case calls.GetStacks(group_id):
                return await self._hosted.dump_stacks(group_id)
            case calls.GetPipeFacts(name):
                pipes, driver = self._led(name)
                return pipes.facts_of(driver)
            case calls.GetLog():
                return await self._dispatcher.logs.answer(call)
            case calls.GetImage(digest):
                specs = (spec for leader in self._groups.leaders for spec in leader.specs)
                if not (spec := next((it for it in specs if it.image_digest == digest), None)):
                    raise Error(f"host {self._host.name} no longer has the program's image")
                pack = partial(files.pack_program, Path(spec.image))
                return await self._host.machine.disk.offload(pack)
            case calls.UpdateCopy():
                return await self._groups.take_copy(call)
