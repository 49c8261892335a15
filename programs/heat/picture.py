"""The plate's temperature."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from meshd.programs.kit.files import writing

_MAX_PIXELS = 1024  # along either side


def draw(path: Path, plate: NDArray[np.float64], step: int, scale: tuple[float, float]) -> None:
    rows, columns = plate.shape
    shown = plate[:: -(-rows // _MAX_PIXELS), :: -(-columns // _MAX_PIXELS)]
    figure = Figure(figsize=(5.6, 4.6), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        shown, cmap="inferno", vmin=scale[0], vmax=scale[1], extent=(0, columns, rows, 0),
        aspect="auto",
    )  # fmt: skip
    axes.set(title=f"The plate after {step:,} steps", xlabel="column", ylabel="row")
    figure.colorbar(image, label="degrees")
    with writing(path) as file:
        figure.savefig(file, format="png", dpi=90)
