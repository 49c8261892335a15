"""A metric's history: every point at first, and later the two extremes of each stretch.

A *stretch* is `stride` consecutive points. Whenever the history is full, neighbouring stretches
merge. Which points stay depends on nothing but the points, and a spike always stays.
"""

import csv
import math
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import IO, NamedTuple

from msgspec import Struct

from meshd.text import as_cell

MAX_POINTS = 2048


class Point(NamedTuple):
    step: int
    value: float
    seconds: float  # since the run began, without the time that recoveries have cost


class SavedHistory(Struct, frozen=True):
    """It is part of the checkpoint format, whose JSON has NaN and infinity."""

    steps: bytes  # u64 each, two for each stretch
    values: bytes  # f64 each
    seconds: bytes  # f32 each
    stride: int
    left: int  # of the open stretch
    open: tuple[Point, ...]  # its extremes so far, in order
    first: Point
    last: Point
    first_not_finite: Point | None

    def points(self) -> list[Point]:
        columns = array("Q", self.steps), array("d", self.values), array("f", self.seconds)
        kept = [self.first, *map(Point._make, zip(*columns, strict=True)), *self.open, self.last]
        is_thinned = self.stride > 2
        if not is_thinned:
            return kept[1 : len(kept) - 1 - (self.left == 1)]
        return [it for at, it in enumerate(kept) if not at or not _is_same(it, kept[at - 1])]


def _is_same(a: Point, b: Point) -> bool:
    return a.step == b.step and _height(a.value) == _height(b.value)


def _height(value: float) -> float:
    """NaN counts as highest, so that it stays."""
    return math.inf if value != value else value


class History:
    """A caller may pass over a point that lies strictly between `low` and `high`, unless it ends
    the stretch. It then only counts `left` down."""

    __slots__ = (
        "_clock_s", "_first", "_highest", "_is_high_first", "_lowest", "_seconds", "_steps",
        "_stride", "_values", "first_not_finite", "high", "left", "low",
    )  # fmt: skip

    def __init__(self, clock_s: Callable[[], float], saved: SavedHistory | None) -> None:
        self._clock_s = clock_s
        self._steps, self._values, self._seconds = array("Q"), array("d"), array("f")
        self._stride = self.left = 2
        self._first: Point | None = None
        self.first_not_finite: Point | None = None
        self._open_stretch()
        if saved:
            self._steps.frombytes(saved.steps)
            self._values.frombytes(saved.values)
            self._seconds.frombytes(saved.seconds)
            for point in saved.open:
                self._compare(point)
            self._stride, self.left, self._first = saved.stride, saved.left, saved.first
            self.first_not_finite = saved.first_not_finite

    def _open_stretch(self) -> None:
        self._lowest: tuple[int, float, float] | None = None
        self._highest = 0, 0.0, 0.0
        self.low, self.high, self._is_high_first = math.inf, -math.inf, False

    def add(self, step: int, value: float) -> None:
        self._compare(point := (step, value, self._clock_s()))
        if self._first is None:
            self._first = Point(*point)
        if value - value and not self.first_not_finite:
            self.first_not_finite = Point(*point)
        self.left -= 1
        if not self.left:
            self._close_stretch()

    def _compare(self, point: tuple[int, float, float]) -> None:
        """Among equals the first is the lowest and the last the highest, so both of two stay."""
        height = math.inf if point[1] != point[1] else point[1]
        if height < self.low or self._lowest is None:
            self._lowest, self.low, self._is_high_first = point, height, True
        if height >= self.high:
            self._highest, self.high, self._is_high_first = point, height, False

    def _extremes(self) -> tuple[Point, ...]:
        if self._lowest is None:
            return ()
        pair = Point(*self._lowest), Point(*self._highest)
        return pair[::-1] if self._is_high_first else pair

    def _close_stretch(self) -> None:
        pair = self._extremes()
        if len(self._steps) == MAX_POINTS:
            self._merge_stretches()
            self.left = self._stride // 2  # the stretch goes on, to its new length
            return
        for step, value, seconds in pair:
            self._steps.append(step)
            self._values.append(value)
            self._seconds.append(seconds)
        self.left = self._stride
        self._open_stretch()

    def _merge_stretches(self) -> None:
        heights, kept = list(map(_height, self._values)), list[int]()
        for start in range(0, MAX_POINTS, 4):
            four = sorted(range(start, start + 4), key=heights.__getitem__)
            kept += sorted((four[0], four[-1]))
        self._steps = array("Q", [self._steps[at] for at in kept])
        self._values = array("d", [self._values[at] for at in kept])
        self._seconds = array("f", [self._seconds[at] for at in kept])
        self._stride *= 2

    def save(self, last_step: int, last_value: float) -> SavedHistory:
        known = [*self._extremes()]
        if self._steps:
            known.append(Point(self._steps[-1], self._values[-1], self._seconds[-1]))
        last = Point(last_step, last_value, self._clock_s())
        last = next((it for it in known if _is_same(it, last)), last)
        return SavedHistory(
            self._steps.tobytes(), self._values.tobytes(), self._seconds.tobytes(), self._stride,
            self.left, self._extremes(), self._first or last, last, self.first_not_finite,
        )  # fmt: skip


def write_history(file: IO[str], members: Iterable[Mapping[str, list[Point]]]) -> None:
    """`history.csv`, from each rank's points by metric."""
    rows = [
        (point.step, rank, as_cell(name), point.value, round(point.seconds, 6))
        for rank, curves in enumerate(members)
        for name, points in curves.items()
        for point in points
    ]
    writer = csv.writer(file)
    writer.writerow(["step", "rank", "name", "value", "seconds"])
    writer.writerows(sorted(rows, key=lambda row: row[:2]))
