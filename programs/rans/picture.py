"""Truth, prediction and error, with a row for each field."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from meshd.programs.kit.files import writing
from meshd.programs.kit.weights import Array

from .accuracy import relative_errors, squared_sums
from .flows import Flow
from .grids import FIELDS

MAX_LINES = 300  # of the grid each way; a panel has no more pixels than that
PANEL_INCHES = 2.7


def draw(path: Path, flow: Flow, prediction: Array) -> None:
    held_out = flow.unlabelled
    errors = relative_errors(squared_sums(prediction[held_out], flow.truth[held_out]))
    names = FIELDS[:3] if flow.laminar else FIELDS
    width, height = np.ptp(flow.points, axis=0)
    row_inches = PANEL_INCHES * float(np.clip(height / width, 0.35, 0.8)) + 0.55
    figure = Figure((3 * (PANEL_INCHES + 1), len(names) * row_inches), layout="constrained")

    for index, (left, middle, right) in enumerate(figure.subplots(len(names), 3)):
        name, truth, predicted = names[index], flow.truth[:, index], prediction[:, index]
        shared = _range(truth if name in errors else predicted)
        error = np.abs(predicted - truth)
        relative = f" (L2 {errors[name]:.2%})" if name in errors else ""
        _panel(left, flow, f"{name}: truth", truth, shared, "viridis")
        _panel(middle, flow, f"{name}: prediction", predicted, shared, "viridis")
        _panel(right, flow, f"{name}: error{relative}", error, _range(error), "magma")
    with writing(path) as file:
        figure.savefig(file, format="png")


def _range(values: Array) -> Normalize:
    finite = values[np.isfinite(values)]
    return Normalize(finite.min(), finite.max()) if finite.size else Normalize()


def _panel(
    axes: Axes, flow: Flow, title: str, values: Array, norm: Normalize, colours: str
) -> None:
    axes.set_title(title)
    if not np.isfinite(values).any():
        axes.set_axis_off()
        axes.text(0.5, 0.5, "unknown", ha="center", transform=axes.transAxes)
        return
    lines = np.ix_(*(np.linspace(0, n - 1, min(n, MAX_LINES), dtype=int) for n in flow.shape))
    x, y, shown = (column.reshape(flow.shape)[lines] for column in (*flow.points.T, values))
    mesh = axes.pcolormesh(x, y, shown, norm=norm, cmap=colours, shading="gouraud")
    axes.figure.colorbar(mesh, ax=axes)
