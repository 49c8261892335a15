"""What a commit says about values that are not finite."""

import math
from collections.abc import Iterable, Iterator

from meshd.worker.snapshot import Snapshot

_MAX_WARNINGS = 4


def is_finite(snapshots: Iterable[Snapshot]) -> bool:
    """Whether its arrays are, and each metric's last value."""
    return not any(
        it.not_finite or not all(math.isfinite(curve.last_value) for curve in it.curves.values())
        for it in snapshots
    )


class NotFiniteWarnings:
    """One for each of the first few names."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def about(self, snapshots: Iterable[Snapshot], last_step: int | None) -> Iterator[str]:
        """`last_step` is that of the commit before."""
        found = sorted(
            finding
            for rank, snapshot in enumerate(snapshots)
            for finding in _findings(snapshot, rank, last_step)
        )
        for _, rank, name, story in found:
            if name not in self._named and len(self._named) < _MAX_WARNINGS:
                self._named.add(name)
                yield f"warning: on rank {rank}, {name} {story}; --stop-on-nan stops at that step"


def _findings(
    it: Snapshot, rank: int, last_step: int | None
) -> Iterator[tuple[int, int, str, str]]:
    for name, curve in it.curves.items():
        if curve.history and (point := curve.history.first_not_finite):
            story = f"is not finite: {point.value} in step {point.step}"
            yield point.step, rank, f"metric {name!r}", story
    for name, where in it.not_finite.items():
        when = "after init" if last_step is None else f"between steps {last_step} and {it.step}"
        yield it.step, rank, f"array {name!r}", f"is not finite: {where}, {when}"
