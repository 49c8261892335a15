"""Trying many seeds on all cores, or replaying one."""

import gc
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from meshd import limits
from meshd.errors import Error, InputError
from meshd.mailbox.tickets import OP_INPUT, OP_REQUEST
from meshd.program.kinds import ProgramKind
from meshd.sim.plan import Bounds, FaultKind, Pace, Plan, draw
from meshd.sim.play import name_end
from meshd.sim.record import Record, Sign
from meshd.sim.search.diagnosis import FindingKind, diagnose, shrink
from meshd.sim.search.judge import Judge
from meshd.sim.world.world import Audience, Subject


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
