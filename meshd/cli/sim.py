"""`meshd sim`."""

import ctypes
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path

from meshd.cli.endings import ending_signals
from meshd.cli.output import complain, say
from meshd.cli.show import Result, show
from meshd.cli.supervise import in_a_fork
from meshd.errors import InputError
from meshd.program.spec import LoadRequest
from meshd.text import finding_text, name_bytes, suggest
from meshd.worker.process import ENVIRONMENT

_UNITS = {"step": "step", "task": "task", "job": "item", "consumer": "record"}


@dataclass(frozen=True)
class Sim:
    request: LoadRequest
    seeds: range
    replaying: bool
    hosts: int
    faults: str | None
    pace: dict[str, float]
    trace: Path | None
    flags: list[str]  # those that a replay needs again
    as_json: bool
    items: str | None = None
    ops: tuple[int, ...] = ()

    def main(self) -> int:
        _become_like_a_worker()
        with in_a_fork(self._explain_end, may_prompt=self.replaying):
            return self._simulate()

    def _explain_end(self, status: int) -> str:
        from meshd.sim.play import name_end

        return f"the program {name_end(status)}, which ends the simulator"

    def _simulate(self) -> int:
        from meshd.sim.plan import kinds_for
        from meshd.sim.search.search import Search
        from meshd.sim.search.subject import open_subject
        from meshd.sim.world.trace import MAX_EVENTS, Trace
        from meshd.sim.world.world import Audience

        possible = kinds_for(self.hosts)
        names = possible if self.faults is None else self.faults.replace(" ", "").split(",")
        for name in names:
            if name not in (known := [*map(str, possible), "none"]):
                raise InputError(f"--faults: no fault {name[:80]!r}; {suggest(name, known)}")
        kinds = [kind for kind in possible if kind in names]
        trace = Trace() if self.trace else None
        if self.trace and (self.trace.is_dir() or not os.access(self.trace.parent, os.W_OK)):
            raise InputError(
                f"--trace: cannot write {self.trace}; name a file in a folder that exists"
            )

        with ExitStack() as stack:
            if self.as_json:
                stack.enter_context(_stdout_to_stderr())
            subject = stack.enter_context(open_subject(self.request, self.hosts, self.items))
            search = Search(subject, kinds, self.pace, self.ops)
            is_spread = self.hosts > 1 and self.pace
            timed = search.judge.spread_calm_run if is_spread else search.judge.baseline
            if self.replaying:
                report = search.replay(self.seeds[0], Audience(_narrate, trace))
            else:
                with _progress_bar(len(self.seeds)) as tick:
                    report = search.explore(self.seeds, tick)
                if trace:
                    seed = report.findings[0].seed if report.findings else self.seeds[0]
                    search.replay(seed, Audience(None, trace))
        if trace and self.trace:
            try:
                with self.trace.open("w") as file:
                    trace.write(file)
            except OSError as error:
                raise InputError(f"--trace: cannot write {self.trace}: {error.strerror}") from None
            if trace.dropped:
                complain(f"the trace holds only the first {MAX_EVENTS:,} events; use fewer steps")

        spec, calm = subject.spec, search.judge.baseline
        for finding in report.findings:
            words = [
                "meshd",
                "sim",
                self.request.program,
                "-n",
                spec.size,
                "--steps",
                subject.steps,
            ]
            finding.replay = shlex.join(map(str, (*words, *self.flags, "--seed", finding.seed)))
        step_s = timed.stepping_s / max(1, search.judge.steps - 1)
        result: Result = {
            "seeds": report.seeds,
            "failing_seeds": report.failing_seeds,
            "faults": {kind.value: report.faults[kind] for kind in kinds},
            "findings": [asdict(finding) for finding in report.findings],
            "steps": search.judge.steps,
            "digest": calm.digest,
            "metrics": {n: c.last_value for s in calm.final[:1] for n, c in s.curves.items()},
            "step_s": step_s if self.pace and step_s else None,
            "rounds_per_step": timed.final[0].round / max(1, search.judge.steps)
            if timed.final
            else None,
            "bytes_per_step": timed.bytes_between_hosts // max(1, search.judge.steps),
        }
        show(result, self._text(result, spec.name, _UNITS[subject.kind]), self.as_json)
        return 1 if report.findings else 0

    def _text(self, result: Result, name: str, unit: str) -> str:
        from meshd.sim.plan import Pace

        findings, size = result["findings"], self.request.size
        tried = f"seed {self.seeds[0]}" if self.replaying else _count(result["seeds"], "seed")
        work = _count(result["steps"], unit)
        verdict = _count(len(findings), "finding") if findings else "no findings"
        if findings and not self.replaying:
            verdict += f" from {_count(result['failing_seeds'], 'failing seed')}"
        fired = "  ".join(f"{kind} {count}" for kind, count in result["faults"].items() if count)
        lines = [f"{name}: {tried}, {_count(size, 'member')}, {work}: {verdict}"]
        lines.append(f"  faults: {fired or 'none'}")
        if step_s := result["step_s"]:
            share = Pace(**self.pace).step_s / step_s
            lines.append(
                f"  a step without faults takes {step_s * 1e3:.4g} ms, {share:.0%} computing"
            )
        if step_s and (size_bytes := result["bytes_per_step"]):
            lines.append(
                f"  rounds in a step: {result['rounds_per_step']:.3g}; each host sends "
                f"{name_bytes(size_bytes // self.hosts)}"
            )
        return "\n".join([*lines, *map(finding_text, findings)])


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By its descriptor, so that what C prints goes there too."""
    stdout_fd = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout_fd, 1)
        os.close(stdout_fd)


def _narrate(now_s: float, text: str) -> None:
    say(f"sim {now_s:9.6f} s: {text}", sys.stderr)


def _become_like_a_worker() -> None:
    """The hash seed and BLAS's threads are read at start-up, so this may mean starting again."""
    if not ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | ENVIRONMENT)
    sys.dont_write_bytecode = False  # every simulated launch imports the program anew

    def interrupt(number: int, frame: object) -> None:
        if number != signal.SIGINT:  # our supervisor may pass on what has reached us already
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt  # here and now: trio's own handler would wait for the program

    for number in ending_signals():
        signal.signal(number, interrupt)


@contextmanager
def _progress_bar(seeds: int) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = "seeds", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(compact=True)
    # No thread of its own, for the seeds run in forks.
    with Progress(
        *columns, console=Console(file=sys.stderr), auto_refresh=False, transient=True,
        redirect_stdout=False, redirect_stderr=False,
    ) as bar:  # fmt: skip
        task = bar.add_task("", total=seeds)
        yield lambda: bar.update(task, advance=1, refresh=True)
