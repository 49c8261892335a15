"""`spike`'s chips, stepped in this process."""

import numpy as np

from meshd.programs.spike.chip import Chip, lines_of
from meshd.programs.spike.probes import readouts
from meshd.programs.spike.stimulus import Stimulus
from meshd.programs.spike.wiring import Wiring


def run_in_process(network, steps, chips=1):
    """Each probe's output, and the count of overflows."""
    wiring = Wiring(network)
    placed = wiring.allocate(chips, "round_robin")
    group = [
        Chip(wiring, [c for c, at in enumerate(placed) if at == rank], lambda _, *a: np.zeros(*a))
        for rank in range(chips)
    ]
    for learner in (it for chip in group for it in chip.synapses.learners):
        learner.weights[:] = learner.bundle.weights
    stimulus, spiked, rows, overflows = Stimulus(wiring), [], [], 0
    for step in range(steps):
        for chip in group:
            chip.step(step, np.sort([*spiked, *stimulus.lines_of(step)]).astype(int))
        spiked = lines_of(sum(chip.report.spiked for chip in group))
        rows.append(sum(chip.report.probed for chip in group))
        overflows += sum(chip.report.overflows[0] for chip in group)
    return {name: it.read(np.array(rows)) for name, it in readouts(wiring).items()}, overflows
