"""What a host does when another one connects to it."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import trio
from msgspec import msgpack

from meshd.cluster import files, messages, mirror
from meshd.cluster.network import REDIAL_S, Connection, Unreachable
from meshd.cluster.outpost import Outpost
from meshd.cluster.peers import Deposed, answer_for
from meshd.errors import Code, Error

if TYPE_CHECKING:
    from meshd.cluster.cluster import Cluster

_OPENINGS = msgpack.Decoder(messages.Opening)


class Server:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster

    async def serve(self, connection: Connection) -> None:
        with suppress(Unreachable, msgspec.DecodeError):
            while True:
                match _OPENINGS.decode(await connection.receive()):
                    case messages.OpenRounds(epoch_id, host):
                        return await self._join_rounds(connection, epoch_id, host)
                    case messages.OpenLine() as opening:
                        try:
                            outpost = self._outpost_for(opening)
                        except Error as error:
                            return await connection.send(msgpack.encode(answer_for(error)))
                        return await outpost.answer(connection, opening.received or 0)
                    case call:
                        await connection.send(msgpack.encode(await self._answer(connection, call)))

    async def _join_rounds(self, connection: Connection, epoch_id: str, host: str) -> None:
        with trio.move_on_after(2 * REDIAL_S):  # our own launch may be just behind
            while epoch_id not in self._cluster.crossings:
                await trio.sleep(REDIAL_S / 10)
        if crossing := self._cluster.crossings.get(epoch_id):
            await crossing.use(connection, host)

    def _outpost_for(self, opening: messages.OpenLine) -> Outpost:
        async def run() -> None:
            try:
                await outpost.run()
            finally:
                del self._cluster.outposts[opening.line_id]

        self._cluster.check_term(opening.group_id, opening.term)
        if opening.line_id in self._cluster.outposts:
            return self._cluster.outposts[opening.line_id]
        if opening.received is not None:
            raise Error("no such line", Code.NOT_FOUND)
        outpost = self._cluster.outposts[opening.line_id] = Outpost(self._cluster, opening)
        self._cluster.nursery.start_soon(run)
        return outpost

    async def _answer(self, connection: Connection, call: messages.Call) -> messages.Answer:
        """A caller that goes away, as one that waits for a group may, takes its call with it."""

        async def watch() -> None:
            with suppress(Unreachable):
                await connection.receive()
            nursery.cancel_scope.cancel()

        answer = answer_for(Error("the caller has gone"))
        async with trio.open_nursery() as nursery:
            if isinstance(call, messages.Ask) and call.method in ("wait", "logs"):
                nursery.start_soon(watch)
            try:
                answer = messages.Answer(await self._result(call))
            except Unreachable:
                connection.close()  # the caller cannot know what became of it, as if we had died
            except Error as error:
                answer = answer_for(error)
            except Exception as error:
                answer = answer_for(
                    self._cluster.dispatcher.report_bug(error, f"host {self._cluster.name}")
                )
            nursery.cancel_scope.cancel()
        return answer

    async def _result(self, call: messages.Call) -> Any:
        match call:
            case messages.Ask():
                return await self._cluster.dispatcher.answer(call)
            case messages.GetView(name):
                return self._cluster.readings.view_of(name)
            case messages.GetImage(digest):
                specs = (crew.spec for lead in self._cluster.leads.values() for crew in lead.crews)
                if not (
                    spec := next((spec for spec in specs if spec.image_digest == digest), None)
                ):
                    raise Error(f"host {self._cluster.name} no longer has the program's image")
                return await self._cluster.machine.offload(
                    lambda: files.pack_program(Path(spec.image))
                )
            case messages.Copy():
                return await self._take_copy(call)

    async def _take_copy(self, call: messages.Copy) -> bool:
        async with self._cluster.copying:
            if (
                not self._cluster.directory.census.revision
                or call.deputy != self._cluster.directory.me.holder
            ):
                raise Error(f"host {self._cluster.name} has restarted, and is yet to join")
            self._cluster.check_term(call.group_id, call.term)
            if lead := self._cluster.leads.get(call.group_id):
                raise (Deposed() if lead.record.term >= call.term else Error("it is standing down"))
            return await mirror.receive(
                self._cluster.folder_of(call.group_id), call, self._cluster.machine
            )
