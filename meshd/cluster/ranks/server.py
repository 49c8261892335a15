"""What a host does when another one connects to it about a group's ranks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import msgpack

from meshd.cluster import calls, files
from meshd.cluster.network.interface import Connection, Unreachable
from meshd.cluster.peers import answer_for
from meshd.cluster.ranks.dependencies import HostDependencies
from meshd.cluster.ranks.hosted import HostedGroups
from meshd.errors import Error, InternalError
from meshd.program.spec import Spec

_OPENINGS = msgpack.Decoder(calls.Opening)


async def read_opening(connection: Connection) -> calls.Opening | None:
    """None if the connection has ended, or makes no sense."""
    with suppress(Unreachable, msgspec.DecodeError):
        opening: calls.Opening = _OPENINGS.decode(await connection.receive())
        return opening
    return None


class RankServer:
    def __init__(
        self, host: HostDependencies, hosted: HostedGroups, led: Callable[[], Iterable[Spec]]
    ) -> None:
        """`led` gives the groups that this host leads, whose images the others may ask for."""
        self._host = host
        self._hosted = hosted
        self._specs = led

    async def serve(self, connection: Connection, first: calls.Opening | None = None) -> None:
        try:
            opening = first or await read_opening(connection)
            while isinstance(opening, calls.PeerCall):
                await connection.send(msgpack.encode(await self._answer(connection, opening)))
                opening = await read_opening(connection)
            try:
                await self._take_over(connection, opening)
            except Error as error:
                await connection.send(msgpack.encode(answer_for(error)))
        except* (Unreachable, msgspec.DecodeError):
            pass
        except* Exception:  # it ends this connection, and not the host
            self._host.log.internal_error("meshd")

    async def _take_over(self, connection: Connection, opening: calls.Opening | None) -> None:
        if isinstance(opening, calls.OpenWorkers):
            workers = self._hosted.workers_for(opening)
            with suppress(Unreachable):
                await workers.answer(connection, opening.received or 0)
        elif isinstance(opening, calls.OpenWatch):
            with suppress(Unreachable):
                await connection.receive()

    async def _answer(self, connection: Connection, call: calls.PeerCall) -> calls.Answer:
        try:
            return calls.Answer(await self._result(call))
        except Unreachable:
            raise  # the caller cannot know what became of it, as if we had died
        except Error as error:
            return answer_for(error)
        except Exception as error:
            self._host.log.internal_error("meshd")
            return answer_for(InternalError(f"internal error on host {self._host.name}: {error!r}"))

    async def _result(self, call: calls.PeerCall) -> Any:
        if isinstance(call, calls.GetStacks):
            return await self._hosted.dump_stacks(call.group_id)
        if not isinstance(call, calls.GetImage):
            raise Error(f"host {self._host.name} is in no cluster")
        if not (spec := next((it for it in self._specs() if it.image_digest == call.digest), None)):
            raise Error(f"host {self._host.name} no longer has the program's image")
        return await self._host.machine.disk.offload(partial(files.pack_program, Path(spec.image)))
