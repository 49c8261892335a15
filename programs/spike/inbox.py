"""What the host has sent for the coming step. It is in the view, alike on all chips."""

import numpy as np

import meshd
from meshd.programs.kit.weights import Array

from .messages import Address, unpack
from .wiring import Wiring


class Inbox:
    def __init__(self, ctx: meshd.Context, wiring: Wiring, max_spikes: int) -> None:
        self._wiring = wiring
        # Row 0 has the spikes of the coming step, and row 1 those of the last, which now arrive.
        self._lines = ctx.array("host.lines", (2, max_spikes), np.int64)
        self._counts = ctx.array("host.counts", 2, np.int64)
        self.errors = {
            core: ctx.array(f"host.errors{core}", len(wiring.neurons[core]) // 2, np.int32)
            for core in wiring.learners
        }

    def put(self, message: bytes) -> int:
        """Takes all of it or, if it is unsound, none. Returns how many spikes found no room."""
        spikes, errors = unpack(message)
        lines = [self._line(spike) for spike in spikes]
        for core, values in errors.items():
            if core not in self.errors or len(values) != len(self.errors[core]):
                wanted = len(self.errors.get(core, ()))
                raise meshd.InputError(f"core {core} takes {wanted} errors, not {len(values)}")
        for core, values in errors.items():
            self.errors[core][:] = values
        room = self._lines[0, self._counts[0] :]
        kept = lines[: len(room)]
        room[: len(kept)] = kept
        self._counts[0] += len(kept)
        return len(lines) - len(kept)

    def _line(self, spike: Address) -> int:
        lines = self._wiring.host_lines.get(spike.core, [])
        if spike.axon >= len(lines) or spike.atom:
            raise meshd.InputError(
                f"core {spike.core} has {len(lines)} axons from inputs, each with only atom 0; the "
                f"spike is for axon {spike.axon}, atom {spike.atom}"
            )
        return lines[spike.axon]

    def turn(self) -> Array:
        """Go on to the next step, and return the lines on which the host's spikes arrive in it."""
        waiting, arriving = self._counts.tolist()
        lines = self._lines[1, :arriving].copy()
        if waiting or arriving:
            self._lines[1], self._counts[:] = self._lines[0], (0, waiting)
        return lines
