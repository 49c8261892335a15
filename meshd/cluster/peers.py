"""Calling other hosts by name."""

from collections import defaultdict
from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any, Protocol

from msgspec import msgpack

from meshd.cluster import calls
from meshd.cluster.network.interface import Connection, Line, LineId, Network, Unreachable
from meshd.core.cluster.state import HostRecord
from meshd.errors import Code, Error, error_for

_KEPT_CONNECTIONS = 4  # to each host


class NotSent(Unreachable):
    """So it is safe to send again."""


class Deposed(Error):
    """The call went to, or came from, a host that does not lead the group. It had no effect."""


class HostLookup(Protocol):
    def relying_on(self, name: str) -> AbstractContextManager[HostRecord]:
        """The block ends with Unreachable if the host leaves."""


class Peers:
    def __init__(self, network: Network, directory: HostLookup) -> None:
        self._network = network
        self.directory = directory
        self._kept: dict[object, list[Connection]] = defaultdict(list)

    async def dial(self, name: str) -> Connection:
        with self.directory.relying_on(name) as host:
            return await self._network.dial(host.address)

    async def dial_line(self, name: str, line_id: LineId) -> Line:
        with self.directory.relying_on(name) as host:
            return await self._network.dial_line(host.address, line_id)

    async def call(self, name: str, message: calls.PeerCall) -> Any:
        """It lasts as long as the host takes, or stays in the cluster."""
        connection = None
        try:
            with self.directory.relying_on(name) as host:
                kept = self._kept[host]
                while kept and not kept[-1].idle:
                    kept.pop().close()
                connection = kept.pop() if kept else await self._network.dial(host.address)
                answer = await exchange(connection, message)
                if len(kept) < _KEPT_CONNECTIONS and kept is self._kept.get(host):
                    kept.append(connection)
                    connection = None
        except Unreachable as error:
            raise error if connection else NotSent(error) from None
        finally:
            if connection:
                connection.close()
        return result_of(answer)

    def close(self, *, but: Container[object] = ()) -> None:
        """The connections that are kept for later calls."""
        for host in [host for host in self._kept if host not in but]:
            for connection in self._kept.pop(host):
                connection.close()


async def exchange(connection: Connection, message: calls.Opening) -> calls.Answer:
    await connection.send(msgpack.encode(message))
    return msgpack.decode(await connection.receive(), type=calls.Answer)


def result_of(answer: calls.Answer) -> Any:
    if answer.deposed:
        raise Deposed("the group has another leader now")
    if answer.error:
        raise error_for(Code(answer.error[0]), answer.error[1])
    return answer.result


def answer_for(error: Error) -> calls.Answer:
    text = str(error).encode(errors="replace").decode()  # it may quote a path that is not UTF-8
    return calls.Answer(error=(error.code, text), deposed=isinstance(error, Deposed))
