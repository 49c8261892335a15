"""One launch of a program: what each ticket means. It never blocks for longer than one round's
bound, and knows nothing of processes or sockets."""

import inspect
import operator
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from meshd import native
from meshd.errors import InputError
from meshd.mailbox.gauges import STEP, Gauges
from meshd.mailbox.region import write_from
from meshd.mailbox.tickets import OP_TASK, PROGRAM_OPS, R_BAD_OP, R_NONE, U32_MAX
from meshd.program.base import Program
from meshd.program.context import Context, State
from meshd.program.manifest import RUNTIME_COUNTERS
from meshd.program.spec import Spec
from meshd.relay.rounds import park
from meshd.worker.messages import Snapshot
from meshd.worker.stepper import Stepper

_INITS = RUNTIME_COUNTERS.index("inits")


class Device:
    def __init__(
        self, cls: type[Program], spec: Spec, rank: int, exchange: native.Exchange, state: State
    ) -> None:
        """Construct the program on a view that is fresh or already restored."""
        manifest = spec.manifest
        self.state = state
        self._spec = spec
        self._exchange = exchange
        self._ctx = Context(spec, rank, exchange, state)
        self._ctx._step = state.gauges.words[STEP]
        self._program = cls(self._ctx)
        state.constructing = False

        self._task: Callable[[int, int], int | None] | None = getattr(self._program, "task", None)
        self.stepper: Stepper | None = None
        if hasattr(cls, "step"):
            self.stepper = Stepper(self._program.step, self._ctx, state, manifest)  # type: ignore[attr-defined]
            self.stepper.write_progress()
            if (manifest.nodes, manifest.fanout) != (1, 1):
                raise InputError("program.toml: a step program has `nodes` = 1 and `fanout` = 1")
        elif spec.steps is not None:
            raise InputError(f"--steps needs a step program, and {manifest.name} has no `step`")
        if manifest.resizable and any(array.local for array in state.layout.arrays.values()):
            raise InputError("program.toml: a `resizable` program cannot have local arrays")

    def task(self, op: int, arg: int) -> int:
        if self.state.finished:
            raise InputError("the program has finished, and takes no more tasks")
        if self._task is None or (op != OP_TASK and op not in PROGRAM_OPS):
            return R_BAD_OP
        result = self._task(op, arg)
        try:
            return R_NONE if result is None else operator.index(result) & U32_MAX
        except TypeError:
            raise TypeError(f"task() must return an int, not {type(result).__name__}") from None

    async def init(self, nodes: list[Gauges]) -> int:
        state, gauges = self.state, self.state.gauges
        if self.stepper and self.stepper.parked:
            raise InputError("init cannot run while a step is parked; finish that step first")
        if any(node.counters[_INITS] for node in nodes):  # a second init gets a fresh view too
            np.frombuffer(state.view, np.uint8, state.layout.size_bytes)[:] = 0
            self._ctx._step = gauges.words[STEP] = 0
            state.finished = False
        await self._call_optional("init")
        gauges.counters[_INITS] += 1
        return R_NONE

    async def run_to(self, stepper: Stepper, limit: int, abandoned: Callable[[], bool]) -> int:
        """Carry out a grant: as many batches as it takes to reach `limit`."""
        first = self._ctx.step
        while stepper.parked or (self._ctx.step < limit and not self.state.finished):
            stepper.run_batch(limit)
            if stepper.parked or abandoned():
                await park()
        return self._ctx.step - first

    async def export(self, folder: Path, lead: bool) -> int:
        from meshd.worker.export import write_results

        await self._call_optional("export", folder)
        if lead:
            write_results(self.state, folder)
        return R_NONE

    async def _call_optional(self, method: str, *args: object) -> None:
        if hasattr(self._program, method):
            result = getattr(self._program, method)(*args)
            if inspect.isawaitable(result):
                await result

    def commit(self, buffer_fd: int) -> Snapshot:
        state, layout = self.state, self.state.layout
        view = memoryview(state.view)[: layout.size_bytes]
        write_from(buffer_fd, view)
        return Snapshot(
            step=self._ctx.step,
            round=self._exchange.round(),
            finished=state.finished,
            reads_steps=state.reads_steps,
            view_bytes=layout.size_bytes,
            arrays=tuple(layout.arrays.values()),
            digests={
                name: xxhash.xxh3_128_hexdigest(view[array.offset : array.end])
                for name, array in layout.arrays.items()
            },
            counters=dict(
                zip(self._spec.manifest.counter_names, state.gauges.counters, strict=False)
            ),
            curves=state.curves.save(),
        )
