"""Runs a program's steps in batches, and keeps a step parked while it waits for other members."""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from meshd.mailbox.gauges import STEP
from meshd.mailbox.tickets import NO_LIMIT, U32_MAX
from meshd.native import MAY_STEP
from meshd.program.context import Context, MemberState
from meshd.program.manifest import RUNTIME_COUNTERS, Manifest
from meshd.worker.awaiting import Work, check_parked

if TYPE_CHECKING:
    from meshd.program.compiled import Compiled

_STEPS, _TIMEOUTS = RUNTIME_COUNTERS.index("steps"), RUNTIME_COUNTERS.index("timeouts")


class Ring(Protocol):
    """What a worker needs of `native.Node`."""

    def take(self) -> tuple[int, int, int, int] | None: ...
    def claim(self) -> tuple[int, int, int, int] | None: ...
    def begin_step(self, step: int, /) -> int: ...
    def complete(self, ticket: int, result: int, status: int, /) -> None: ...
    def closed(self) -> bool: ...


class Stepper:
    def __init__(
        self, step: Callable[[], Work], ctx: Context, state: MemberState, manifest: Manifest
    ) -> None:
        self.parked: Work | None = None
        self.permit = MAY_STEP  # the ring's last word on beginning a step
        self.new_step = step
        self.after_step: Callable[[], None] | None = None
        self._ctx = ctx
        self._state = state
        self._manifest = manifest

    def run_batch(self, limit: int, ring: Ring) -> int:
        """Step to the batch's end or to `limit`, unless a hold comes or a wait's bound runs out.

        Returns the number of steps finished. A parked step goes on from its `await`, so no round
        is ever computed or released twice.
        """
        ctx, state = self._ctx, self._state
        words, counters = state.gauges.words, state.gauges.counters
        first, per_task = ctx._step, self._manifest.steps_per_task
        end = min(limit, first - first % per_task + per_task)
        begin_step, pushes, self.permit = ring.begin_step, state.pushes, MAY_STEP
        while ctx._step < end and (self.parked or not state.finished):
            if not self.parked and (permit := begin_step(ctx._step)) != MAY_STEP:
                self.permit = permit
                break
            step, self.parked = self.parked or self.new_step(), None
            try:
                check_parked(step, step.send(None))
            except StopIteration:
                ctx._step = words[STEP] = ctx._step + 1
            else:
                self.parked = step
                counters[_TIMEOUTS] += 1
                break
            counters[_STEPS] += 1
            if self.after_step:
                self.after_step()
            if pushes and pushes.needs_tending:
                pushes.after_step()
        self.write_progress()
        return ctx._step - first

    def write_progress(self) -> None:
        if (offset := self._manifest.progress) is not None:
            step, pending = self._ctx._step, self.parked is not None
            pending_round = self._ctx._exchange.round() & U32_MAX if pending else 0
            words = step & U32_MAX, pending, pending, pending_round, step >> 32
            struct.pack_into("5I", self._state.view, offset, *words)

    def close(self) -> None:
        if self.parked:
            with suppress(Exception):  # the step's work is being thrown away, whatever it says
                self.parked.close()
            self.parked = None


class CompiledStepper(Stepper):
    """One call into a compiled program runs a whole batch or grant, or up to a step that pushes."""

    def __init__(
        self, program: "Compiled", ctx: Context, state: MemberState, manifest: Manifest
    ) -> None:
        super().__init__(program.step, ctx, state, manifest)  # type: ignore[attr-defined]
        self._program = program

    def run_batch(self, limit: int, ring: Ring) -> int:
        ctx, first, per_task = self._ctx, self._ctx._step, self._manifest.steps_per_task
        end = first - first % per_task + per_task if limit == NO_LIMIT else limit
        pushes, self._program.ring, self.permit = self._state.pushes, ring, MAY_STEP
        while self.parked or (ctx._step < end and not self._state.finished):
            if not self.parked and (permit := ring.begin_step(ctx._step)) != MAY_STEP:
                self.permit = permit
                break
            one_by_one = self.after_step or (pushes and pushes.needs_tending)
            self._program.stop_at = ctx._step + 1 if one_by_one else end
            steps, self.parked = self.parked or self.new_step(), None
            with suppress(StopIteration):
                steps.send(None)
                self.parked = steps
                self._state.gauges.counters[_TIMEOUTS] += 1
                break
            if self.after_step:
                self.after_step()
            if pushes and pushes.needs_tending:
                pushes.after_step()
        self.write_progress()
        return ctx._step - first
