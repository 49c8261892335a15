"""Running a lease of a job's items."""

import inspect
import json
import operator
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec import msgpack

from meshd.errors import InputError
from meshd.mailbox.gauges import MARK
from meshd.mailbox.tickets import OP_ITEM, R_BAD_OP, R_NONE, U32_MAX
from meshd.native import RING_ENTRIES
from meshd.program.base import Program
from meshd.program.context import Context
from meshd.program.manifest import Manifest
from meshd.text import name_bytes
from meshd.values import to_wire
from meshd.worker.leases import (
    MARK_OF_RETRY,
    MARK_SHIFT,
    MAX_RESULT_BYTES,
    Failure,
    Keeping,
    Lease,
    LeaseReport,
)

_FULL_REPORT_BYTES = 4 << 20
_NOTHING = {msgpack.encode(value) for value in (None, False, 0, 0.0)}


def check_job_program(cls: type[Program], manifest: Manifest) -> None:
    if hasattr(cls, "step"):
        raise InputError('a program with `policy = "job"` has `item`, and no `step`')
    if not hasattr(cls, "item"):
        if not hasattr(cls, "task"):
            raise InputError('a program with `policy = "job"` needs a method `item(self, item)`')
    elif inspect.iscoroutinefunction(cls.item):
        raise InputError("`item` cannot be async: each member works on items of its own")
    elif manifest.job_slots:
        raise InputError("`job_out` and `job_payload` are for `task`; `item` returns its result")


class ItemRunner:
    def __init__(
        self, program: Any, ctx: Context, manifest: Manifest, node: int,
        clock_s: Callable[[], float], explain: Callable[[BaseException], str],
    ) -> None:  # fmt: skip
        self._program = program
        self._ctx = ctx
        self._manifest = manifest
        self._node = node
        self._clock_s = clock_s
        self._explain = explain
        self.before_item: Callable[[int], None] | None = None  # for the simulator

    def run(self, lease: Lease) -> LeaseReport:
        words = self._ctx._state.gauges.words
        words[MARK] = lease.serial << MARK_SHIFT
        for op, arg in lease.setup:
            if self._task(op, arg) == R_BAD_OP:
                raise InputError(f"the setup task of op {op} returned {R_BAD_OP:#x}")
        try:
            return self._run_items(lease, words)
        finally:
            self._ctx._item = None

    def _run_items(self, lease: Lease, words: memoryview) -> LeaseReport:
        ctx, clock_s, keeping = self._ctx, self._clock_s, lease.keeping
        items: Sequence[int | bytes] = lease.lines
        if lease.first_value is not None:
            items = range(lease.first_value, lease.first_value + lease.count)
        has_method = lease.op == OP_ITEM and hasattr(self._program, "item")
        work = self._program.item if has_method else partial(self._item_as_task, lease.op)
        results: dict[int, bytes] = {}
        failures: dict[int, Failure] = {}
        count, retried, size_bytes, tries = 0, 0, 0, lease.tries
        began_s = now_s = clock_s()
        for index, item in enumerate(items, lease.first):
            count += 1
            words[MARK] += 1
            ctx._item = item
            while index not in failures:
                tries += 1
                if self.before_item:
                    self.before_item(index)
                try:
                    result = _pack(work(item if type(item) is int else json.loads(item)))  # type: ignore[arg-type]
                except (Exception, SystemExit) as error:
                    if tries >= lease.attempts:
                        failures[index] = Failure(tries, text := self._explain(error))
                        size_bytes += len(text)
                    words[MARK] = (words[MARK] + MARK_OF_RETRY) % 2**64
                    continue
                if keeping is Keeping.COLLECT or (
                    keeping is Keeping.NONZERO and result not in _NOTHING
                ):
                    results[index] = result
                    size_bytes += len(result)
                break
            retried, tries, now_s = retried + (tries > 1), 0, clock_s()
            if now_s - began_s >= lease.budget_s or size_bytes >= _FULL_REPORT_BYTES:
                break
        return LeaseReport(count, now_s - began_s, results, failures, retried)

    def _item_as_task(self, op: int, item: object) -> object:
        """As the original meshd runs an item."""
        manifest, view = self._manifest, self._ctx._state.view
        if type(item) is not int or not 0 <= item < 2**64:
            raise InputError("`task` takes only items that are whole numbers, from 0 to 2**64 - 1")
        if manifest.job_base is not None:
            struct.pack_into("Q", view, manifest.job_base, item & ~U32_MAX)
        slot = self._ctx._slot = item % RING_ENTRIES if manifest.nodes == 1 else self._node
        if (result := self._task(op, item & U32_MAX)) == R_BAD_OP:
            raise InputError(f"the task returned {R_BAD_OP:#x}")
        more = {
            name: view[offset + size * slot : offset + size * (slot + 1)]
            for name, (offset, size) in manifest.job_slots.items()
        }
        return {"result": result, **more} if more else result

    def _task(self, op: int, arg: int) -> int:
        if not hasattr(self._program, "task"):
            raise InputError(f"op {op} needs a method `task`")
        result = self._program.task(op, arg)
        return R_NONE if result is None else operator.index(result) & U32_MAX


def _pack(result: object) -> bytes:
    try:
        packed = msgpack.encode(to_wire(result))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"a result must be made of JSON values, bytes and numpy arrays, but {error}"
        ) from None
    if len(packed) > MAX_RESULT_BYTES:
        raise InputError(
            f"the result has {name_bytes(len(packed))}, and the limit is "
            f"{name_bytes(MAX_RESULT_BYTES)}; write it to a file, and return that file's name"
        )
    return packed
