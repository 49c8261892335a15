"""`predictions.png`: what the model says, against what the table says."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from meshd.programs.kit.files import writing
from meshd.programs.kit.weights import Array

from .classes import Label

MAX_NAMED_CLASSES = 20
MAX_DRAWN_TARGETS = 10


@rc_context({"text.parse_math": False})  # a name may hold dollar signs
def draw(
    path: Path, expected: Array, outputs: Array, classes: list[Label], names: list[str], kind: str
) -> None:
    figure = Figure(figsize=(6, 5.4), layout="constrained")
    axes = figure.subplots()
    if classes:
        result = _confusion(axes, expected.argmax(1), outputs.argmax(1), classes)
    else:
        result = _scatter(axes, expected, outputs, names)
    axes.set(title=f"{len(expected):,} {kind} rows: {result}", xlabel="true", ylabel="predicted")
    # The warnings are of letters that the font lacks.
    with writing(path) as file, warnings.catch_warnings(action="ignore"):
        figure.savefig(file, format="png", dpi=100)


def _confusion(axes: Axes, true: Array, predicted: Array, classes: list[Label]) -> str:
    counts = np.zeros((len(classes), len(classes)), np.int32)
    np.add.at(counts, (predicted, true), 1)
    axes.imshow(counts, cmap="Blues", origin="lower")
    if len(classes) <= MAX_NAMED_CLASSES:
        names = [str(label)[:16] for label in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 3 else 0)
        axes.set_yticks(range(len(names)), names)
        for y, x in np.argwhere(counts):
            colour = "white" if 2 * counts[y, x] > counts.max() else "black"
            axes.text(x, y, str(counts[y, x]), ha="center", va="center", color=colour)
    return f"{np.mean(true == predicted):.1%} right"


def _scatter(axes: Axes, expected: Array, outputs: Array, names: list[str]) -> str:
    points = [
        axes.scatter(expected[:, at], outputs[:, at], s=8, alpha=0.6)
        for at in range(min(len(names), MAX_DRAWN_TARGETS))
    ]
    axes.legend(points, [name[:30] for name in names[: len(points)]], loc="upper left")
    ends = [expected.min(), expected.max()]
    axes.plot(ends, ends, color="grey", linewidth=1)
    return f"RMS error {np.sqrt(np.mean((outputs.astype(float) - expected) ** 2)):.3g}"
