"""Metric histories, thinned to a bound in a way that depends on nothing but the points."""

from array import array
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from meshd.mailbox.gauges import MAX_METRICS, METRIC_NAME_BYTES, Gauges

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


class _Curve:
    """Keeps every `stride`-th point, and the last."""

    __slots__ = ("index", "last_step", "seen", "steps", "stride", "values")

    def __init__(self, index: int, saved: SavedCurve) -> None:
        self.index = index
        self.steps, self.values = array("Q", saved.steps), array("d", saved.values)
        self.seen, self.stride, self.last_step = saved.seen, saved.stride, saved.last_step


class Curves:
    def __init__(self, gauges: Gauges, saved: dict[str, SavedCurve]) -> None:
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
        curve = self._curves[name] = _Curve(len(self._curves), saved)
        self._gauges.add_metric(curve.index, name, saved.last_value)
        return curve

    def record(self, name: str, step: int, value: float) -> None:
        curve = self._curves.get(name) or self._add(name, SavedCurve(b"", b"", 0, 1, step, value))
        self._latest[curve.index] = value
        curve.last_step = step
        if curve.seen % curve.stride == 0:
            if len(curve.steps) == MAX_POINTS:
                del curve.steps[1::2], curve.values[1::2]
                curve.stride *= 2
            curve.steps.append(step)
            curve.values.append(value)
        curve.seen += 1

    def record_many(self, name: str, steps: "NDArray[Any]", values: "NDArray[Any]") -> None:
        """As `record` for each, at the cost of only those that are kept."""
        at, last = 0, len(steps) - 1
        while at <= last:
            self.record(name, int(steps[at]), float(values[at]))
            curve = self._curves[name]
            skipped = max(0, min(-curve.seen % curve.stride, last - at - 1))
            curve.seen += skipped
            at += 1 + skipped

    def save(self) -> dict[str, SavedCurve]:
        return {
            name: SavedCurve(
                c.steps.tobytes(), c.values.tobytes(), c.seen, c.stride, c.last_step,
                self._latest[c.index],
            )
            for name, c in self._curves.items()
        }  # fmt: skip

    def points(self) -> dict[str, dict[int, float]]:
        return {
            name: dict(zip(c.steps, c.values, strict=True)) | {c.last_step: self._latest[c.index]}
            for name, c in self._curves.items()
        }
