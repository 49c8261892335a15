"""One rank of a replay. It never waits: a call that would, parks its step at once."""

import mmap
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np

from meshd import native
from meshd.core.journal import Entry
from meshd.daemon.commit_store import CommitStore, pieces_of
from meshd.errors import InputError
from meshd.mailbox.gauges import STEP, Gauges, control_bytes
from meshd.mailbox.tickets import OP_INPUT, OP_READINGS, OP_RECORDS
from meshd.mailbox.view import Layout
from meshd.program.context import MemberState
from meshd.program.curves import Curves
from meshd.program.loader import load_class, take_modules
from meshd.program.pushes import Pushes
from meshd.program.spec import Spec
from meshd.relay.exchange import join
from meshd.relay.links import Links
from meshd.relay.stall import Stall
from meshd.worker import commit
from meshd.worker.device import Device
from meshd.worker.snapshot import Snapshot
from meshd.worker.stalls import StallReporter


class _NoRing:
    def begin_step(self, step: int) -> int:
        return native.MAY_STEP


class _InPython:
    """A `program.c` that finds no native exchange returns after each step, and needs no ring."""

    def __init__(self, exchange: native.Exchange) -> None:
        self._exchange = exchange

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exchange, name)


class Member:
    def __init__(self, spec: Spec, rank: int, links: Links) -> None:
        self.rank = rank
        self.stall: Stall | None = None
        self._spec = spec
        self._ring: Any = _NoRing()
        self._modules: dict[str, ModuleType] = {}
        self._put_back_thread_state = _capture_thread_state()
        self._pushes = Pushes([it.consumer for it in spec.manifest.feed_shapes], time.time, None)
        self.exchange: Any = _InPython(
            join(links.fds_for(rank), rank, links.geometry, 0, spin=False, bound_s=0)
        )

    @contextmanager
    def turn(self) -> Iterator[None]:
        """What each worker has to itself is swapped in."""
        sys.modules.update(self._modules)
        if self._spec.size > 1:
            self._put_back_thread_state()
        native.flush_subnormals(self._spec.manifest.flushes_subnormals)
        yield  # after a failure, all stays as it is for the debugger
        native.flush_subnormals(False)
        if self._spec.size > 1:
            self._modules = take_modules(self._spec.image)
            self._put_back_thread_state = _capture_thread_state()

    def construct(self, saved: Snapshot, store: CommitStore) -> None:
        spec, manifest = self._spec, self._spec.manifest
        gauges = Gauges(mmap.mmap(-1, control_bytes(1)), 0)
        state = MemberState(
            view=mmap.mmap(-1, max(saved.view_bytes, manifest.view_bytes, mmap.PAGESIZE)),
            reserve=lambda view_bytes: None,
            layout=Layout(manifest.view_bytes, manifest.progress),
            gauges=gauges,
            curves=Curves(gauges, saved.curves),
            look_up=lambda group: None,
        )
        offsets = {piece.digest: store.offset_of(piece) for piece in pieces_of([saved])}
        commit.restore(state, saved, store.fd, offsets)
        gauges.words[STEP] = saved.step
        for index, name in enumerate(manifest.counter_names):
            gauges.counters[index] = saved.counters.get(name, 0)
        cls = load_class(spec.image, spec.image, sanitize=spec.options.sanitize)
        self.device = Device(cls, spec, self.exchange, state)
        commit.fit_view(state, saved, self.device.taken_by_keeper)
        state.pushes = self._pushes
        self.stalls = StallReporter(
            spec,
            self.device,
            self.exchange,
            self._ring,
            lambda it: setattr(self, "stall", it.stall),
        )

    @property
    def is_parked(self) -> bool:
        return bool(self.device.stepper and self.device.stepper.parked)

    def go_on_with(self, step: int) -> None:
        """Until that step ends or parks."""
        if stepper := self.device.stepper:
            stepper.run_batch(step + 1, self._ring)

    def perform(self, task: Entry) -> None:
        device = self.device
        if task.data is None:
            with suppress(InputError):  # a client was told, and the group went on
                device.task(task.op, task.arg)
        elif task.op == OP_RECORDS:
            device.consume(task.data, task.arg, self._pushes)
        elif task.op == OP_READINGS:
            device.put_readings(task.data)
        else:
            with suppress(InputError):
                (device.put_input if task.op == OP_INPUT else device.request)(task.data)


def _capture_thread_state() -> Callable[[], None]:
    """Returns what puts back the global generators, and the modes that a `with` block may set."""
    of_python, of_numpy, errors = random.getstate(), np.random.get_state(), np.geterr()
    if torch := sys.modules.get("torch"):
        of_torch, has_gradients = torch.get_rng_state(), torch.is_grad_enabled()
        casts, cast_dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

    def put_back() -> None:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        np.seterr(**errors)
        if torch:
            torch.set_rng_state(of_torch)
            torch.set_grad_enabled(has_gradients)
            torch.set_autocast_enabled("cpu", casts)
            torch.set_autocast_dtype("cpu", cast_dtype)
            torch.clear_autocast_cache()

    return put_back
