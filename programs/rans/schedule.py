"""The run's own length, and what follows from it. `--steps` changes none of this."""

import math

from .flows import Flow
from .settings import Settings

EVALUATION_STEPS = 100  # between evaluations, for each EVALUATION_POINTS of the grid
EVALUATION_POINTS = 20_000


class Schedule:
    def __init__(self, settings: Settings, flow: Flow) -> None:
        self._optimizer = settings.optimizer
        points = len(flow.unlabelled)
        epoch_steps = max(1, points // settings.data.batch_size)
        epochs, interval = settings.optimizer.train_epochs, settings.summary.eval_interval_epochs
        self.steps = flow.case.steps if epochs == "auto" else epochs * epoch_steps
        if interval == "auto":
            self._interval_steps = EVALUATION_STEPS * math.ceil(points / EVALUATION_POINTS)
        else:
            self._interval_steps = interval * epoch_steps

    def rate(self, step: int) -> float:
        """Half a cosine down to the final rate, which then stays."""
        left = (1 + math.cos(math.pi * min(step / self.steps, 1))) / 2
        return self._optimizer.initial_lr * (left + (1 - left) * self._optimizer.final_lr_share)

    def evaluates(self, step: int) -> bool:
        return step + 1 in (1, self.steps) or (step + 1) % self._interval_steps == 0
