"""Running a sweep. Each combination is a `meshd run` of its own, with checkpoints."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import trio

from meshd import limits
from meshd.cli.endings import ending_signals
from meshd.cli.loop import run_trio
from meshd.cli.output import complain, say
from meshd.cli.plot import read_curves
from meshd.cli.show import metrics_text, show
from meshd.cli.sweep.grid import Combination
from meshd.cli.sweep.summary import Goal, Outcome, Summary, guess_goal, metrics_of
from meshd.daemon.adoption import checkpoints_at
from meshd.daemon.storage.disk import PARTIAL, ClaimedFolder, Disk, make_output_folder
from meshd.errors import Error, InputError
from meshd.mailbox.lifeline import arm_lifeline
from meshd.program.image import digest_of
from meshd.program.scratch import Scratch
from meshd.program.spec import LoadRequest, prepare
from meshd.text import suggest

VERSION = 1
RECORD = "sweep.json"
SUPERSEDED = "superseded"
_ERROR_BYTES = 4000


class _Record(msgspec.Struct):
    """In each combination's folder. It is a stored format."""

    version: int
    depends_on: dict[str, str]
    steps: int | None
    status: dict[str, Any] | None = None  # once it is done


@dataclass
class Sweep:
    request: LoadRequest
    combinations: list[Combination]
    out: Path
    checkpoints: Path | None
    chaos_seed: int | None
    at_once: int | None
    goal: Goal | None
    as_json: bool
    _signal: int | None = None
    _running: set[trio.Process] = field(default_factory=set)
    _files: dict[str, str] | None = None  # the program's, as the sweep found them
    _ended: int = 0

    def main(self) -> int:
        outcomes = [Outcome(it, self.out / it.folder_name) for it in self.combinations]
        self._check_that_any_can_load()
        make_output_folder(self.out)
        try:
            with closing(ClaimedFolder(self.out, Disk(), f"another meshd is using {self.out}")):
                run_trio(lambda: self._run_all(outcomes))
                return self._conclude(outcomes)
        except OSError as error:
            raise Error(f"cannot write to {self.out}: {limits.explain(error)}") from None

    def _depends_on(self, combination: Combination) -> dict[str, str]:
        assignments = [*self.request.assignments, *combination.assignments]
        with Scratch() as scratch:
            spec = prepare(replace(self.request, assignments=assignments), scratch.path)
        if (files := self._files or spec.files) != spec.files:
            raise InputError("the program was changed during the sweep; give the command again")
        self._files = files
        start = self.request.start_from
        origin = {"--from": digest_of(checkpoints_at(start)[0])} if start else {}
        return spec.fingerprint() | {"-n": str(spec.size)} | origin

    def _check_that_any_can_load(self) -> None:
        """A misspelt key would fail them all."""
        refusals = []
        for combination in self.combinations:
            try:
                self._depends_on(combination)
                return
            except InputError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    # Running.

    async def _run_all(self, outcomes: list[Outcome]) -> None:
        waiting = iter(outcomes)

        async def take_turns() -> None:
            while not self._signal and (outcome := next(waiting, None)):
                await self._see_to(outcome)

        with trio.open_signal_receiver(*ending_signals()) as signals:
            async with trio.open_nursery() as outer:
                outer.start_soon(self._pass_on, signals)
                async with trio.open_nursery() as runs:
                    for _ in range(self.at_once or max(1, limits.cores() // self.request.size)):
                        runs.start_soon(take_turns)
                outer.cancel_scope.cancel()
        for outcome in waiting:  # an earlier sweep may have done them
            await self._see_to(outcome)

    async def _pass_on(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            self._signal = self._signal or number
            for process in self._running:
                process.send_signal(number)

    async def _see_to(self, outcome: Outcome) -> None:
        try:
            now = _Record(VERSION, self._depends_on(outcome.combination), self.request.steps)
            was = _read_record(outcome.folder)
            if was and was.status and (was.depends_on, was.steps) == (now.depends_on, now.steps):
                self._take_result(outcome, was.status, " earlier")
            elif not self._signal:
                self._clear_if_superseded(outcome, was, now)
                _write_record(outcome.folder, now)
                if status := await self._run(outcome):
                    now.status = status
                    _write_record(outcome.folder, now)
                    self._take_result(outcome, status, "")
        except Error as error:
            outcome.state, outcome.error = "failed", str(error)
            self._tell(outcome, f"failed: {str(error).splitlines()[-1]}")

    def _checkpoints_of(self, outcome: Outcome) -> Path:
        if self.checkpoints:
            return self.checkpoints / outcome.folder.name
        return outcome.folder / "checkpoints"

    def _clear_if_superseded(self, outcome: Outcome, was: _Record | None, now: _Record) -> None:
        """A run that differs only by more steps goes on from its checkpoints."""
        if not was:
            return
        old, new = was.depends_on, now.depends_on
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        if was.steps != now.steps and not 0 < (was.steps or 0) < (now.steps or 0):
            changed.append("--steps")
        if changed:
            aside = self.out / SUPERSEDED / outcome.folder.name
            shutil.rmtree(aside, ignore_errors=True)
            aside.parent.mkdir(exist_ok=True)
            outcome.folder.rename(aside)
            if (checkpoints := self._checkpoints_of(outcome)).exists():
                shutil.move(checkpoints, aside / "checkpoints")
            complain(f"{', '.join(changed[:5])} changed, so the earlier run is now in {aside}")

    def _command(self, outcome: Outcome) -> list[str]:
        request, options = self.request, self.request.options
        flags = [
            ("--out", outcome.folder), ("--checkpoints", self._checkpoints_of(outcome)),
            ("--link", request.link), ("--steps", request.steps), ("--config", request.config),
            ("--chaos", self.chaos_seed), ("--from", request.start_from),
            ("--checkpoint-every", options.checkpoint_every), ("--keep", options.keep),
            *(("--set", it) for it in (*request.assignments, *outcome.combination.assignments)),
        ]  # fmt: skip
        words = [f"{flag}={value}" for flag, value in flags if value is not None]
        words += ["--stop-on-nan"] * options.stop_on_nan + ["--sanitize"] * options.sanitize
        meshd = [sys.executable, "-P", "-m", "meshd"]
        return [*meshd, "run", "--json", f"-n{request.size}", *words, "--", request.program]

    async def _run(self, outcome: Outcome) -> dict[str, Any] | None:
        """Returns its status, unless it was interrupted. Whatever ends this process ends it too."""
        theirs, ours = os.pipe()
        with (
            open(theirs, "rb"), open(ours, "wb"), (outcome.folder / "log.txt").open("a+b") as log,
        ):  # fmt: skip
            start = log.tell()
            process = await trio.lowlevel.open_process(
                self._command(outcome), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                stderr=log, pass_fds=[theirs], process_group=0,
            )  # fmt: skip
            arm_lifeline(theirs, process.pid)
            self._running.add(process)
            if self._signal:
                process.send_signal(self._signal)
            printed = b"".join([chunk async for chunk in process.stdout]) if process.stdout else b""
            code = await process.wait()
            self._running.remove(process)
            log.seek(max(start, log.seek(0, os.SEEK_END) - _ERROR_BYTES))
            last_words = log.read().decode(errors="replace").strip()
        status: dict[str, Any] = json.loads(printed) if printed.endswith(b"}\n") else {}
        if code == 0:
            return status
        if self._signal and not status.get("error"):
            return None
        raise Error(_cause(status.get("error") or last_words) or f"it ended with status {code}")

    def _take_result(self, outcome: Outcome, status: dict[str, Any], when: str) -> None:
        outcome.state, outcome.step, outcome.metrics = "done", status["step"], status["metrics"]
        if None in outcome.metrics.values():  # which is how JSON spells what is not finite
            curves = read_curves(outcome.folder)
            for name in [name for name, value in outcome.metrics.items() if value is None]:
                outcome.metrics[name] = curves.get(name, ([], [math.nan]))[1][-1]
        self._tell(outcome, ", ".join(filter(None, [f"done{when}", metrics_text(outcome.metrics)])))

    def _tell(self, outcome: Outcome, text: str) -> None:
        self._ended += 1
        count = f"[{self._ended}/{len(self.combinations)}]"
        say(f"{count} {outcome.combination.label}: {text}", sys.stderr)

    # Ending.

    def _conclude(self, outcomes: list[Outcome]) -> int:
        metrics = metrics_of(outcomes)
        goal = self.goal or guess_goal(metrics)
        summary = Summary(outcomes, goal)
        summary.write_csv(self.out / PARTIAL)
        files = [(self.out / PARTIAL).replace(self.out / "summary.csv")]
        if summary.plot(plot := self.out / "summary.png"):
            files.append(plot)
        runs = [
            {"settings": it.combination.values, "folder": str(it.folder), "state": it.state,
             "step": it.step, "metrics": it.metrics, "error": it.error}
            for it in outcomes
        ]  # fmt: skip
        best = summary.ranked[0].combination.values if summary.ranked else None
        text = f"{summary.text()}\nwrote {' and '.join(map(str, files))}"
        show({"runs": runs, "by": goal and str(goal), "best": best}, text, self.as_json)
        if any(outcome.state == "missing" for outcome in outcomes):
            complain("interrupted; the same command does what is missing")
            return 128 + (self._signal or signal.SIGINT)
        if goal and metrics and goal.metric not in metrics:
            raise InputError(f"no metric {goal.metric!r}; {suggest(goal.metric, metrics)}")
        if failed := sum(outcome.state == "failed" for outcome in outcomes):
            complain(f"{failed} of {len(outcomes)} runs failed; summary.csv has their errors")
        return int(failed > 0)


def _cause(text: str) -> str:
    """Without the closing line of a recovery that was given up, so that the cause comes last."""
    return re.split(r"\nThat failed |\nThat step failed ", text.removeprefix("meshd: "))[0]


def _read_record(folder: Path) -> _Record | None:
    try:
        record = msgspec.json.decode((folder / RECORD).read_bytes(), type=_Record)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    if record.version != VERSION:
        raise Error(f"{folder / RECORD} has format version {record.version}; upgrade meshd")
    if not (folder / "metrics.csv").exists():
        record.status = None
    return record


def _write_record(folder: Path, record: _Record) -> None:
    folder.mkdir(exist_ok=True)
    with Disk().replacing(folder / RECORD, folder / PARTIAL) as file:
        file.write(msgspec.json.encode(record))
