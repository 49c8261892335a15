"""Trying many seeds on all cores, or replaying one."""

import faulthandler
import gc
import multiprocessing
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import msgspec

from meshd import limits
from meshd.errors import Error, InputError
from meshd.mailbox.region import Budget
from meshd.mailbox.tickets import OP_INPUT, OP_REQUEST
from meshd.program.items import names_a_file, parse_set, read_item_file
from meshd.program.loader import load_class, take_modules
from meshd.program.manifest import Policy
from meshd.program.scratch import Scratch
from meshd.program.spec import LoadRequest, Spec, prepare
from meshd.sim.host.ambient import virtualised
from meshd.sim.plan import Bounds, FaultKind, Pace, Plan, draw
from meshd.sim.play import muted, name_end
from meshd.sim.record import Record, Sign
from meshd.sim.search.diagnosis import FindingKind, diagnose, shrink
from meshd.sim.search.judge import Judge
from meshd.sim.world.world import Audience, Subject
from meshd.worker.messages import ProgramKind, kind_of_program

MAX_MEMBERS = 256
MAX_MEMBER_STEPS = 2_000_000  # the view's digest is kept for each
MAX_ITEMS = 10_000


@dataclass
class Finding:
    seed: int
    kind: FindingKind
    message: str
    faults: list[str]  # the fewest that show it
    replay: str = ""


@dataclass
class SearchReport:
    seeds: int = 0
    failing_seeds: int = 0
    faults: Counter[FaultKind] = field(default_factory=Counter)  # those that fired
    findings: list[Finding] = field(default_factory=list)


class Search:
    def __init__(
        self, subject: Subject, kinds: Sequence[FaultKind], pace: dict[str, float],
        task_ops: Sequence[int] = (),
    ) -> None:  # fmt: skip
        self.judge = judge = Judge(subject, replace(Pace(), **pace))
        if isinstance(judge.baseline.error, InputError):
            raise judge.baseline.error
        spec, ops = subject.spec, list(task_ops or (3, 3, 4))
        if subject.has_request:
            ops += [OP_REQUEST] * 3
        if spec.manifest.input:
            ops += [OP_INPUT] * 3
        if subject.kind is ProgramKind.JOB:  # a task may rightly change what later items give
            kinds = [kind for kind in kinds if kind is not FaultKind.TASK]
        self._bounds = Bounds(
            spec.size, judge.steps, judge.rounds_per_step, kinds, tuple(ops), pace
        )

    def try_seed(self, seed: int) -> tuple[list[FaultKind], Sign | None]:
        record = self.judge.try_out(draw(seed, self._bounds))
        gc.collect()  # a run's memory hangs on cycles
        return [fault.kind for fault, _ in record.fired], record.symptom and record.symptom.sign

    def explore(self, seeds: range, tick: Callable[[], None]) -> SearchReport:
        """Each sign is looked into once, at the lowest seed that shows it."""
        report, first = SearchReport(len(seeds)), dict[Sign, int]()
        for seed, (fired, sign) in _spread(self.try_seed, seeds):
            report.faults.update(fired)
            if sign:
                report.failing_seeds += 1
                first[sign] = min(seed, first.get(sign, seed))
            tick()
        findings: dict[FindingKind, Finding] = {}
        for seed in sorted(first.values()):
            if finding := self._look_into(seed)[2]:
                findings.setdefault(finding.kind, finding)
        report.findings = list(findings.values())
        return report

    def replay(self, seed: int, audience: Audience) -> SearchReport:
        """Plays the seed for an audience. If it has a finding, only the faults that matter."""
        plan, record, finding = self._look_into(seed)
        self.judge.run(plan, audience=audience)
        fired = Counter(fault.kind for fault, _ in record.fired)
        return SearchReport(1, 1 if finding else 0, fired, [finding] if finding else [])

    def _look_into(self, seed: int) -> tuple[Plan, Record, Finding | None]:
        plan = draw(seed, self._bounds)
        first = self.judge.try_out(plan)
        if not first.symptom:
            return plan, first, None
        plan, record = shrink(self.judge, plan, first)
        cause, message = diagnose(self.judge, plan, record, record.symptom or first.symptom)
        stories = [fault.told(step) for fault, step in record.fired]
        return plan, first, Finding(seed, cause, message, stories)


@contextmanager
def open_subject(
    request: LoadRequest, hosts: int = 1, items: str | None = None
) -> Iterator[Subject]:
    """Until the block ends, this process's clocks and generators belong to the simulator."""
    if not 1 <= request.size <= MAX_MEMBERS:
        raise InputError(
            f"-n: a simulated group has 1 to {MAX_MEMBERS} members, not {request.size}"
        )
    limits.raise_descriptor_limit()
    with ExitStack() as stack:
        scratch = stack.enter_context(Scratch()).path
        spec = prepare(request if hosts > 1 else replace(request, size=1), scratch)
        steps = spec.manifest.sim_steps if request.steps is None else request.steps
        lines = _items_of(spec, str(steps) if items is None else items, given=items is not None)
        steps = len(lines) if spec.manifest.policy is Policy.JOB else steps
        if steps * request.size > MAX_MEMBER_STEPS:
            raise InputError(
                f"--steps times -n can be at most {MAX_MEMBER_STEPS:,} in a simulation"
            )
        if not spec.is_compiled:  # a program.c shows its own frames
            faulthandler.enable(sys.__stderr__ or sys.stderr)
        stack.enter_context(virtualised())
        stack.enter_context(chdir("."))  # and back, if the program has moved
        stack.callback(setattr, sys, "path", sys.path.copy())
        methods = _methods(spec.image, spec.source)
        has_step = "step" in methods
        kind = kind_of_program(has_step, spec.manifest)
        if hosts > 1 and (kind is ProgramKind.TASK or spec.manifest.inbox or spec.manifest.feeds):
            raise InputError("--hosts needs a step or job program without pipes")
        spec = msgspec.structs.replace(spec, size=request.size, steps=steps if has_step else None)
        gc.freeze()  # what is imported so far stays, which makes later collections quick
        stack.callback(gc.unfreeze)
        yield Subject(
            spec, steps, kind, "request" in methods, scratch, Budget().limit_bytes, hosts, lines
        )


def _items_of(spec: Spec, items: str, *, given: bool) -> tuple[bytes, ...]:
    if spec.manifest.policy is not Policy.JOB:
        if given:
            raise InputError(f'--items is for programs with `policy = "job"`, unlike {spec.name}')
        return ()
    if names_a_file(items):
        lines = read_item_file(Path(items))
    else:
        lines = (b"%d" % item for start, end in parse_set(items) for item in range(start, end))
    if len(found := tuple(islice(lines, MAX_ITEMS + 1))) > MAX_ITEMS:
        raise InputError(f"a simulated job has at most {MAX_ITEMS:,} items")
    return found


def _methods(image: str, source: str) -> list[str]:
    try:
        with muted(True):
            return dir(load_class(image, source))
    except (Exception, SystemExit):  # the first launch will report it
        return ["step"]
    finally:
        take_modules(image)


def _spread(work: Callable[[int], Any], seeds: range) -> Iterator[tuple[int, Any]]:
    """Each seed's result, from a fork for each core. A fork that loses its reader ends."""
    count = min(limits.cores(), len(seeds))
    if count < 2:
        yield from ((seed, work(seed)) for seed in seeds)
        return

    def serve(share: range, results: Connection, inherited: list[Connection]) -> None:
        for reader in inherited:
            reader.close()
        try:
            for seed in share:
                results.send(work(seed))
        except (BrokenPipeError, KeyboardInterrupt):
            pass

    forks: dict[Any, tuple[Any, Iterator[int]]] = {}
    try:
        for share in (seeds[start::count] for start in range(count)):
            reader, writer = multiprocessing.Pipe(duplex=False)
            args = share, writer, [reader, *forks]
            fork = multiprocessing.get_context("fork").Process(target=serve, args=args)
            fork.start()
            writer.close()
            forks[reader] = fork, iter(share)
        busy = list(forks)
        while busy:
            for ready in cast(list[Connection], wait(busy)):
                fork, left = forks[ready]
                if (seed := next(left, None)) is None:
                    busy.remove(ready)
                    continue
                try:
                    yield seed, ready.recv()
                except EOFError:
                    fork.join()
                    raise Error(
                        f"in seed {seed} the program {name_end(fork.exitcode)}; replay it "
                        f"with --seed {seed}"
                    ) from None
    finally:
        for reader, (fork, _) in forks.items():
            fork.kill()
            fork.join()
            reader.close()
