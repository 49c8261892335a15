"""The integer neuron model, for all the neurons of one chip at once."""

from collections.abc import Mapping
from typing import get_args

import numpy as np

from meshd.programs.kit.weights import Allocate, Array

from .form import MAX_BURST, MAX_WORD, Reset

RESETS: tuple[Reset, ...] = get_args(Reset)  # a neuron's parameter `reset` is an index into these


def decay_in_place(x: Array, kept: Array | float) -> None:
    """sign(x) ⌊|x| k / 4096⌋, with `kept` = k / 4096. A double holds the product exactly, and the
    cast rounds towards zero."""
    product = x.astype(np.float64)
    product *= kept
    x[:] = product


def _within(x: Array, bound: int) -> bool:
    """By argmin and argmax, which numpy does in a third of the time of min and max."""
    return not len(x) or -bound <= x.item(x.argmin()) <= x.item(x.argmax()) < bound


def _wrap(x: Array, bits: int) -> int:
    """Wrap to this many signed bits, and count the values that needed it."""
    half = 1 << bits - 1
    if _within(x, half):
        return 0
    count = np.count_nonzero((x < -half) | (x >= half))
    x[:] = (x + half & 2 * half - 1) - half
    return int(count)


class Neurons:
    """A rule that none of them uses costs no time."""

    def __init__(self, parameters: Mapping[str, Array], allocate: Allocate) -> None:
        size = len(parameters["bias"])
        self.current = allocate("current", (size,), np.int32)
        self.voltage = allocate("voltage", (size,), np.int32)
        self._awake_from = allocate("awake_from", (size,), np.int64)  # the step after its rest
        self._kept_u = (4095 - parameters["decay_u"]) / 4096
        self._kept_v = (4096 - parameters["decay_v"]) / 4096
        self._bias, self._vmin, self._vmax, self._threshold = (
            parameters[key].astype(np.int32) for key in ("bias", "vmin", "vmax", "threshold")
        )
        self._refractory = parameters["refractory"]
        self._tame_bound = 2**23 - int(np.abs(self._bias).max(initial=0))  # so neither sum wraps
        self._bias_u = parameters["bias_u"] if parameters["bias_u"].any() else None
        self._start, self._initial_v = parameters["start"] - 1, parameters["initial_v"]
        self._last_start = int(self._start.max(initial=0))
        self._resets = {name: parameters["reset"] == at for at, name in enumerate(RESETS)}
        self._all_reset_to_zero = bool(self._resets["zero"].all())
        # A voltage that spikes and is reset to zero need not be capped first.
        self._needs_cap = not (self._all_reset_to_zero and (self._vmax > self._threshold).all())
        self._late = np.flatnonzero(self._resets["subtract_late"])
        self._integrators = np.flatnonzero(self._threshold == MAX_WORD)  # which never spike

    def step(self, step: int, q: Array) -> tuple[Array, Array | int, int]:
        """Given the summed weights of arriving spikes: who spikes, how often, and how many values
        overflow."""
        u, v = self.current, self.voltage
        if self._bias_u is not None:
            q += self._bias_u
        waiting = None
        if step <= self._last_start:
            waiting = self._start > step
            q[waiting] = 0
            np.copyto(v, self._initial_v, where=self._start == step)
        overflows = _wrap(q, 22)

        decay_in_place(u, self._kept_u)
        u += q.astype(np.int32, copy=False)
        tame = _within(u, self._tame_bound)
        overflows += 0 if tame else _wrap(u, 24)

        drive = u + self._bias
        if waiting is not None:
            drive[waiting] = 0
        overflows += 0 if tame else _wrap(drive, 24)
        if len(self._late):
            owing = self._late[v[self._late] > self._threshold[self._late]]
            drive[owing] -= self._threshold[owing]
        decay_in_place(v, self._kept_v)
        v += drive
        if len(self._integrators):
            overflows += int(np.count_nonzero(np.abs(v[self._integrators]) > MAX_WORD))
        np.maximum(v, self._vmin, out=v)
        if self._needs_cap:
            np.minimum(v, self._vmax, out=v)
        v[self._awake_from > step] = 0

        above = v > self._threshold
        if not self._all_reset_to_zero:
            above |= self._resets["multispike"] & (v == self._threshold)
        if waiting is not None:
            v[waiting], above[waiting] = 0, False
        spiking = above.nonzero()[0]
        self._awake_from[spiking] = step + self._refractory[spiking]
        if self._all_reset_to_zero:
            v[spiking] = 0
            return spiking, 1, overflows
        counts, cut_short = self._reset(spiking)
        return spiking, counts, overflows + cut_short

    def _reset(self, spiking: Array) -> tuple[Array, int]:
        """Returns each one's spikes, and how many had more than a step can carry."""
        v, threshold = self.voltage[spiking], self._threshold[spiking]
        zero, late, many = (
            self._resets[name][spiking] for name in ("zero", "subtract_late", "multispike")
        )
        wanted = np.floor_divide(v, threshold, out=np.ones_like(v), where=many)
        counts = np.minimum(wanted, MAX_BURST)
        self.voltage[spiking] = np.select([zero, late], [0, v], v - counts * threshold)
        return counts, int(np.count_nonzero(wanted > counts))
