"""A picture of who spiked when."""

import struct
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from meshd.programs.kit.files import writing
from meshd.programs.kit.weights import Array

MAX_STEPS = 5000
_MAX_LABELS = 22  # that fit above one another


def draw(path: Path, spiked: Array, first_step: int, cores: Array, names: list[str]) -> None:
    """`spiked` is `[steps, neurons]`, and `cores` has each of those neurons' core."""
    if not find_spec("matplotlib"):
        with writing(path) as file:
            file.write(_bitmap(spiked.T[::-1]))
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    steps, neurons = spiked.nonzero()
    height = np.clip(220 / len(cores), 0.6, 12)
    colours = [f"C{core % 10}" for core in cores[neurons]]
    axes.scatter(steps + first_step, neurons, height**2, colours, marker="|", linewidths=0.8)
    labels = _labels(cores, names)
    axes.set_yticks(list(labels))
    axes.set_yticklabels(labels.values(), parse_math=False)
    axes.set_ylabel("neurons, by block")
    if not len(steps):
        axes.set_title("None of the neurons shown spiked")
    axes.set(xlabel="step", xlim=(first_step - 1, first_step + len(spiked)), ylim=(-1, len(cores)))
    with writing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _labels(cores: Array, names: list[str]) -> dict[float, str]:
    """By the row of a block's middle. From the last block down, leave out any that overlap."""
    labels: dict[float, str] = {}
    for core in np.unique(cores)[::-1]:
        row = float(np.flatnonzero(cores == core).mean())
        if not labels or min(labels) - row >= len(cores) / _MAX_LABELS:
            labels[row] = names[core]
    return labels


def _bitmap(dots: Array) -> bytes:
    """A PNG with a black pixel for each spike, and no axes."""
    rows = np.pad(np.where(np.pad(dots, 1), 0, 255), ((0, 0), (1, 0))).astype(np.uint8)
    header = struct.pack(">IIBBBBB", rows.shape[1] - 1, len(rows), 8, 0, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
