"""The periodic policy's clock."""

import math

from meshd.program.manifest import Manifest


def batch_warning(manifest: Manifest) -> str | None:
    """For a step program whose author may think that a beat is a step."""
    if not manifest.hz or manifest.steps_per_task == 1:
        return None
    return (
        f"each beat runs a batch of {manifest.steps_per_task} steps, so `hz` = {manifest.hz:g} "
        f"gives up to {manifest.hz * manifest.steps_per_task:,g} steps a second; for one step to "
        "a beat, set `steps_per_task` = 1 in program.toml"
    )


class Beats:
    """Beat n is due n periods after the start, however late the ones before it were."""

    def __init__(self, hz: float) -> None:
        self.published = 0
        self.missed = 0
        self._hz = hz
        self._start_s: float | None = None
        self._due = 0

    @property
    def next_s(self) -> float:
        return math.inf if self._start_s is None else self._start_s + (self._due + 1) / self._hz

    def take(self, now_s: float, *, running: bool, ready: bool) -> bool:
        """Whether to publish a beat now. Late ones are missed, as is one that we are busy for."""
        if not running:
            self._start_s = None
        elif self._start_s is None:
            self._start_s, self._due = now_s, 0
        elif now_s >= self.next_s:
            due = max(self._due + 1, math.floor((now_s - self._start_s) * self._hz))
            published = 1 if ready else 0
            self.published += published
            self.missed += due - self._due - published
            self._due = due
            return ready
        return False
