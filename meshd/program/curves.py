"""A member's metrics. Each has evenly spaced points, for a table with a row for each step, and a
history that keeps its extremes. Both are bounded, in a way that depends only on the points."""

import math
import time
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from meshd import native
from meshd.mailbox.gauges import MAX_METRICS, METRIC_NAME_BYTES, Gauges
from meshd.program.history import Point, SavedHistory

if TYPE_CHECKING:  # the daemon imports this module, and should not pay for numpy
    from numpy.typing import NDArray


class SavedCurve(Struct, frozen=True):
    steps: bytes  # u64 each
    values: bytes  # f64 each
    seen: int
    stride: int
    last_step: int
    last_value: float
    history: SavedHistory | None = None  # release 0.1.0 kept none

    def even_points(self) -> dict[int, float]:
        pairs = zip(array("Q", self.steps), array("d", self.values), strict=True)
        return dict(pairs) | {self.last_step: self.last_value}

    def columns(self) -> dict[str, list[float]]:
        """For a plot. A point may be there twice."""
        if not (history := self.history):
            return {"steps": [*self.even_points()], "values": [*self.even_points().values()]}
        steps, values, _ = zip(*history.open, history.last, strict=True)
        return {
            "steps": [history.first.step, *array("Q", history.steps), *steps],
            "values": [history.first.value, *array("d", history.values), *values],
        }

    def points(self) -> list[Point]:
        if self.history:
            return self.history.points()
        return [Point(step, value, 0.0) for step, value in self.even_points().items()]


class Curves:
    def __init__(
        self, gauges: Gauges, saved: dict[str, SavedCurve], *, is_timed: bool = True
    ) -> None:
        """Its seconds go on from the last that was saved."""
        before_s = max((it.history.last.seconds for it in saved.values() if it.history), default=0)
        self.on_not_finite: Callable[[str, int, float], None] | None = None
        self._began_s = (
            time.clock_gettime(time.CLOCK_MONOTONIC) - before_s if is_timed else math.nan
        )
        self._gauges = gauges
        self.by_name: dict[str, native.Curve] = {}
        for name, curve in saved.items():
            _restore(self._add(name, curve.last_value), curve)

    def _add(self, name: str, value: float) -> native.Curve:
        if not isinstance(name, str) or not 0 < len(name.encode()) <= METRIC_NAME_BYTES:
            raise ValueError(f"a metric's name is text of 1 to {METRIC_NAME_BYTES} bytes: {name!r}")
        if (index := len(self.by_name)) == MAX_METRICS:
            raise ValueError(f"metric {name!r} is one more than the limit of {MAX_METRICS}")
        self._gauges.add_metric(index, name, value)
        gauge = self._gauges.metric_values[index : index + 1]
        self.by_name[name] = native.Curve(gauge, self._began_s, native.MAX_HISTORY_POINTS)
        return self.by_name[name]

    def record(self, name: str, step: int, value: float) -> None:
        curve = self.by_name.get(name) or self._add(name, value)
        if not curve.add(step, value) and self.on_not_finite:
            self.on_not_finite(name, step, value)

    def record_many(self, name: str, steps: "NDArray[Any]", values: "NDArray[Any]") -> None:
        """As `record` for each."""
        if self.on_not_finite:
            for step, value in zip(steps.tolist(), values.tolist(), strict=True):
                self.record(name, step, value)
        elif len(steps):
            curve = self.by_name.get(name) or self._add(name, float(values[0]))
            curve.add_many(steps.astype("u8").tobytes(), values.astype("f8").tobytes())

    def save(self) -> dict[str, SavedCurve]:
        return {name: _saved(curve) for name, curve in self.by_name.items()}


def _saved(curve: native.Curve) -> SavedCurve:
    even, columns, is_open, extremes, first, last, has_not_finite, not_finite = curve.save()
    history = SavedHistory(
        *columns, tuple(map(Point._make, extremes)) if is_open else (), Point(*first), Point(*last),
        Point(*not_finite) if has_not_finite else None,
    )  # type: ignore[call-arg]  # fmt: skip
    return SavedCurve(*even, *last[:2], history)  # type: ignore[call-arg]


def _restore(curve: native.Curve, saved: SavedCurve) -> None:
    if it := saved.history:
        curve.restore_history(
            (it.steps, it.values, it.seconds, it.stride, it.left), bool(it.open),
            it.open or (it.last, it.last), it.first, it.last, it.first_not_finite is not None,
            it.first_not_finite or it.last,
        )  # fmt: skip
    else:
        for step, value in saved.even_points().items():
            curve.add(step, value)
    curve.restore_even(saved.steps, saved.values, saved.seen, saved.stride)
