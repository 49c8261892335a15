"""Whether a plan goes wrong: by a check of its own, or beside a run that has no faults."""

from dataclasses import replace
from functools import cached_property

from msgspec import msgpack

from meshd.mailbox.tickets import OP_RECORDS
from meshd.program.curves import SavedCurve
from meshd.program.kinds import ProgramKind
from meshd.sim.host.ambient import CLOCK
from meshd.sim.plan import Pace, Plan
from meshd.sim.play import play
from meshd.sim.record import Applied, Digests, History, Moment, Probe, Record, Sign, Symptom
from meshd.sim.world.checks import MOMENT_COUNTER
from meshd.sim.world.world import Audience, Subject

CLOCK_TRIALS = 4  # machines of different speeds
_UNPROMISED_COUNTERS = {"timeouts", MOMENT_COUNTER}


class Judge:
    def __init__(self, subject: Subject, pace: Pace) -> None:
        self.subject = subject
        self.everywhere = Probe(digest=range(subject.steps + 1))
        self._calm = Plan(0, pace)
        numbers = range(1, subject.steps + 1) if subject.kind is ProgramKind.CONSUMER else ()
        self._script = tuple(Applied(0, OP_RECORDS, number) for number in numbers)
        self.baseline = self.calm_run(self._script, self.everywhere)

    @cached_property
    def _expected(self) -> dict[Moment, Digests]:
        return dict(self.baseline.seen)

    @cached_property
    def _timed_metrics(self) -> set[str]:
        """Those that change with the clock. Charting a speed is no mistake."""
        clocks = range(1, CLOCK_TRIALS) if CLOCK in self.baseline.uses else ()
        runs = (self.calm_run(self._script, Probe(), clock=clock) for clock in clocks)
        return {name for run in runs for name in _differing_metrics(run, self.baseline)}

    @property
    def steps(self) -> int:
        """How many a run takes. A program may finish before `--steps`."""
        final = self.baseline.final
        return final[0].step if final and self.subject.has_step else self.subject.steps

    @property
    def rounds_per_step(self) -> float:
        return self.baseline.final[0].round / max(1, self.steps) if self.baseline.final else 1.0

    def calm_run(
        self, script: History, probe: Probe, *, clock: int = 0, entropy: int = 0
    ) -> Record:
        plan = replace(self._calm, clock=clock, entropy=entropy)
        record = play(self.subject, plan, script=script, probe=probe)
        if moment := first_divergence(record):
            record.symptom = Symptom(Sign.DIVERGED, f"the members diverge in {moment.cause}")
        return record

    @cached_property
    def spread_calm_run(self) -> Record:
        """The other runs without faults are on one host, so that they show the right bits."""
        return self.run(self._calm)

    def run(
        self, plan: Plan, probe: Probe | None = None, audience: Audience | None = None
    ) -> Record:
        return play(
            self.subject, plan, probe=probe, audience=audience, rounds_per_step=self.rounds_per_step
        )

    def try_out(self, plan: Plan) -> Record:
        record = self.run(plan)
        record.symptom = record.symptom or self.baseline.symptom or self._compare(record)
        return record

    def _compare(self, record: Record) -> Symptom | None:
        if not self.subject.has_commits:
            what = _other_outcome(record, self.baseline, self.subject)
            return Symptom(Sign.DIFFERS, what) if what else None
        calm, expected = self.baseline, self._expected
        if record.history != self._script:
            steps = {moment.step for moment, _ in record.seen}
            calm = self.calm_run(record.history, Probe(digest=steps))
            expected = expected | dict(calm.seen)
        if calm.symptom:
            return calm.symptom
        if moment := first_difference(record, expected):
            return Symptom(Sign.DIFFERS, f"the view differs after {moment.cause}")
        what = record.changed_answer or self.other_difference(record, calm)
        return Symptom(Sign.DIFFERS, what) if what else None

    def other_difference(self, record: Record, calm: Record) -> str | None:
        """In what a result has beside its arrays."""
        if what := _other_outcome(record, calm, self.subject):
            return what
        if record.final and calm.final:
            for consumer in sorted(calm.delivered | record.delivered):
                if record.delivered.get(consumer) != calm.delivered.get(consumer):
                    return f"{consumer} is given other records"
            if record.pushed != calm.pushed:
                return "it pushes other records"
        for history, answer in calm.answers.items():
            if record.answers.get(history, answer) != answer:
                step, op, _ = history[-1]
                return f"the task of op {op} at step {step} has another result"
        for ours, theirs in zip(record.final, calm.final, strict=False):
            if ours.step != theirs.step:
                return f"it ends at step {ours.step}, not {theirs.step}"
            for name, count in theirs.counters.items():
                if name not in _UNPROMISED_COUNTERS and ours.counters[name] != count:
                    return f"counter {name!r} ends at {ours.counters[name]}, not {count}"
        names = (n for n in _differing_metrics(record, calm) if n not in self._timed_metrics)
        return next((f"metric {name!r} has other values" for name in names), None)


def _other_outcome(record: Record, calm: Record, subject: Subject) -> str | None:
    for item, ours, theirs in zip(subject.items, record.outcomes, calm.outcomes, strict=False):
        if ours != theirs:
            return f"item {item.decode()[:80]} ends with {ours[:80]}, and not {theirs[:80]}"
    return None


def _order(moment: Moment) -> tuple[int, int, int]:
    return moment.step, len(moment.history), moment.rank


def first_divergence(record: Record) -> Moment | None:
    """The first moment at which a member's replicated arrays are not those of rank 0."""
    lead = {moment[:2]: digests for moment, digests in record.seen if moment.rank == 0}
    apart = (m for m, mine in record.seen if mine.replicated != lead.get(m[:2], mine).replicated)
    return min(apart, key=_order, default=None)


def first_difference(record: Record, expected: dict[Moment, Digests]) -> Moment | None:
    differing = (m for m, digests in record.seen if expected.get(m, digests) != digests)
    return min(differing, key=_order, default=None)


def _without_times(curve: SavedCurve | None) -> bytes:
    return msgpack.encode(curve and [curve.steps, curve.values, [it[:2] for it in curve.points()]])


def _differing_metrics(record: Record, calm: Record) -> list[str]:
    return [
        name
        for ours, theirs in zip(record.final, calm.final, strict=False)
        for name in {**theirs.curves, **ours.curves}
        if _without_times(ours.curves.get(name)) != _without_times(theirs.curves.get(name))
    ]
