"""`meshd exec`: one script on a daemon of its own, inside this process."""

import errno
import json
import math
import os
import signal
import sys
import traceback
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import trio

from meshd import limits
from meshd.cli.endings import ending_signals
from meshd.cli.job_step import OpenDaemon
from meshd.cli.loop import run_trio, show_stacks_on_request
from meshd.cli.output import complain, say, write_all
from meshd.cli.signals import pass_signals_on
from meshd.cli.watchers import Watchers
from meshd.daemon.chaos import Chaos
from meshd.daemon.machine import Machine
from meshd.daemon.scripts.console import CopiedScreen, LogScreen, Screen, SharedScreen, Streams
from meshd.daemon.service import Daemon, Options, open_daemon
from meshd.daemon.terminal import Terminal
from meshd.errors import Error, InputError
from meshd.program.script import ScriptRequest

_BACKGROUND_RETRY_S = 0.5


class Execution:
    def __init__(
        self,
        request: ScriptRequest,
        chaos_seed: int | None,
        status_file: Path | None,
        watchers: Watchers,
        *,
        tags: bool,
    ) -> None:
        self._request = request
        self._name = ""
        self._chaos_seed = chaos_seed
        self._status_file = status_file
        self._watchers = watchers
        self._terminal = Terminal(self._show_prompt)
        self._stdout = SharedScreen(partial(write_all, 1, is_stdout=True), tags=tags)
        self._stderr = SharedScreen(partial(write_all, 2, is_stdout=False), tags=tags)

    def main(self, open_other_daemon: OpenDaemon | None = None) -> int:
        """Returns the exit status."""
        self._write_status("")  # now, not after hours of training
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in the background, stdin is just not ready
        with self._watchers.opened() as trace_folder:
            self._request = replace(self._request, trace_folder=trace_folder)
            return run_trio(partial(self._main, open_other_daemon or open_daemon))

    def _write_status(self, text: str) -> None:
        try:
            if self._status_file:
                self._status_file.write_text(text)
        except OSError as error:
            raise InputError(f"cannot write {self._status_file}: {limits.explain(error)}") from None

    # As the daemon's reporter.

    def log(self, group: str, text: str) -> None:
        self._stderr.end_line()
        self._watchers.log(group, text)
        complain(text)

    def output(self, group: str, rank: int, lines: list[str]) -> None:
        """A script's goes to its streams."""

    def failed(self, group: str, error: Error) -> None:
        """Said once, at the end."""

    def internal_error(self, group: str) -> None:
        self.log(group, f"internal error:\n{traceback.format_exc()}")

    async def _main(self, open_daemon: OpenDaemon) -> int:
        streams = Streams(self._watched(self._stdout), self._watched(self._stderr), _read_stdin)
        options = Options(machine=Machine(warms_up=False), streams=streams, terminal=self._terminal)
        with trio.open_signal_receiver(*ending_signals()) as signals:
            async with open_daemon(self, options) as daemon, self._watchers.watching(daemon):
                return await self._run(daemon, signals)

    def _watched(self, screen: Screen) -> Screen:
        def on_lines(rank: int, lines: list[str]) -> None:
            self._watchers.output(self._name, rank, lines)

        return CopiedScreen(screen, LogScreen(on_lines)) if self._watchers.http else screen

    def _show_prompt(self, text: str) -> None:
        for screen in (self._stdout, self._stderr):
            screen.flush(math.inf)
            screen.end_line()
        say(text, sys.stdout, end="")

    async def _run(self, daemon: Daemon, signals: AsyncIterator[int]) -> int:
        name = self._name = (await daemon.execute(self._request)).name
        driver = daemon.driver(name)
        chaos = (
            None if self._chaos_seed is None else Chaos(driver, self._chaos_seed, self._say_chaos)
        )
        async with trio.open_nursery() as nursery:
            if chaos:
                await chaos.begin()
            chaos_scope = trio.CancelScope()
            nursery.start_soon(pass_signals_on, signals, driver, chaos_scope, self._terminal)
            nursery.start_soon(show_stacks_on_request, daemon, partial(self.log, name))
            with chaos_scope:
                async with trio.open_nursery() as inner:
                    if chaos:
                        inner.start_soon(chaos.run)
                    await daemon.wait(name)
                    chaos_scope.cancel()
            status = await daemon.wait(name)
            nursery.cancel_scope.cancel()

        if status.error:
            order = self._request.options.order
            hint = "" if order is None else f"\nTo get the same order again, give --order {order}."
            self.log(name, status.error + hint)
        result = msgspec.to_builtins(status)
        if chaos:
            result["chaos"] = chaos.tally()
        self._write_status(json.dumps(result) + "\n")
        return (status.script and status.script.exit_status) or 0

    def _say_chaos(self, text: str) -> None:
        self._stderr.end_line()
        say(f"chaos: {text}", sys.stderr)


async def _read_stdin() -> bytes:
    while True:
        try:
            return await trio.to_thread.run_sync(os.read, 0, 64 << 10, abandon_on_cancel=True)
        except BlockingIOError:
            await trio.lowlevel.wait_readable(0)
        except OSError as error:
            if error.errno != errno.EIO:
                return b""
            await trio.sleep(_BACKGROUND_RETRY_S)
