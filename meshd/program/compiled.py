"""A `program.c` as a `Program`. `native/py_compiled.c` calls back into `_Callbacks`."""

import ctypes
from collections.abc import Callable
from functools import cache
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
from meshd.program.settings import flatten
from meshd.relay.rounds import Mismatch, dtype_of, park
from meshd.text import suggest

_LOCAL = -2
_POINT = np.dtype([("metric", "u8"), ("step", "u8"), ("value", "f8")])


def _memory(address: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    raw = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(raw), dtype)


def _copy(library: bytes) -> int:
    """Each launch loads one of its own, and so has fresh static variables."""
    write_from(fd := native.create_memfd("meshd program"), memoryview(library))
    return fd


class _Callbacks:
    def __init__(self, ctx: Context, settings: dict[str, Any]) -> None:
        self._ctx = ctx
        self._settings = settings
        self._metrics: list[str] = []

    def array(self, name: str, code: int, count: int, place: int) -> int:
        if not self._ctx._state.constructing:
            raise InputError(f"meshd_array({name!r}) belongs in launch")
        at = None if place < 0 else place
        return self._ctx.array(
            name, count, dtype_of(code), local=place == _LOCAL, at=at
        ).ctypes.data

    def setting(self, key: str) -> float:
        if key not in self._settings:
            raise InputError(f"no setting {key!r} in program.toml; {suggest(key, self._settings)}")
        if not isinstance(value := self._settings[key], int | float):
            raise InputError(f"the setting {key!r} must be a number, not {value!r}")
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

    def refuse(self, message: bytes) -> None:
        raise InputError(message.decode(errors="replace"))

    def held_up(self, outcome: int) -> None:
        if outcome == native.MISMATCH:
            raise Mismatch(self._ctx._describe_mismatch())
        getcurrent().parent.switch()  # type: ignore[union-attr]

    def collective(
        self, operation: int, root: int, code: int, source: int, target: int, count: int, step: int
    ) -> None:
        """Through an exchange that is not the native one, as the simulator's is not.

        It gets copies: the originals may be on a greenlet's stack, which moves while another runs.
        """
        exchange, dtype = self._ctx._exchange, dtype_of(code)
        x = _memory(source, dtype, count).copy()
        gathers = operation in (native.GATHER, native.BARRIER)
        out = np.empty((self._ctx.size, count) if gathers else count, dtype)
        outcome = exchange.run(operation, root, step, x, out)
        while outcome != native.DONE:
            self.held_up(outcome)
            outcome = exchange.resume()
        _memory(target, dtype, out.size)[:] = out.ravel()


class Compiled(Program):
    """Its `step` runs on to `stop_at`, and counts the steps itself."""

    stop_at = 0
    library: bytes
    functions: frozenset[str]

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._callbacks = _Callbacks(ctx, flatten(ctx.config))
        gauges = ctx._state.gauges
        self._native = native.Compiled(
            _copy(self.library), ctx.rank, ctx.size, ctx._exchange, gauges.words[STEP : STEP + 1],
            gauges.counters,
        )  # fmt: skip
        self._runs_on = isinstance(ctx._exchange, native.Exchange)  # the simulator sees each step
        if "launch" in self.functions:
            self._native.call(self._callbacks, "launch")

    async def _resumably(self, name: str, *args: int) -> None:
        """On a stack of its own, which can be parked in the middle of a collective."""
        stack = greenlet(lambda: self._native.call(self._callbacks, name, *args))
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
    await self._resumably("step", self.stop_at if self._runs_on else self.ctx.step + 1)


def _task(self: Compiled, op: int, arg: int) -> int:
    return self._native.call(self._callbacks, "task", op, arg)


@cache
def load_compiled(image: str, source: str) -> type[Program]:
    library = build(image, source)
    methods: dict[str, Callable[..., Any]] = {"init": _init, "step": _step, "task": _task}
    loaded = ctypes.CDLL(f"/proc/self/fd/{_copy(library)}")
    functions = frozenset(name for name in ("launch", *methods) if hasattr(loaded, name))
    if not functions:
        raise InputError(f"{source}/program.c must define launch, init, step or task")
    members = {name: methods[name] for name in methods.keys() & functions}
    return type("Compiled", (Compiled,), {"library": library, "functions": functions, **members})
