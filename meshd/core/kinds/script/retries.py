"""When recovering a script has become pointless. Its progress is its ranks' counts of calls."""

from collections import Counter
from collections.abc import Sequence

from meshd.core.events import Sample
from meshd.core.faults import MAX_FAILURES_AT_A_STEP, Fault
from meshd.errors import Error

MAX_LOSSES_WITHOUT_PROGRESS = 8


class ScriptRetries:
    def __init__(self, size: int) -> None:
        self._calls = [0] * size
        self._furthest = -1  # the sum of those, at any loss so far
        self._crashes: Counter[tuple[int, int]] = Counter()  # by rank and its count of calls
        self._losses = 0

    def progressed(self, members: Sequence[Sample]) -> None:
        self._calls = [member.step for member in members]

    def rested(self) -> None:
        pass

    def spend(self, fault: Fault, *, ends_epoch: bool) -> None:
        if not ends_epoch:
            return
        if sum(self._calls) > self._furthest:
            self._furthest, self._losses = sum(self._calls), 0
        self._losses += 1
        place = fault.rank, self._calls[fault.rank]
        self._crashes[place] += fault.own
        if self._crashes[place] >= MAX_FAILURES_AT_A_STEP:
            times = MAX_FAILURES_AT_A_STEP
            raise Error(f"{fault}\nIt crashed at the same place {times} times, so meshd gave up.")
        if self._losses >= MAX_LOSSES_WITHOUT_PROGRESS:
            raise Error(
                f"{fault}\nThe script was lost {self._losses} times without getting any further, "
                "so meshd gave up." + " Is the machine short of memory?" * ("SIGKILL" in fault.what)
            )
