"""A picture of an export's metrics, where matplotlib is installed."""

import csv
from importlib.util import find_spec
from pathlib import Path

from meshd.cli.show import complain
from meshd.text import printable

_MAX_PANELS = 12


def plot_metrics(folder: Path) -> None:
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        (_, *names), *rows = csv.reader(file)
    if not names or not find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    names = names[:_MAX_PANELS]
    figure = Figure(figsize=(7, 0.8 + 2.2 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for column, (name, panel) in enumerate(zip(names, panels, strict=True), 1):
        steps = [int(row[0]) for row in rows if row[column]]
        values = [float(row[column]) for row in rows if row[column]]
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
