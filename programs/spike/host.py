"""The host's end: a network on a daemon's chips."""

import os
import tempfile
import time
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

import meshd
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import there_are

from .messages import MAX_ERROR, WORD, Address, pack
from .network import ERROR_SCALE, Network
from .probes import probed_words, readouts
from .wiring import Wiring

_HISTORY_WORDS = 1 << 15  # few enough that the commit after each closed-loop step is quick
_RETRY_S = 0.05


class Chips:
    """Validates and allocates at once; connects and loads when entered; unloads when left."""

    def __init__(
        self, network: Network, chips: int = 1, *, allocator: str = "round_robin",
        max_spikes_per_step: int = 50, seed: int = 0, name: str | None = None,
        socket: str | os.PathLike[str] | None = None, connect_s: float = 10.0,
    ) -> None:  # fmt: skip
        self.name = name or f"spike-{os.urandom(4).hex()}"
        self.steps = self.overflows = 0
        self._network, self._chips = network, chips
        self._wiring = wiring = Wiring(network._form)
        wiring.allocate(max(1, chips), allocator)
        self._readouts = readouts(wiring)
        self._width = probed_words(wiring)
        self._unread: dict[str, list[Array]] = {name: [] for name in self._readouts}
        self._settings: dict[str, Any] = {
            "allocator": allocator,
            "max_spikes_per_step": max_spikes_per_step,
            "seed": seed,
            "history": min(256, max(16, _HISTORY_WORDS // max(1, self._width))),
        }
        self._client = meshd.Client(socket)
        self._connect_s = connect_s
        self._running: Future[None] | None = None
        self._open: ExitStack | None = None

    def __enter__(self) -> Self:
        if self._open or self.steps:
            raise meshd.InputError("these chips have been used; make new ones for another run")
        with ExitStack() as stack:
            stack.callback(self._client.close)
            self._connect()
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "network.json")
            self._network.save(path)
            settings = self._settings | {"network": str(path)}
            self._client.load(
                str(Path(__file__).parent), n=self._chips, name=self.name, set=settings
            )
            stack.callback(self._unload)
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """What has been probed stays readable."""
        stack, self._open = self._open, None  # which also ends a run that is under way
        if stack:
            stack.close()
        self._running = None

    def _connect(self) -> None:
        deadline_s = time.monotonic() + self._connect_s
        while True:
            try:
                self._client.status()
            except meshd.Error as error:
                if error.code != "unreachable" or time.monotonic() >= deadline_s:
                    raise
                time.sleep(_RETRY_S)
            else:
                return

    def _unload(self) -> None:
        with suppress(meshd.Error):  # the daemon may have gone first
            self._client.unload(self.name)

    def run(self, steps: int, *, blocking: bool = True) -> None:
        """Run on the input that is known beforehand."""
        if steps < 0:
            raise meshd.InputError(f"cannot run {steps} steps")
        self._ready()
        self._running = self._thread.submit(self._run, steps)
        if blocking:
            self.wait()

    def _run(self, steps: int) -> None:
        history, end = self._settings["history"], self.steps + steps
        while self._open and (count := min(history, end - self.steps)):
            self._advance(count)
            ring = self._client.get(self.name, "probed")["values"]
            self._keep(ring[np.arange(self.steps, self.steps + count) % history])

    def _advance(self, steps: int) -> None:
        overflows = self._client.advance(self.name, steps)["members"][0]["counters"]["overflows"]
        if overflows and not self.overflows:
            warnings.warn("a current has overflowed; use smaller weights", stacklevel=3)
        self.overflows = overflows

    def wait(self) -> None:
        """For a run that does not block."""
        if self._running:
            try:
                self._running.result()
            finally:
                self._running = None if self._running.done() else self._running

    def step(
        self, spikes: Mapping[str, Iterable[int]] | None = None,
        errors: Mapping[str, ArrayLike] | None = None,
    ) -> None:  # fmt: skip
        """Run one step, with the indices that spike in each input, and each learning block's error
        (its output less what that should have been)."""
        self._ready()
        addressed = [
            it for name, indices in (spikes or {}).items() for it in self._address(name, indices)
        ]
        if len(addressed) > (limit := self._settings["max_spikes_per_step"]):
            warnings.warn(
                f"spikes past {limit} in a step are dropped; raise max_spikes_per_step",
                stacklevel=2,
            )
        scaled = dict(self._scale(name, error) for name, error in (errors or {}).items())
        self._client.req(self.name, pack(addressed, scaled))
        self._advance(1)
        self._keep(np.frombuffer(self._client.req(self.name)["response"], WORD)[None, 1:])

    def _address(self, name: str, indices: Iterable[int]) -> list[Address]:
        if not (input := self._wiring.inputs.get(name)):
            raise meshd.InputError(f"no input {name!r}; {there_are(self._wiring.inputs)}")
        chosen = np.array(list(indices))
        if chosen.size and not (
            chosen.dtype.kind in "iu" and 0 <= chosen.min() <= chosen.max() < input.size
        ):
            raise meshd.InputError(f"input {name!r} takes indices from 0 to {input.size - 1}")
        addressed = []
        for bundle in self._wiring.bundles:
            if bundle.source == name:
                found, lines = bundle.find(chosen.astype(np.int64))
                axons = (lines + (bundle.first_axon or 0)).tolist()
                addressed += [
                    (place, Address(bundle.core, axon))
                    for place, axon in zip(np.flatnonzero(found).tolist(), axons, strict=True)
                ]
        addressed.sort(key=itemgetter(0))  # so that the last spikes are those that are dropped
        return [address for _, address in addressed]

    def _scale(self, name: str, error: ArrayLike) -> tuple[int, list[int]]:
        self._wiring.block(name, "errors")
        core, values = self._wiring.cores[name], np.ravel(error).astype(float)
        wanted = len(self._wiring.neurons[core]) // 2 if core in self._wiring.learners else 0
        if len(values) != wanted or np.isnan(values).any():
            raise meshd.InputError(f"block {name!r} learns from {wanted} numbers, not {values}")
        return core, np.rint(ERROR_SCALE * values).clip(-MAX_ERROR, MAX_ERROR).astype(int).tolist()

    def read(self, probe: str) -> Array:
        """A probe's output, `[steps, size]`, for the steps since it was last read."""
        if probe not in self._readouts:
            raise meshd.InputError(f"no probe {probe!r}; {there_are(self._readouts)}")
        self.wait()
        rows, self._unread[probe] = self._unread[probe], []
        return self._readouts[probe].read(np.concatenate([np.empty((0, self._width), WORD), *rows]))

    def _keep(self, rows: Array) -> None:
        self.steps += len(rows)
        for unread in self._unread.values():
            unread.append(rows)

    def _ready(self) -> None:
        if not self._open:
            raise meshd.InputError("the chips are not connected; use them in a `with` block")
        self.wait()
