"""One launch of a program: what each ticket means. It never blocks for longer than one round's
bound, and knows nothing of processes or sockets."""

import inspect
import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import msgpack

from meshd import native
from meshd.errors import InputError
from meshd.mailbox.gauges import MARK, STEP, Gauges
from meshd.mailbox.tickets import OP_TASK, PROGRAM_OPS, R_BAD_OP, R_NONE, U32_MAX
from meshd.mailbox.view import ALIGNMENT_BYTES, MAX_KEPT_ARRAYS, MAX_VIEW_BYTES, Array, ViewCopy
from meshd.program.base import Program
from meshd.program.context import Context, MemberState
from meshd.program.finite import NotFinite, first_not_finite, has_infinity
from meshd.program.inputs import InputQueue
from meshd.program.kinds import ProgramKind, kind_of_program
from meshd.program.manifest import MAX_BODY_BYTES, RUNTIME_COUNTERS, Manifest, Policy
from meshd.program.pushes import Pushes
from meshd.program.spec import Spec
from meshd.relay.exchange import Activity, Exchange, park
from meshd.text import name_bytes
from meshd.worker.commit import Contents
from meshd.worker.items import check_job_program
from meshd.worker.snapshot import MAX_BLOB_BYTES, READINGS_BLOB, Piece, Snapshot, gaps_between
from meshd.worker.stepper import CompiledStepper, Ring, Stepper

_FINISHED = "the program has finished, and takes no more tasks"
INITS = RUNTIME_COUNTERS.index("inits")


def _decode_readings(data: bytes | None) -> dict[str, ViewCopy]:
    return msgpack.decode(data, type=dict[str, ViewCopy]) if data else {}


def _check_methods(cls: type[Program], manifest: Manifest) -> None:
    if manifest.policy is Policy.JOB:
        check_job_program(cls, manifest)
    if manifest.inbox and not hasattr(cls, "consume"):
        raise InputError("a program with an `inbox` needs a method `consume(self, record)`")
    if manifest.inbox and inspect.iscoroutinefunction(getattr(cls, "consume", None)):
        raise InputError("`consume` cannot be async; collectives belong in `step`")


class Device:
    def __init__(
        self, cls: type[Program], spec: Spec, exchange: Exchange, state: MemberState
    ) -> None:
        """Construct the program on a view that is fresh or already restored."""
        manifest = spec.manifest
        self.state = state
        self.activity = Activity.STEP
        self._spec = spec
        self._exchange = exchange
        self.ctx = Context(spec, exchange, state)
        self._stops_on_nan = spec.options.stop_on_nan
        self._not_finite: dict[str, tuple[str, str | None]] = {}  # each with its array's digest
        if self._stops_on_nan:
            state.curves.on_not_finite = self._refuse_metric
        self.ctx._step = state.gauges.words[STEP]
        _check_methods(cls, manifest)
        self.kind = kind_of_program(hasattr(cls, "step"), manifest)
        if self.kind in (ProgramKind.STEP, ProgramKind.CONSUMER):
            state.readings = _decode_readings(state.blobs.get(READINGS_BLOB))
        if self.kind is not ProgramKind.STEP:
            self.ctx._forbid_messages()
        self.program = cls(self.ctx)
        self.taken_by_keeper = state.keeper.start(state.saved) if state.keeper else set()
        if queue := manifest.input_queue:
            state.input = InputQueue(
                self.ctx.array("meshd.input", queue[1], np.uint8, at=queue[0]),
                self.ctx.array("meshd.input_ends", 2, np.uint64),
            )
        state.constructing = False
        arrays = tuple(state.layout.arrays.values())
        self._bound = _arrays_of(self.program, state.view)
        self._gaps = list(gaps_between(arrays, state.layout.size_bytes))
        self._split = [array for array in arrays if array.rows is not None]
        self._row_sums: dict[str, tuple[str, tuple[int, int]]] = {}  # each with its block's digest

        self._record_bytes = inbox.record_bytes if (inbox := manifest.inbox_shape) else 0
        self._task: Any = getattr(self.program, "task", None)
        self._task_ops = {OP_TASK, *PROGRAM_OPS} if self._task else set()
        self.stepper: Stepper | None = None
        if self.kind is ProgramKind.STEP:
            program: Any = self.program
            self.stepper = (
                CompiledStepper(program, self.ctx, state, manifest)
                if spec.is_compiled
                else Stepper(program.step, self.ctx, state, manifest)
            )
            self.stepper.write_progress()
            if self._stops_on_nan:
                self.stepper.after_step = lambda: self._check_arrays(
                    f"after step {self.ctx.step - 1}"
                )
            if (manifest.nodes, manifest.fanout) != (1, 1):
                raise InputError("program.toml: a step program has `nodes` = 1 and `fanout` = 1")
        elif spec.steps is not None:
            raise InputError(f"--steps needs a step program, and {manifest.name} has no `step`")
        elif self._split:
            raise InputError(f"array {self._split[0].name!r} is split, which needs a step program")
        if manifest.resizable and (state.keeper or any(array.local for array in arrays)):
            raise InputError("program.toml: a `resizable` program cannot have local arrays")

    def task(self, op: int, arg: int) -> int:
        if self.state.finished:
            raise InputError(_FINISHED)
        if op not in self._task_ops:
            return R_BAD_OP
        result = self._task(op, arg)
        if self._stops_on_nan:
            self._check_arrays(f"after a task of op {op}, before step {self.ctx.step}")
        if type(result) is int:
            return result & U32_MAX
        try:
            return R_NONE if result is None else operator.index(result) & U32_MAX
        except TypeError:
            raise TypeError(f"task() must return an int, not {type(result).__name__}") from None

    def request(self, body: bytes) -> bytes:
        manifest = self._spec.manifest
        if self.state.finished:
            raise InputError(_FINISHED)
        if not hasattr(self.program, "request"):
            raise InputError(f"{manifest.name} takes no requests: it has no `request` method")
        no_window = None, MAX_BODY_BYTES
        inbound, outbound = manifest.windows or (no_window, no_window)
        self._fill_window(inbound, body, "request", InputError)
        response = self.program.request(body)
        if self._stops_on_nan:
            self._check_arrays(f"after a request, before step {self.ctx.step}")
        if not isinstance(response, bytes | bytearray | memoryview):
            raise TypeError(f"request() must return bytes, not {type(response).__name__}")
        self._fill_window(outbound, response := bytes(response), "response", ValueError)
        return response

    def _fill_window(
        self, window: tuple[int | None, int], data: bytes, what: str, error: type[Exception]
    ) -> None:
        offset, room = window[0], min(window[1], MAX_BODY_BYTES)
        if len(data) > room:
            raise error(f"the {what} has {len(data)} bytes, and its window holds {room}")
        if offset is not None:
            self.state.view[offset : offset + len(data)] = data

    def put_input(self, data: bytes) -> int:
        if self.state.finished:
            raise InputError(_FINISHED)
        if self.state.input is None:
            raise InputError(f"{self._spec.manifest.name} has no `input` in its program.toml")
        self.state.input.put(data)
        return len(data)

    def consume(self, data: bytes, count: int, pushes: Pushes) -> int:
        """The first `count` records. Returns how many it took before the program finished."""
        state, words, program = self.state, self.state.gauges.words, self.program
        consume, size = program.consume, self._record_bytes  # type: ignore[attr-defined]
        pushes.is_urgent = False
        try:
            for index in range(count):
                if state.finished:
                    return index
                words[MARK] += 1
                consume(data[index * size : (index + 1) * size])
                if self._stops_on_nan:
                    self._check_arrays(f"after a record, before step {self.ctx.step}")
        finally:
            pushes.is_urgent = True
        return count

    def put_readings(self, data: bytes) -> int:
        if not self.state.finished:
            self.state.readings, self.state.blobs[READINGS_BLOB] = _decode_readings(data), data
        return R_NONE

    async def init(self, nodes: list[Gauges]) -> int:
        state, gauges = self.state, self.state.gauges
        if self.stepper and self.stepper.parked:
            raise InputError("init cannot run while a step is parked; finish that step first")
        if any(node.counters[INITS] for node in nodes):  # a second init gets a fresh view too
            np.frombuffer(state.view, np.uint8, state.layout.size_bytes)[:] = 0
            self.ctx._step = gauges.words[STEP] = 0
            state.finished = False
        with self._doing(Activity.INIT):
            await self._call_optional("init")
        if self.kind in (ProgramKind.STEP, ProgramKind.CONSUMER) or self._stops_on_nan:
            arrays = self.arrays().items()
            state.may_be_infinite = tuple(it.name for it, data in arrays if has_infinity(it, data))
        if self._stops_on_nan:
            self._check_arrays("after init")
        gauges.counters[INITS] += 1
        return R_NONE

    async def run_to(self, stepper: Stepper, limit: int, ring: Ring) -> int:
        """Carry out a grant: as many batches as it takes to reach `limit`, or an earlier hold."""
        first = self.ctx.step
        while stepper.parked or (self.ctx.step < limit and not self.state.finished):
            stepper.run_batch(limit, ring)
            if self.state.pushes and (stepper.parked or stepper.permit != native.MAY_STEP):
                self.state.pushes.flush()
            if stepper.parked or ring.closed():
                await park()
            elif stepper.permit == native.HELD:
                self._exchange.await_hold_end(ring)
            elif stepper.permit == native.GRANT_OVER:
                break
        return self.ctx.step - first

    async def export(self, folder: Path) -> int:
        from meshd.worker.export import write_results

        pushes, self.state.pushes = self.state.pushes, None  # no recovery would repeat them
        try:
            with self._doing(Activity.EXPORT):
                await self._call_optional("export", folder)
                await write_results(self.ctx, self.arrays(), self.state.curves.save(), folder)
        finally:
            self.state.pushes = pushes
        return R_NONE

    @contextmanager
    def _doing(self, activity: Activity) -> Iterator[None]:
        self._exchange.set_phase(activity)
        self.activity = activity
        try:
            yield
        finally:
            self._exchange.set_phase(Activity.STEP)
            self.activity = Activity.STEP

    async def _call_optional(self, method: str, *args: object) -> None:
        if hasattr(self.program, method):
            result = getattr(self.program, method)(*args)
            if inspect.isawaitable(result):
                await result

    def _refuse_metric(self, name: str, step: int, value: float) -> None:
        raise NotFinite(f"metric {name!r} is not finite: {value}", self.ctx.rank, f"in step {step}")

    def _check_arrays(self, when: str) -> None:
        for array, data in self.arrays().items():
            if where := first_not_finite(array, data, self.state.may_be_infinite):
                raise NotFinite(
                    f"array {array.name!r} is not finite: {where},", self.ctx.rank, when
                )

    def _find_not_finite(self, array: Array, data: memoryview, digest: str) -> str | None:
        if self._not_finite.get(array.name, ("",))[0] != digest:
            where = first_not_finite(array, data, self.state.may_be_infinite)
            self._not_finite[array.name] = digest, where
        return self._not_finite[array.name][1]

    def _warn_of_rebinding(self) -> None:
        now = _arrays_of(self.program, self.state.view)
        for name in sorted(self._bound - now):
            if not self.ctx.rank and isinstance(getattr(self.program, name, None), np.ndarray):
                print(
                    f"warning: self.{name} is no longer the array that ctx.array gave, so its "
                    f"values are not kept; write `self.{name}[:] = ...`",
                    file=sys.stderr,
                )
        self._bound &= now

    def arrays(self) -> dict[Array, memoryview]:
        """All that a commit would have now, with their bytes. It brings the blobs up to date."""
        state, view = self.state, memoryview(self.state.view)
        arrays = {it: view[it.offset : it.end] for it in state.layout.arrays.values()}
        if not state.keeper:
            return arrays
        kept, end = state.keeper.capture(), state.layout.size_bytes
        state.blobs |= kept.blobs
        for name, (values, local) in kept.arrays.items():
            dtype, offset = values.dtype, end + -end % ALIGNMENT_BYTES
            array = Array(
                name, dtype.name, dtype.itemsize, values.shape, offset, local, None, False
            )
            arrays[array], end = values.reshape(-1).view(np.uint8).data, array.end
        if len(kept.arrays) > MAX_KEPT_ARRAYS or end > MAX_VIEW_BYTES:
            raise InputError(
                f"a member's state is at most {name_bytes(MAX_VIEW_BYTES)} in {MAX_KEPT_ARRAYS} "
                f"arrays, and this one's is {name_bytes(end)} in {len(kept.arrays)}"
            )
        return arrays

    def snapshot(self) -> tuple[Snapshot, Contents]:
        """This member's part of a commit, and the bytes of each of its pieces."""
        self._warn_of_rebinding()
        state, layout, contents = self.state, self.state.layout, Contents()
        view, arrays = memoryview(state.view), self.arrays()
        if (blob_bytes := sum(map(len, state.blobs.values()))) > MAX_BLOB_BYTES:
            raise InputError(
                f"a commit holds at most {name_bytes(MAX_BLOB_BYTES)} outside the view, and this "
                f"one has {name_bytes(blob_bytes)}"
            )

        def add(data: memoryview) -> Piece:
            contents[piece := Piece.of(data)] = data
            return piece

        digests = {array.name: add(data).digest for array, data in arrays.items()}
        snapshot = Snapshot(
            step=self.ctx.step,
            round=self._exchange.round(),
            finished=state.finished,
            reads_steps=state.reads_steps,
            view_bytes=layout.size_bytes,
            arrays=tuple(arrays),
            digests=digests,
            counters=dict(
                zip(self._spec.manifest.counter_names, state.gauges.counters, strict=False)
            ),
            curves=state.curves.save(),
            gaps=tuple(
                (start, add(view[start:end]))
                for start, end in self._gaps
                if end - start >= ALIGNMENT_BYTES or any(view[start:end])  # else it is padding
            ),
            blobs={name: add(memoryview(data)) for name, data in state.blobs.items()},
            row_sums={it.name: self._sum_of_rows(it, digests[it.name]) for it in self._split},
            not_finite={
                array.name: where
                for array, data in arrays.items()
                if (where := self._find_not_finite(array, data, digests[array.name]))
            },
            may_be_infinite=state.may_be_infinite,
        )
        return snapshot, contents

    def _sum_of_rows(self, array: Array, digest: str) -> tuple[int, int]:
        known = self._row_sums.get(array.name)
        if not known or known[0] != digest:
            block = memoryview(self.state.view)[array.offset : array.end]
            first_row = self.ctx.rows(array.whole_shape[0]).start
            known = digest, native.sum_of_rows(block, array.row_bytes, first_row)
            self._row_sums[array.name] = known
        return known[1]


def _arrays_of(program: object, view: Any) -> set[str]:
    """The names of its attributes that lie in the view."""
    whole = np.frombuffer(view, np.uint8)
    arrays = getattr(program, "__dict__", {}).items()
    return {
        name for name, it in arrays if isinstance(it, np.ndarray) and np.may_share_memory(it, whole)
    }
