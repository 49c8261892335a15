"""How long a group's client tasks take, as a histogram."""

from bisect import bisect_left

BOUNDS_S = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


class Latencies:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)  # the last has no upper bound
        self.total_s = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.total_s += seconds
