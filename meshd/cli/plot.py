"""A picture of an export's metrics, where matplotlib is installed."""

import csv
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from meshd.cli.output import complain
from meshd.text import as_cell, printable

Curve = tuple[list[int], list[float]]  # steps and values

_MAX_PANELS = 12
_LARGEST_DRAWN = 1e100  # matplotlib overflows before a float does


def metric_named(cell: str) -> str:
    """Without the quote that keeps a spreadsheet from taking it for a formula."""
    return cell[1:] if as_cell(cell[1:]) == cell else cell


def read_history(folder: Path) -> dict[tuple[int, str], Curve]:
    """By rank and metric."""
    curves: dict[tuple[int, str], Curve] = {}
    with (folder / "history.csv").open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            steps, values = curves.setdefault(
                (int(row["rank"]), metric_named(row["name"])), ([], [])
            )
            steps.append(int(row["step"]))
            values.append(float(row["value"]))
    return curves


def read_curves(folder: Path) -> dict[str, Curve]:
    """Rank 0's."""
    history = read_history(folder) if (folder / "history.csv").exists() else {}
    return {name: curve for (rank, name), curve in history.items() if rank == 0}


def drawable(values: list[float]) -> list[float]:
    return [value if abs(value) < _LARGEST_DRAWN else math.nan for value in values]


def fit_scale(panel: Any, values: list[float]) -> None:
    """So that these finite values fill it."""
    low, high = min(values, default=0), max(values, default=0)
    if 0 < 50 * low < high:
        panel.set_yscale("log")
        panel.set_ylim(low / 1.5, high * 1.5)
    elif not math.isclose(low, high):
        panel.set_ylim(low - (high - low) / 20, high + (high - low) / 20)


def plot_metrics(folder: Path) -> None:
    if not (curves := read_curves(folder)) or not find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    names = list(curves)[:_MAX_PANELS]
    figure = Figure(figsize=(7, 0.8 + 2.2 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for name, panel in zip(names, panels, strict=True):
        steps, values = curves[name][0], drawable(curves[name][1])
        panel.plot(steps, values, marker="." if len(steps) < 50 else None, linewidth=1.2)
        fit_scale(panel, list(filter(math.isfinite, values)))
        panel.set_title(printable(name), loc="left", parse_math=False)
        panel.grid(alpha=0.3)
    panels[-1].set_xlabel("step")
    try:
        figure.savefig(folder / "metrics.png", dpi=110)
    except (OSError, ValueError, OverflowError) as error:
        complain(f"the results are written, but metrics.png is not: {error}")
