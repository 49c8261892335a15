"""`meshd serve`."""

import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from meshd.cli.endings import ending_signals
from meshd.cli.loop import run_trio
from meshd.control import methods, tcp
from meshd.control.address import SocketPath, socket_path
from meshd.control.dispatch import Dispatcher
from meshd.control.server import ControlServer, claim
from meshd.control.text_port.server import TextPort
from meshd.daemon.log import Log
from meshd.daemon.service import Options, open_daemon
from meshd.daemon.storage.disk import make_output_folder
from meshd.errors import Error
from meshd.program.catalog import catalog
from meshd.program.manifest import read_manifest

if TYPE_CHECKING:
    from meshd.cluster.joining import Flags

_JOINED_LOOK_S = 0.2


@dataclass(frozen=True)
class Serve:
    socket_flag: SocketPath
    options: Options
    autoload: bool
    control: str | None
    control_open: bool
    http: str | None
    logs: Path | None
    json_logs: bool
    cluster: "Flags | None" = None

    def main(self) -> None:
        if self.logs:
            make_output_folder(self.logs)
        log = Log(self.logs and self.logs.absolute(), as_json=self.json_logs)
        try:
            run_trio(lambda: self._serve(log))
        finally:
            log.close()

    async def _serve(self, log: Log) -> None:
        path, systemd = socket_path(self.socket_flag), os.environ.pop("NOTIFY_SOCKET", None)
        with trio.open_signal_receiver(*ending_signals()) as signals:
            with ExitStack() as stack:
                control = http = None
                if self.control:
                    control = tcp.listen(
                        self.control, "--control", loopback_only=not self.control_open
                    )
                    stack.enter_context(control)
                if self.http:
                    http = stack.enter_context(tcp.listen(self.http, "--http"))
                listener = stack.enter_context(claim(path))

                async with (
                    self._open_dispatcher(log) as (dispatcher, drain),
                    trio.open_nursery() as nursery,
                ):
                    server = ControlServer(dispatcher)

                    async def end_on_signal() -> None:
                        await anext(signals)
                        server.ending.set()

                    async def open_up() -> None:
                        """Clients queue meanwhile, so none of them sees a catalog half loaded."""
                        if self.autoload and self.cluster:
                            nursery.start_soon(
                                self._autoload_once_joined, dispatcher, self.cluster.host
                            )
                        elif self.autoload:
                            await self._autoload(server.dispatcher)
                        self._open_ports(nursery, server.dispatcher, control, http)
                        nursery.start_soon(server.serve, listener)
                        log.log("meshd", f"serving {path}")
                        _notify(systemd, b"READY=1")

                    nursery.start_soon(end_on_signal)
                    nursery.start_soon(open_up)
                    await server.ending.wait()
                    _notify(systemd, b"STOPPING=1")
                    await drain()
                    nursery.cancel_scope.cancel()
            server.say_farewell()

    @asynccontextmanager
    async def _open_dispatcher(
        self, log: Log
    ) -> AsyncIterator[tuple[Dispatcher, Callable[[], Awaitable[None]]]]:
        """Also gives what to await before ending."""
        if not self.cluster:
            async with open_daemon(log, self.options) as daemon:
                yield Dispatcher(daemon, log), daemon.registry.drain
            return
        from meshd.cluster.host import open_host
        from meshd.cluster.joining import open_site

        async with (
            open_site(self.cluster, self.options.state) as site,
            open_daemon(log, replace(self.options, state=None)) as daemon,
            open_host(site, daemon, log) as host,
        ):
            log.log("meshd", f"host {host.name} at {site.me.address}")
            yield host.dispatcher, host.drain

    def _open_ports(
        self, nursery: trio.Nursery, dispatcher: Dispatcher, control: socket.socket | None,
        http: socket.socket | None,
    ) -> None:  # fmt: skip
        if control:
            dispatcher.log.log("meshd", f"text port at {tcp.spell(control)}")
            nursery.start_soon(TextPort(dispatcher, open_to_all=self.control_open).serve, control)
        if http:
            from meshd.control import http_port

            dispatcher.log.log("meshd", f"HTTP at http://{tcp.spell(http)}")
            nursery.start_soon(http_port.serve, dispatcher, http)

    async def _autoload_once_joined(self, dispatcher: Dispatcher, name: str) -> None:
        while name not in (
            host["name"] for host in (await dispatcher.perform(methods.Hosts()))["hosts"]
        ):
            await trio.sleep(_JOINED_LOOK_S)
        await self._autoload(dispatcher)

    async def _autoload(self, dispatcher: Dispatcher) -> None:
        """From --programs if that is given, and else from the shipped programs."""
        root = self.options.programs
        loaded = [group["name"] for group in (await dispatcher.perform(methods.Status()))["groups"]]
        for program, folder in sorted(catalog(root).items()):
            if root in (None, folder.parent):
                try:
                    manifest = read_manifest(folder)
                    if manifest.autostart and manifest.name not in loaded:
                        await dispatcher.perform(methods.Load(program))
                except Error as error:
                    dispatcher.log.log("meshd", f"cannot autoload {program}: {error}")


def _notify(address: str | None, state: bytes) -> None:
    """See sd_notify(3)."""
    if address:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            target = f"\0{address[1:]}" if address.startswith("@") else address
            sock.sendto(state, socket.MSG_DONTWAIT, target)
