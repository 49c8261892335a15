"""Input spikes that are known beforehand."""

import re
from pathlib import Path

import numpy as np

import meshd

from . import form
from .network import MAX_FILE_BYTES
from .neurons import Array
from .wiring import Wiring

_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


class Schedule:
    def __init__(self, wiring: Wiring) -> None:
        events = [np.empty((0, 2), np.int64)]
        for bundle in wiring.bundles:
            if input := wiring.inputs.get(bundle.source):
                spikes = np.array(input.spikes, np.int64).reshape(-1, 2)
                events.append(spikes + np.array([0, bundle.lines.start]))
        steps, lines = np.concatenate(events).T
        order = np.argsort(steps, kind="stable")
        self._steps, self._lines = steps[order], lines[order]
        self.last_step = int(steps.max(initial=0))

    def lines_of(self, step: int) -> Array:
        low, high = self._steps.searchsorted((step, step + 1))
        return self._lines[low:high]


def add_spikes(network: form.Form, path: Path) -> int:
    """From a table with a row for each step, whose first columns are those of the inputs, in order.
    Returns the number of rows."""
    width = sum(input.size for input in network.inputs)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        is_npy = path.suffix.lower() == ".npy"
        table = np.load(path).astype(float) if is_npy else _read_text(path.read_bytes(), width)
    except (OSError, ValueError, EOFError) as error:
        raise meshd.InputError(f"cannot read the input spikes {path}: {error}") from None
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or table.shape[1] < width:
        raise meshd.InputError(
            f"{path} has the shape {table.shape}, and the inputs need {width} columns"
        )
    for row, column in np.argwhere(~np.isin(table[:, :width], (0, 1)))[:1]:
        raise meshd.InputError(
            f"{path}: step {row + 1}, column {column + 1} is {table[row, column]:g}, not 0 or 1"
        )
    for input in network.inputs:
        input.spikes += [
            (row + 1, index) for row, index in np.argwhere(table[:, : input.size]).tolist()
        ]
        table = table[:, input.size :]
    return len(table)


def _read_text(data: bytes, width: int) -> Array:
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
    )
    separator = next((mark for mark in ";\t," if mark in text), r"\s+")
    rows: list[list[float]] = []
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip(' "').replace(",", ".") for cell in re.split(separator, line.strip())]
        if not any(cells):
            continue
        try:
            rows.append([float(cell) for cell in cells[:width]])
        except ValueError:
            if rows or any(map(_NUMBER.fullmatch, cells)):  # else it is a title or a header
                raise ValueError(f"line {number} has a cell that is no number") from None
        if rows and len(rows[-1]) < width:
            raise ValueError(f"line {number} has {len(cells)} columns, and the inputs need {width}")
    if not rows:
        raise ValueError("it has no rows of numbers")
    return np.array(rows)
