"""Input spikes that are known beforehand."""

import numpy as np

from meshd.programs.kit.weights import Array

from .wiring import Wiring


class Stimulus:
    def __init__(self, wiring: Wiring) -> None:
        events = [np.empty((0, 2), np.int64)]
        known = {
            name: np.array(input.spikes, np.int64).reshape(-1, 2)
            for name, input in wiring.inputs.items()
        }
        for bundle in wiring.bundles:
            if (spikes := known.get(bundle.source)) is not None:
                found, lines = bundle.find(spikes[:, 1])
                events.append(np.column_stack([spikes[found, 0], lines + bundle.lines.start]))
        steps, lines = np.concatenate(events).T
        order = np.argsort(steps, kind="stable")
        self._steps, self._lines = steps[order], lines[order]
        self.last_step = int(steps.max(initial=0))

    def lines_of(self, step: int) -> Array:
        low, high = self._steps.searchsorted((step, step + 1))
        return self._lines[low:high]
