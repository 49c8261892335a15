"""`meshd run`: one group on a daemon of its own, inside this process."""

import math
import shlex
import signal
import sys
import traceback
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TextIO

import msgspec
import trio

from meshd import slurm
from meshd.cli.endings import ending_signals
from meshd.cli.job_step import OpenDaemon
from meshd.cli.loop import run_trio, show_stacks_on_request
from meshd.cli.output import complain, say
from meshd.cli.plot import plot_metrics
from meshd.cli.show import Result, array_text, group_text, show
from meshd.cli.watchers import Watchers
from meshd.core.status import State
from meshd.daemon.chaos import Chaos
from meshd.daemon.driver import Driver
from meshd.daemon.machine import Machine
from meshd.daemon.registry import DRAIN_S
from meshd.daemon.replays import REPLAY, keep_replay
from meshd.daemon.service import Daemon, Options, open_daemon
from meshd.daemon.storage.disk import make_output_folder
from meshd.daemon.terminal import Terminal
from meshd.errors import Error, InputError
from meshd.program.manifest import Policy
from meshd.program.spec import LoadRequest
from meshd.worker.process import Interpreter

_SHOWN_ARRAY_BYTES = 32


@dataclass
class Run:
    request: LoadRequest
    out: Path | None
    checkpoints: Path | None
    chaos_seed: int | None
    as_json: bool
    fork_server: Interpreter | None
    watchers: Watchers
    _signal: int | None = None
    _terminal: Terminal = field(init=False)
    _replay: Path | None = None

    def main(self, open_other_daemon: OpenDaemon | None = None) -> int:
        """Returns the exit status."""
        if self.out:
            make_output_folder(self.out)  # now, not after hours of training
            for path in (self.out / "state.npz", self.out / "metrics.csv"):
                if path.is_dir():
                    raise InputError(f"cannot write to {path}: it is a folder")
        self._terminal = Terminal(lambda text: say(text, self._programs_stream, end=""))
        with self.watchers.opened() as trace_folder:
            options = msgspec.structs.replace(self.request.options, trace_folder=trace_folder)
            outputs = (self.watchers.trace,) if self.watchers.trace else ()
            self.request = replace(self.request, options=options, outputs=outputs)
            return run_trio(partial(self._main, open_other_daemon or open_daemon))

    @property
    def _programs_stream(self) -> TextIO:
        return sys.stderr if self.as_json else sys.stdout

    # As the daemon's reporter.

    def log(self, group: str, text: str) -> None:
        self.watchers.log(group, text)
        complain(text)

    def output(self, group: str, rank: int, lines: list[str]) -> None:
        prefix = f"[{rank}] " if self.request.size > 1 else ""
        text = "\n".join(prefix + line for line in lines)
        self.watchers.output(group, rank, lines)
        say(text, self._programs_stream)

    def failed(self, group: str, error: Error) -> None:
        """Said once, at the end."""

    def internal_error(self, group: str) -> None:
        complain(f"internal error:\n{traceback.format_exc()}")

    async def _main(self, open_daemon: OpenDaemon) -> int:
        options = Options(machine=Machine(started=self.fork_server), terminal=self._terminal)
        with trio.open_signal_receiver(*ending_signals()) as signals:
            async with (
                open_daemon(self, options) as daemon,
                self.watchers.watching(daemon),
                trio.open_nursery() as nursery,
            ):
                nursery.start_soon(self._heed, signals, daemon, nursery.cancel_scope)
                nursery.start_soon(show_stacks_on_request, daemon, complain)
                status = await self._run(daemon)
                nursery.cancel_scope.cancel()
                return status
        complain("interrupted")
        return 128 + (self._signal or signal.SIGINT)

    async def _heed(
        self, signals: AsyncIterator[int], daemon: Daemon, run: trio.CancelScope
    ) -> None:
        """The first signal stops the group between two steps. A second, or a long wait, ends it."""
        self._signal = await anext(signals)
        self._terminal.interrupt()
        groups = [group for group in daemon.statuses() if group.state is not State.STARTING]

        async def stop(name: str) -> None:
            is_slurms = slurm.is_in_a_job() and self._signal in slurm.SIGNALS  # it has a limit
            with (
                trio.move_on_after(math.inf if is_slurms else DRAIN_S) as patience,
                suppress(Error),
            ):
                await daemon.set_running(name, running=False)
            if patience.cancelled_caught:
                run.cancel()

        async with trio.open_nursery() as nursery:
            for group in groups:
                nursery.start_soon(stop, group.name)
            # A terminal that closes sends two SIGHUPs, and Slurm's SIGTERM follows its warning.
            repeats = signal.SIGHUP, *(slurm.SIGNALS if slurm.is_in_a_job() else ())
            while groups and await anext(signals) in repeats:
                pass
            run.cancel()

    async def _run(self, daemon: Daemon) -> int:
        loaded = await daemon.load(
            self.request, checkpoints=self.checkpoints, unattended=True,
            paused=self.chaos_seed is not None,
        )  # fmt: skip
        name, driver = loaded.name, daemon.driver(loaded.name)
        if driver.spec.manifest.policy is Policy.JOB:
            raise InputError(f"{name} is a job program, so give it --items, such as --items 100")
        if feeds := driver.spec.manifest.feed_shapes:
            raise InputError(
                f"{name} feeds {feeds[0].consumer}, and would wait for it for ever, since `run` "
                "has one group; use `meshd serve`, and load them both"
            )
        chaos = self._make_chaos(driver)
        async with trio.open_nursery() as nursery:
            if sys.stderr.isatty():
                from meshd.cli.progress import keep_drawing, reading_of_group

                nursery.start_soon(
                    keep_drawing, lambda: reading_of_group(driver.status()), self._terminal.lock
                )
            if chaos:
                await chaos.begin()
                nursery.start_soon(chaos.run)
            await daemon.wait(name)
            nursery.cancel_scope.cancel()
        status = await daemon.wait(name)  # again, since chaos may have killed a worker meanwhile

        error = await self._export(daemon, driver)
        result: Result = msgspec.to_builtins(status)
        lines = [group_text(result, with_complaints=False)]
        if chaos and not error and not status.compared_steps:
            lines.append("  no step was run again, so no recovery was checked")
        if not self.as_json and not error:
            lines += await _first_array(daemon, driver)
        if chaos:
            result["chaos"] = chaos.tally()
        show(result, "\n".join(lines), self.as_json)

        if error:
            complain(f"{name} failed: {error}")
            if self._replay:
                say(f"To replay it: meshd replay {shlex.quote(str(self._replay))}", sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        return 128 + self._signal if self._signal and status.state is not State.DONE else 0

    def _make_chaos(self, driver: Driver) -> Chaos | None:
        return None if self.chaos_seed is None else Chaos(driver, self.chaos_seed, _say_chaos)

    async def _export(self, daemon: Daemon, driver: Driver) -> Error | None:
        """Returns what failed the group, or else the export."""
        try:
            if self.out and (driver.group.commit or not driver.group.error):
                start, out = self.request.start_from, self.out.absolute()
                is_source = start is not None and start.resolve().is_relative_to(out.resolve())
                await daemon.export(driver.spec.name, out, keeps_replay=is_source)
                self._replay = self.out / REPLAY if driver.can_be_replayed else None
                plot_metrics(self.out)
            elif driver.can_be_replayed:
                self._replay = await keep_replay(driver)
        except Error as error:
            if not driver.group.error:
                return error
            complain(str(error))
        finally:
            driver.local.read_output()
        return driver.group.error


def _say_chaos(text: str) -> None:
    say(f"chaos: {text}", sys.stderr)


async def _first_array(daemon: Daemon, driver: Driver) -> list[str]:
    """A program's first array is usually its result, so show it if it is short."""
    commit = driver.group.commit
    arrays = commit.snapshots[0].arrays if commit else driver.local.layouts[0].arrays
    if not arrays or arrays[0].whole_bytes > _SHOWN_ARRAY_BYTES:
        return []
    copy = await daemon.get(driver.spec.name, arrays[0].name, 0)
    text = array_text(arrays[0].name, copy.dtype, copy.shape, b"".join(copy.values))
    return [f"  {line}" for line in text.split("\n")]
