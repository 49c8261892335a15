"""A metric's history: every point at first, and later the two extremes of each stretch.

A *stretch* is `stride` consecutive points. Whenever the history is full, neighbouring stretches
merge. Which points stay depends on nothing but the points, and a spike always stays.
"""

import csv
import math
from array import array
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple

from msgspec import Struct

from meshd.text import as_cell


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
