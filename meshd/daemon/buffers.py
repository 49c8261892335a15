"""The memory that a group's commits live in. It outlasts epochs and workers."""

from meshd.mailbox.region import Budget, Region


class Buffers:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._regions: dict[tuple[int, int], Region] = {}

    def make(self, index: int, rank: int, size_bytes: int) -> Region:
        if (index, rank) not in self._regions:
            self._regions[index, rank] = Region("commit buffer", size_bytes, self._budget)
        self._regions[index, rank].reserve(size_bytes)
        return self._regions[index, rank]

    def get(self, index: int, rank: int) -> Region:
        return self._regions[index, rank]

    def close(self) -> None:
        while self._regions:
            self._regions.popitem()[1].close()
