"""What a sweep ends with: a table, summary.csv and a plot, which say which run was best."""

import csv
import math
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from meshd.cli.output import complain
from meshd.cli.plot import drawable, fit_scale, read_curves
from meshd.cli.show import number_text
from meshd.cli.sweep.grid import Combination
from meshd.text import as_cell, printable

_WORD_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_LOWER_IS_BETTER = re.compile(
    _WORD_START + r"(?i:(log)?loss|err|r?mse|mae|residual|cost|perplexity|bits)"
)
_HIGHER_IS_BETTER = re.compile(_WORD_START + r"(?i:acc|reward|return|score|auc|f1)")
_HELD_OUT = re.compile(r"(val|validation|test|eval)(\b|_)", re.IGNORECASE)
_MAX_METRICS_SHOWN = 4
_MAX_ROWS_SHOWN = 40
_MAX_CURVES_NAMED = 10
_DIVERGED = 20  # a run so many times as high as all better ones may leave the plot


@dataclass
class Outcome:
    combination: Combination
    folder: Path
    state: str = "missing"  # or done, or failed
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Goal:
    metric: str
    is_highest: bool
    is_guess: bool = False  # nothing says whether it should be high or low

    def __str__(self) -> str:
        return f"{'highest' if self.is_highest else 'lowest'} {self.metric}"


def metrics_of(outcomes: list[Outcome]) -> list[str]:
    return list(dict.fromkeys(name for outcome in outcomes for name in outcome.metrics))


def _is_a_score(name: str) -> bool:
    return bool(_LOWER_IS_BETTER.search(name) or _HIGHER_IS_BETTER.search(name))


def _remoteness(name: str) -> tuple[bool, ...]:
    """A sort key: scores first, and of those the held-out ones. `train_loss` comes before a bare
    `loss`, which is that of one batch."""
    return not _is_a_score(name), not _HELD_OUT.match(name), not name.startswith("train")


def guess_goal(metrics: list[str]) -> Goal | None:
    """By their names."""
    for name in sorted(metrics, key=_remoteness):
        if _is_a_score(name):
            lower, higher = _LOWER_IS_BETTER.search(name), _HIGHER_IS_BETTER.search(name)
            return Goal(name, is_highest=not lower, is_guess=bool(lower and higher))
    return Goal(metrics[0], is_highest=False, is_guess=True) if metrics else None


class Summary:
    def __init__(self, outcomes: list[Outcome], goal: Goal | None) -> None:
        self._outcomes = outcomes
        self._goal = goal
        self._keys = list(outcomes[0].combination.values)
        self._metrics = sorted(
            metrics_of(outcomes), key=lambda it: (not goal or it != goal.metric, _remoteness(it))
        )
        self.ranked: list[Outcome] = []  # the best first, of those with a finite value
        if goal:
            fit = (it for it in outcomes if math.isfinite(it.metrics.get(goal.metric, math.nan)))
            self.ranked = sorted(
                fit, key=lambda it: it.metrics[goal.metric], reverse=goal.is_highest
            )
        self._places = {id(outcome): place for place, outcome in enumerate(self.ranked, 1)}
        others = [outcome for outcome in outcomes if id(outcome) not in self._places]
        self._in_order = self.ranked + sorted(others, key=lambda it: it.state != "done")

    def text(self) -> str:
        metrics, shown = self._metrics[:_MAX_METRICS_SHOWN], self._in_order[:_MAX_ROWS_SHOWN]
        rows = [["", *self._keys, *metrics, ""]]
        for it in shown:
            values = (
                number_text(it.metrics[name]) if name in it.metrics else "" for name in metrics
            )
            note = "" if it.state == "done" else it.state
            place = str(self._places.get(id(it), ""))
            rows.append([place, *it.combination.values.values(), *values, note])
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if more := len(self._outcomes) - len(shown):
            lines.append(f"and {more:,} more")
        return "\n".join([*lines, self._verdict()])

    def _verdict(self) -> str:
        if not (goal := self._goal) or not self.ranked:
            return "no run has a metric to compare" + (f" by {goal}" if goal else "")
        best, value = self.ranked[0], self.ranked[0].metrics[goal.metric]
        ties = sum(it.metrics[goal.metric] == value for it in self.ranked[1:])
        verdict = f"best: {best.combination.label}, with the {goal}, {number_text(value)}"
        if ties:
            verdict += f" (as has {ties} other)" if ties == 1 else f" (as have {ties} others)"
        return f"{verdict}; if higher is better, give --highest" if goal.is_guess else verdict

    def write_csv(self, path: Path) -> None:
        header: list[str] = []
        for name in (*self._keys, *self._metrics, "place", "state", "step", "folder", "error"):
            while name in header:
                name += "_"
            header.append(name)
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file)
            writer.writerow(map(as_cell, header))
            for it in self._outcomes:
                writer.writerow([
                    *map(as_cell, it.combination.values.values()),
                    *(it.metrics.get(name, "") for name in self._metrics),
                    self._places.get(id(it), ""), it.state, it.step, as_cell(it.folder.name),
                    as_cell(it.error or ""),
                ])  # fmt: skip

    def plot(self, path: Path) -> bool:
        """Returns whether there is a plot."""
        path.unlink(missing_ok=True)
        if not (metrics := self._metrics[:_MAX_METRICS_SHOWN]):
            return False
        if not find_spec("matplotlib"):
            complain("for a plot, install matplotlib, and give the same command again")
            return False
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 1.4 + 2.6 * len(metrics)), layout="constrained")
        panels = figure.subplots(len(metrics), sharex=True, squeeze=False)[:, 0]
        runs, values = [it for it in self._in_order if it.state == "done"], dict[str, list[float]]()
        for place, run in enumerate(runs):
            curves = read_curves(run.folder)
            for name, panel in zip(metrics, panels, strict=True):
                steps, points = curves.get(name, ([], []))
                points = drawable(points)
                panel.plot(
                    steps, points, marker="." if len(steps) < 50 else None, zorder=-place,
                    color=f"C{place}" if place < _MAX_CURVES_NAMED else "0.8",
                    linewidth=1.2 if place else 2.4,
                )  # fmt: skip
                finite, seen = list(filter(math.isfinite, points)), values.setdefault(name, [])
                if not seen or _height(finite) <= _DIVERGED * _height(seen):
                    seen += finite
        for name, panel in zip(metrics, panels, strict=True):
            fit_scale(panel, values[name])
            panel.set_title(printable(name), loc="left", parse_math=False)
            panel.grid(alpha=0.3)
            panel.set_axisbelow(True)
        panels[-1].set_xlabel("step")
        named = runs[:_MAX_CURVES_NAMED]
        legend = figure.legend(
            panels[0].lines[: len(named)], [printable(it.combination.label[:60]) for it in named],
            loc="outside right upper", frameon=False, alignment="left",
            title=printable(f"{self._goal} first") if self.ranked else None,
        )  # fmt: skip
        for text in (legend.get_title(), *legend.get_texts()):
            text.set_parse_math(False)
        try:
            figure.savefig(path, dpi=110)
        except (ValueError, OverflowError) as error:
            complain(f"the curves cannot be drawn: {error}")
        return path.exists()


def _height(values: list[float]) -> float:
    return max(map(abs, values), default=0)
