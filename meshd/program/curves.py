"""A member's metrics. Each has evenly spaced points, for a table with a row for each step, and a
history that keeps its extremes. Both are bounded, in a way that depends only on the points."""

import math
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from meshd.mailbox.gauges import MAX_METRICS, METRIC_NAME_BYTES, Gauges
from meshd.program.history import History, Point, SavedHistory

if TYPE_CHECKING:  # the daemon imports this module, and should not pay for numpy
    from numpy.typing import NDArray

MAX_POINTS = 1024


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


class _Curve:
    """Keeps every `stride`-th point, and the last."""

    __slots__ = ("history", "index", "last_step", "seen", "steps", "stride", "values")

    def __init__(self, index: int, saved: SavedCurve, history: History) -> None:
        self.index, self.history = index, history
        self.steps, self.values = array("Q", saved.steps), array("d", saved.values)
        self.seen, self.stride, self.last_step = saved.seen, saved.stride, saved.last_step


class Curves:
    def __init__(
        self, gauges: Gauges, saved: dict[str, SavedCurve], clock_s: Callable[[], float] = float
    ) -> None:
        """Its seconds go on from the last that was saved."""
        before_s = max((it.history.last.seconds for it in saved.values() if it.history), default=0)
        began_s = clock_s() - before_s
        self.on_not_finite: Callable[[str, int, float], None] | None = None
        self._clock_s = lambda: clock_s() - began_s
        self._gauges = gauges
        self._latest = gauges.metric_values
        self._curves: dict[str, _Curve] = {}
        for name, curve in saved.items():
            self._add(name, curve)

    def _add(self, name: str, saved: SavedCurve) -> _Curve:
        if not isinstance(name, str) or not 0 < len(name.encode()) <= METRIC_NAME_BYTES:
            raise ValueError(f"a metric's name is text of 1 to {METRIC_NAME_BYTES} bytes: {name!r}")
        if len(self._curves) == MAX_METRICS:
            raise ValueError(f"metric {name!r} is one more than the limit of {MAX_METRICS}")
        history = History(self._clock_s, saved.history)
        if saved.seen and not saved.history:
            for step, value in saved.even_points().items():
                history.add(step, value)
        curve = self._curves[name] = _Curve(len(self._curves), saved, history)
        self._gauges.add_metric(curve.index, name, saved.last_value)
        return curve

    def record(self, name: str, step: int, value: float) -> None:
        curve = self._curves.get(name) or self._add(name, SavedCurve(b"", b"", 0, 1, step, value))
        self._latest[curve.index] = value
        curve.last_step, history = step, curve.history
        if history.low < value < history.high and history.left > 1:
            history.left -= 1
        else:
            history.add(step, value)
            if self.on_not_finite and not math.isfinite(value):
                self.on_not_finite(name, step, value)
        if curve.seen % curve.stride == 0:
            if len(curve.steps) == MAX_POINTS:
                del curve.steps[1::2], curve.values[1::2]
                curve.stride *= 2
            curve.steps.append(step)
            curve.values.append(value)
        curve.seen += 1

    def record_many(self, name: str, steps: "NDArray[Any]", values: "NDArray[Any]") -> None:
        """As `record` for each, at the cost of only those that are kept."""
        import numpy as np

        at, last, heights = 0, len(steps) - 1, np.where(np.isnan(values), np.inf, values)
        while at <= last:
            self.record(name, int(steps[at]), float(values[at]))
            curve, at = self._curves[name], at + 1
            end = min(last, at + -curve.seen % curve.stride, at + curve.history.left - 1)
            if end > at:  # of the points before that one, only these can matter
                part = heights[at:end]
                lowest, highest = at + int(part.argmin()), end - 1 - int(part[::-1].argmax())
                matter = {lowest, highest, at + int(np.isfinite(part).argmin())}
                for index in sorted(matter):
                    self.record(name, int(steps[index]), float(values[index]))
                curve.seen += end - at - len(matter)
                curve.history.left -= end - at - len(matter)
                at = end

    def save(self) -> dict[str, SavedCurve]:
        return {
            name: SavedCurve(
                c.steps.tobytes(), c.values.tobytes(), c.seen, c.stride, c.last_step,
                self._latest[c.index], c.history.save(c.last_step, self._latest[c.index]),
            )
            for name, c in self._curves.items()
        }  # fmt: skip
