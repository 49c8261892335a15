"""A picture of an export's metrics, where matplotlib is installed."""

import csv
from importlib.util import find_spec
from pathlib import Path

from meshd.cli.show import complain
from meshd.text import as_cell, printable

_MAX_PANELS = 12


def read_curves(folder: Path) -> dict[str, tuple[list[int], list[float]]]:
    """The steps and the values of each metric of an export."""
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        (_, *names), *rows = csv.reader(file)
    return {
        name[1:] if as_cell(name[1:]) == name else name: (
            [int(row[0]) for row in rows if row[column]],
            [float(row[column]) for row in rows if row[column]],
        )
        for column, name in enumerate(names, 1)
    }


def plot_metrics(folder: Path) -> None:
    if not (curves := read_curves(folder)) or not find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    names = list(curves)[:_MAX_PANELS]
    figure = Figure(figsize=(7, 0.8 + 2.2 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for name, panel in zip(names, panels, strict=True):
        steps, values = curves[name]
        panel.plot(steps, values, marker="." if len(steps) < 50 else None, linewidth=1.2)
        if min(values) > 0 and max(values) > 50 * min(values):
            panel.set_yscale("log")
        panel.set_title(printable(name), loc="left", parse_math=False)
        panel.grid(alpha=0.3)
    panels[-1].set_xlabel("step")
    try:
        figure.savefig(folder / "metrics.png", dpi=110)
    except (OSError, ValueError, OverflowError) as error:
        complain(f"the results are written, but metrics.png is not: {error}")
