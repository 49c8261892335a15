"""From a plan that goes wrong to what its author should change, by experiment."""

from collections.abc import Callable, Collection
from dataclasses import replace
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshd.errors import OutOfStep
from meshd.sim.host.ambient import CLOCK, ENTROPY
from meshd.sim.plan import Plan, PlannedFault
from meshd.sim.record import Capture, History, Probe, Record, Sign, Symptom
from meshd.sim.search.judge import CLOCK_TRIALS, Judge, first_difference, first_divergence

_MAX_NAMED = 12

Rerun = Callable[[Probe], Record]


class FindingKind(StrEnum):
    HIDDEN_STATE = "hidden_state"
    CONSTRUCTOR = "constructor"
    CLOCK = "clock"
    RANDOMNESS = "randomness"
    NONDETERMINISM = "nondeterminism"
    DIVERGENCE = "divergence"
    MISMATCH = "mismatch"
    FAILURE = "failure"
    STUCK = "stuck"
    RESULT = "result"
    RUNTIME = "runtime"


def shrink(judge: Judge, plan: Plan, record: Record) -> tuple[Plan, Record]:
    """The plan with the fewest faults that still shows the same sign."""
    sign = record.symptom and record.symptom.sign

    def shows(faults: tuple[PlannedFault, ...]) -> bool:
        nonlocal plan, record
        tried = judge.try_out(fewer := replace(plan, faults=faults))
        if found := tried.symptom is not None and tried.symptom.sign is sign:
            plan, record = fewer, tried
        return found

    def without_one() -> list[tuple[PlannedFault, ...]]:
        return [tuple(f for f in plan.faults if f is not left) for left in plan.faults]

    if plan.faults and not shows(()) and not any(shows((fault,)) for fault, _ in record.fired):
        while any(map(shows, without_one())):
            pass
    return plan, record


def diagnose(judge: Judge, plan: Plan, record: Record, symptom: Symptom) -> tuple[FindingKind, str]:
    if symptom.sign is Sign.BROKEN:
        return FindingKind.RUNTIME, f"{symptom.text}\nThat is a bug in meshd, not in the program."
    if symptom.sign is Sign.CONSTRUCTOR:
        constructor = "launch" if judge.subject.spec.is_compiled else "__init__"
        return FindingKind.CONSTRUCTOR, (
            f"the constructor changes state: {constructor} wrote to {symptom.text} when the "
            "program was launched again. It runs after every recovery, so set first values in "
            "init()."
        )
    if symptom.sign is Sign.REBOUND:
        return FindingKind.HIDDEN_STATE, (
            f"state is kept outside the view: {symptom.text} was an array from ctx.array, and has "
            f"been replaced by a copy.\nChange it in place, as in `{symptom.text} += ...` or "
            f"`{symptom.text}[:] = ...`."
        )
    if symptom.sign is Sign.STUCK and not record.fired:
        return FindingKind.STUCK, f"the group does not finish: {symptom.text}"
    script = record.history or max((m.history for m, _ in record.seen), key=len, default=())
    script = max(record.answers, key=len, default=script) if not record.final else script
    inquiry = _Inquiry(judge, plan, script)
    return (
        inquiry.blame_ambient(record) or inquiry.blame_calm_run() or inquiry.blame_relaunch(symptom)
    )


class _Inquiry:
    def __init__(self, judge: Judge, plan: Plan, script: History) -> None:
        self._judge = judge
        self._plan = plan
        self._script = script
        self._calm = self._calmly()(judge.everywhere)

    def _calmly(self, **salts: int) -> Rerun:
        return lambda probe: self._judge.calm_run(self._script, probe, **salts)

    def _contrast(self, rerun: Rerun) -> str | None:
        """How another run first differs from the calm one."""
        other, calm = rerun(self._judge.everywhere), self._calm
        if moment := first_difference(other, dict(calm.seen)):
            probe = Probe(capture={moment[:2]})
            theirs = [c for m, c in self._calmly()(probe).captures if m == moment]
            ours = [c for m, c in rerun(probe).captures if m == moment]
            spots = (_spot(mine.arrays, them.arrays) for mine in ours for them in theirs[:1])
            spot = next(filter(None, spots), "the view differs")
            return f"after {moment.cause} on rank {moment.rank}, {spot}"
        if other.symptom != calm.symptom:
            return other.symptom.text if other.symptom else "the run ends differently"
        return other.changed_answer or self._judge.other_difference(other, calm)

    def blame_ambient(self, record: Record) -> tuple[FindingKind, str] | None:
        """Vary nothing; then only the randomness; then only the clock."""
        if effect := self._contrast(self._calmly()):
            return FindingKind.NONDETERMINISM, (
                f"two runs without faults are not the same: {effect}. The program depends on "
                "something outside its view and settings: the clock through datetime, a library's "
                "unseeded randomness or global state, or a file. Use ctx.step and ctx.rng()."
            )
        uses = record.uses | self._calm.uses
        if ENTROPY in uses and (effect := self._contrast(self._calmly(entropy=self._plan.entropy))):
            return FindingKind.RANDOMNESS, (
                f"the result depends on unseeded randomness, from {_any_of(uses[ENTROPY])}. "
                f"With other random numbers, {effect}. Draw from ctx.rng() instead."
            )
        for clock in (self._plan.clock, *range(1, CLOCK_TRIALS)) if CLOCK in uses else ():
            if effect := self._contrast(self._calmly(clock=clock)):
                return FindingKind.CLOCK, (
                    f"the result depends on the clock, read by {_any_of(uses[CLOCK])}. At "
                    f"another time, {effect}. Count with ctx.step instead."
                )
        return None

    def blame_calm_run(self) -> tuple[FindingKind, str] | None:
        if moment := first_divergence(self._calm):
            captures = dict(self._calmly()(Probe(capture={moment[:2]})).captures)
            ours, theirs = captures[moment], captures[moment._replace(rank=0)]
            return FindingKind.DIVERGENCE, (
                f"the members diverge in {moment.cause}: between rank {moment.rank} and rank 0, "
                f"{_spot(_replicated(ours), _replicated(theirs))}. Change it only by values that "
                "all ranks share, or declare it with local=True."
            )
        if not (symptom := self._calm.symptom):
            return None
        if symptom.sign is Sign.STUCK:
            return FindingKind.STUCK, f"the group does not finish: {symptom.text}"
        if isinstance(self._calm.error, OutOfStep):
            return FindingKind.MISMATCH, symptom.text
        return FindingKind.FAILURE, f"the group fails: {symptom.text}"

    def blame_relaunch(self, symptom: Symptom) -> tuple[FindingKind, str]:
        """Compare each member that was constructed anew with one that ran on."""

        def rerun(probe: Probe) -> Record:
            return self._judge.run(self._plan, probe)

        effect = self._contrast(rerun) or symptom.text
        if self._judge.subject.items and symptom.sign is Sign.DIFFERS:
            return FindingKind.HIDDEN_STATE, (
                f"a result depends on who ran the item, or on what they had run before: {effect}\n"
                "Let it depend on the item, the settings and ctx.rng() alone."
            )
        if self._judge.subject.spec.is_compiled:
            return FindingKind.RESULT, (
                f"a run with faults is not the same as one without: {effect}\nLook for state in a "
                "static variable or from malloc, which a recovery loses. Keep it in a meshd_array."
            )
        fresh = [(m, c) for m, c in rerun(Probe(relaunches=True)).captures if c.relaunched]
        ran_on = dict(self._calmly()(Probe(capture={m[:2] for m, _ in fresh})).captures)
        for moment, capture in fresh:
            had = ran_on[moment].outside if moment in ran_on else {}
            if lost := [name for name in had if had[name] != capture.outside.get(name)]:
                return FindingKind.HIDDEN_STATE, (
                    f"state is kept outside the view, in {_any_of(lost)}.\nIt was "
                    f"lost when the program was launched again at step {moment.step}. Beside a run "
                    f"without faults:\n{effect}\nKeep state in a ctx.array, and draw "
                    "from a new ctx.rng() in each step."
                )
        if symptom.sign is Sign.STUCK:
            return (
                FindingKind.STUCK,
                f"the group does not finish once the faults stop: {symptom.text}",
            )
        return FindingKind.RESULT, (
            f"a run with faults is not the same as one without: {effect}\nEither the program keeps "
            "state where the simulator cannot see it, in a library or a file, or meshd has a bug."
        )


def _any_of(suspects: Collection[str]) -> str:
    more = len(suspects) - _MAX_NAMED
    named = " or ".join(list(suspects)[:_MAX_NAMED])
    return f"{named} or {more} more" if more > 0 else named


def _replicated(capture: Capture) -> dict[str, NDArray[Any]]:
    return {name: array for name, array in capture.arrays.items() if name not in capture.local}


def _spot(ours: dict[str, NDArray[Any]], theirs: dict[str, NDArray[Any]]) -> str | None:
    """The first element whose bits differ."""
    for name in {**theirs, **ours}:
        a, b = ours.get(name), theirs.get(name)
        if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"array {name!r} is declared differently"
        differing = np.flatnonzero(a.reshape(-1).view(np.uint8) != b.reshape(-1).view(np.uint8))
        if differing.size:
            index = np.unravel_index(differing[0] // a.itemsize, a.shape)
            spelled = ", ".join(map(str, index)) or "0"
            return f"array {name!r} differs at index [{spelled}]: {a[index]!s} and {b[index]!s}"
    return None
