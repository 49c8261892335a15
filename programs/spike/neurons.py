"""The integer neuron model, for all the neurons of one chip at once."""

from collections.abc import Mapping

import numpy as np

from meshd.programs.kit.weights import Allocate, Array


def decay_in_place(x: Array, kept: Array | float) -> None:
    """sign(x) ⌊|x| k / 4096⌋, with `kept` = k / 4096. A double holds the product exactly, and the
    cast rounds towards zero."""
    np.multiply(x, kept, out=x, casting="unsafe")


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

    def step(self, step: int, q: Array) -> tuple[Array, int]:
        """Given the summed weights of arriving spikes: who spikes, and how many values overflow."""
        u, v = self.current, self.voltage
        overflows = _wrap(q, 22)

        decay_in_place(u, self._kept_u)
        u += q.astype(np.int32, copy=False)
        tame = _within(u, self._tame_bound)
        overflows += 0 if tame else _wrap(u, 24)

        drive = u + self._bias
        overflows += 0 if tame else _wrap(drive, 24)
        decay_in_place(v, self._kept_v)
        v += drive
        np.minimum(np.maximum(v, self._vmin, out=v), self._vmax, out=v)
        v[self._awake_from > step] = 0

        spiking = (v > self._threshold).nonzero()[0]
        v[spiking] = 0
        self._awake_from[spiking] = step + self._refractory[spiking]
        return spiking, overflows
