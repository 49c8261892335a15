"""A `program.c` as a `Program`. `native/py_compiled.c` calls back into `_Callbacks`."""

import ctypes
import os
from collections.abc import Callable, Coroutine
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from greenlet import GreenletExit, getcurrent, greenlet
from numpy.typing import NDArray

from meshd import native
from meshd.errors import InputError
from meshd.mailbox.gauges import MAX_METRICS, STEP
from meshd.mailbox.region import write_from
from meshd.program.base import Program
from meshd.program.compiler import build
from meshd.program.context import Context
from meshd.program.manifest import Policy, read_manifest
from meshd.program.settings import flatten
from meshd.relay.exchange import OPERATIONS, Mismatch, dtype_of, park
from meshd.relay.rounds import describe_round
from meshd.relay.stall import WaitingCall
from meshd.text import suggest

_LOCAL = -2
_NOBODY = -1
_SIZE = np.dtype(np.uintp)
_POINT = np.dtype([("metric", "u8"), ("step", "u8"), ("value", "f8")])


def _memory(address: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    raw = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(raw), dtype)


def _guarded_copy(array: NDArray[Any]) -> NDArray[Any]:
    """The sanitizer watches the ends of what malloc gives. In the view, arrays lie side by side."""
    malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
    copy = _memory(malloc(array.nbytes), array.dtype, array.size)
    copy[:] = array
    return copy


def _copy(library: bytes) -> int:
    """Each launch loads one of its own, and so has fresh static variables."""
    write_from(fd := native.create_memfd("meshd program"), memoryview(library))
    return fd


class _Callbacks:
    def __init__(self, ctx: Context, settings: dict[str, Any], has_guards: bool) -> None:
        self.guarded: list[tuple[NDArray[Any], NDArray[Any]]] = []  # arrays, with C's copies
        self._has_guards = has_guards
        self._ctx = ctx
        self._settings = settings
        self._metrics: list[str] = []
        self._where = ""
        self.item_result: object = None

    def array(self, name: str, code: int, count: int, place: int) -> int:
        if not self._ctx._state.constructing:
            raise InputError(f"meshd_array({name!r}) belongs in launch")
        at = None if place < 0 else place
        array = self._ctx.array(name, count, dtype_of(code), local=place == _LOCAL, at=at)
        if not self._has_guards or at is not None or not count:
            return array.ctypes.data
        self.guarded.append((array, copy := _guarded_copy(array)))
        return copy.ctypes.data

    def setting(self, key: str) -> float:
        if key not in self._settings:
            raise InputError(f"no setting {key!r} in program.toml; {suggest(key, self._settings)}")
        if not isinstance(value := self._settings[key], int | float):
            raise InputError(f"the setting {key!r} must be a number, not {value!r}")
        if isinstance(value, int) and abs(value) > 2**53 and float(value) != value:
            raise InputError(f"C reads the setting {key!r} as a double, which cannot hold {value}")
        return float(value)

    def counter_index(self, name: str) -> int:
        self._ctx.count(name, 0)
        return self._ctx._counters[name]

    def metric_index(self, name: str) -> int:
        if len(self._metrics) == MAX_METRICS:
            raise ValueError(f"metric {name!r} is one more than the limit of {MAX_METRICS}")
        self._metrics.append(name)
        return len(self._metrics) - 1

    def record(self, data: bytes) -> None:
        points = np.frombuffer(data, _POINT)
        for index, name in enumerate(self._metrics):
            own = points if len(self._metrics) == 1 else points[points["metric"] == index]
            self._ctx._state.curves.record_many(name, own["step"], own["value"])

    def finish(self) -> None:
        self._ctx.finish()

    def push(self, record: bytes, to: str | None, step: int) -> None:
        self._ctx._step = step
        self._ctx.push(record, to)

    def result(self, code: int, values: int, count: int) -> None:
        if self._ctx._item is None:
            raise InputError("meshd_result belongs in item")
        array = _memory(values, dtype_of(code), 1 if count < 0 else count)
        self.item_result = array.item() if count < 0 else array.copy()

    def refuse(self, message: bytes) -> None:
        raise InputError(message.decode(errors="replace"))

    # Calls that may wait. Each gets copies of C's arrays, unless it is native from end to end: the
    # originals may be on a greenlet's stack, which moves while another runs.

    def at(self, file: bytes, line: int, step: int) -> None:
        self._where, self._ctx._step = f"{self._ctx.folder / os.fsdecode(file)}:{line}", step

    def _park(self, call: str, *, in_round: bool = False) -> None:
        self._ctx._state.compiled_call = WaitingCall(call, self._where, in_round)
        getcurrent().parent.switch()  # type: ignore[union-attr]

    def _see_through(self, call: str, work: Coroutine[Any, None, Any]) -> Any:
        try:
            while True:
                work.send(None)
                self._park(call)
        except StopIteration as stop:
            return stop.value

    def held_up_in_round(self, outcome: int) -> None:
        ctx = self._ctx
        if outcome == native.MISMATCH:
            raise Mismatch(ctx._describe_mismatch())
        self._park(describe_round(*ctx._exchange.stamp(ctx.rank)[3:8]), in_round=True)

    def collective(
        self, operation: int, root: int, code: int, source: int, target: int, count: int
    ) -> None:
        """Through an exchange that is not the native one, as the simulator's is not."""
        exchange, dtype = self._ctx._exchange, dtype_of(code)
        x = _memory(source, dtype, count).copy()
        gathers = operation in (native.GATHER, native.BARRIER)
        out = np.empty((self._ctx.size, count) if gathers else count, dtype)
        outcome = exchange.run(operation, root, self._ctx.step, x, out)
        while outcome != native.DONE:
            self.held_up_in_round(outcome)
            outcome = exchange.resume()
        _memory(target, dtype, out.size)[:] = out.ravel()

    def held_up_in_transfer(self, to: int, source: int, tag: int) -> None:
        self._park(_describe_transfer(to, source, tag))

    def refuse_misfit(self, source: int, code: int, count: int, wanted: int, room: int) -> None:
        raise _misfit(f"the message from rank {source}", dtype_of(code), count, wanted, room)

    def transfer(
        self, code: int, tag: int, to: int, values: int, count: int, source: int, into: int,
        room: int,
    ) -> int:  # fmt: skip
        x = None if to == _NOBODY else _memory(values, dtype_of(code), count).copy()
        ranks = (None if rank == _NOBODY else rank for rank in (to, source))
        call = _describe_transfer(to, source, tag)
        got = self._see_through(call, self._ctx.sendrecv(x, next(ranks), next(ranks), tag=tag))
        parts = [] if got is None else [got]
        return _store(f"the message from rank {source}", parts, code, into, room)

    def uneven(
        self, name: str, root_or_op: int, code: int, values: int, counts: int, into: int, room: int,
        received: int,
    ) -> int:  # fmt: skip
        ctx = self._ctx

        def read_parts(how_many: int) -> list[NDArray[Any]]:
            ends = np.cumsum(_memory(counts, _SIZE, how_many), dtype=np.int64)
            return np.split(_memory(values, dtype_of(code), int(ends[-1])).copy(), ends[:-1])

        work: Coroutine[Any, None, Any]
        if name == "gather":
            call, work = f"gather(root={root_or_op})", ctx.gather(read_parts(1)[0], root_or_op)
        elif name == "scatter":
            parts = read_parts(ctx.size) if ctx.rank == root_or_op else None
            call, work = f"scatter(root={root_or_op})", ctx.scatter(parts, root_or_op)
        elif name == "alltoall":
            call, work = "alltoall()", ctx.alltoall(read_parts(ctx.size))
        else:
            op = next((op for op, it in OPERATIONS.items() if it == root_or_op), str(root_or_op))
            (x,) = read_parts(1)
            call, work = f"reduce_scatter({x.dtype} {x.shape}, {op=})", ctx.reduce_scatter(x, op=op)
        result = self._see_through(call, work)
        results = [result] if isinstance(result, np.ndarray) else result or []
        total = _store(f"the result of {call}", results, code, into, room)
        if received:
            _memory(received, _SIZE, len(results))[:] = [part.size for part in results]
        return total


def _describe_transfer(to: int, source: int, tag: int) -> str:
    if source == _NOBODY:
        return f"send({to=}, {tag=})"
    return f"recv({source=}, {tag=})" if to == _NOBODY else f"sendrecv({to=}, {source=}, {tag=})"


def _misfit(what: str, dtype: np.dtype[Any], count: int, wanted: int, room: int) -> ValueError:
    return ValueError(
        f"{what} does not fit: it is {count} of {dtype}, and there is room for {room} of "
        f"{dtype_of(wanted)}"
    )


def _store(what: str, parts: list[NDArray[Any]], code: int, into: int, room: int) -> int:
    dtype, count = dtype_of(code), sum(part.size for part in parts)
    for part in parts:
        if part.dtype != dtype or count > room:
            raise _misfit(what, part.dtype, count, code, room)
    if count:
        np.concatenate(parts, out=_memory(into, dtype, count))
    return count


class Compiled(Program):
    """Its `step` runs on to `stop_at` or a hold, and counts the steps itself."""

    stop_at = 0
    ring: object = None  # which says before each step whether it may begin
    library: bytes
    functions: frozenset[str]
    has_guards: bool

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._callbacks = _Callbacks(ctx, flatten(ctx.config), self.has_guards)
        gauges = ctx._state.gauges
        self._native = native.Compiled(
            _copy(self.library), ctx.rank, ctx.size, ctx._exchange, gauges.words[STEP : STEP + 1],
            gauges.counters,
        )  # fmt: skip
        self._runs_on = isinstance(ctx._exchange, native.Exchange)  # the simulator sees each step
        if "launch" in self.functions:
            self.call("launch")

    def call(self, name: str, *args: Any) -> int:
        guarded = self._callbacks.guarded
        for array, copy in guarded:
            copy[:] = array
        try:
            return self._native.call(self._callbacks, name, *args)
        finally:
            for array, copy in guarded:
                array[:] = copy

    async def _resumably(self, name: str, *args: Any) -> None:
        """On a stack of its own, which can be parked in the middle of a collective."""
        stack = greenlet(lambda: self.call(name, *args))
        try:
            stack.switch()
            while not stack.dead:
                self.ctx._step = self.ctx._state.gauges.words[STEP]
                await park()
                stack.parent = getcurrent()
                stack.switch()
        finally:
            self.ctx._step = self.ctx._state.gauges.words[STEP]
            if stack:
                stack.parent = getcurrent()
                stack.throw(GreenletExit)


async def _init(self: Compiled) -> None:
    await self._resumably("init")


async def _step(self: Compiled) -> None:
    await self._resumably("step", self.stop_at, 0, self.ring if self._runs_on else None)


def _task(self: Compiled, op: int, arg: int) -> int:
    return self.call("task", op, arg, None, self.ctx.slot)


def _item(self: Compiled, item: object) -> object:
    if type(item) is not int or not -(2**63) <= item < 2**63:
        raise InputError("a C program takes only items that are whole numbers of 64 bits")
    self._callbacks.item_result = None
    self.call("item", item % 2**64)
    return self._callbacks.item_result


def _consume(self: Compiled, record: bytes) -> None:
    aligned = np.frombuffer(record, np.uint8).copy()
    self.call("consume", aligned.ctypes.data, len(record))


@cache
def load_compiled(image: str, source: str, sanitize: bool) -> type[Program]:
    if sanitize and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise InputError("--sanitize needs gcc with its libasan, under `meshd run` or `meshd load`")
    manifest = read_manifest(Path(image))
    methods: dict[str, Callable[..., Any]] = {"init": _init, "step": _step, "task": _task}
    macros = []  # other programs may use these two names as they like
    if manifest.policy is Policy.JOB:
        methods["item"] = _item
        macros.append("MESHD_HAS_JOBS")
    if manifest.inbox:
        methods["consume"] = _consume
        macros.append("MESHD_HAS_INBOX")
    library = build(image, source, macros, sanitize)
    loaded = ctypes.CDLL(f"/proc/{os.getpid()}/fd/{_copy(library)}")
    functions = frozenset(name for name in ("launch", *methods) if hasattr(loaded, name))
    if not functions:
        *others, last = "launch", *methods
        raise InputError(f"{source}/program.c must define {', '.join(others)} or {last}")
    members = {name: methods[name] for name in methods.keys() & functions}
    facts = {
        "library": library,
        "functions": functions,
        "has_guards": sanitize and manifest.nodes == 1,
    }
    return type("Compiled", (Compiled,), facts | members)
