"""Reading input spikes, from text or `.npy`."""

import re
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.files import check_file_size, decoded, reading
from meshd.programs.kit.weights import Array

from . import form
from .network_file import MAX_FILE_BYTES

_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def add_spikes(network: form.Form, path: Path) -> int:
    """From a table with a row for each step, whose first columns are those of the inputs, in order.
    Returns the number of rows."""
    width = sum(input.size for input in network.inputs)
    with reading(path, "`input`"):
        table = _read_table(path, width)
    for input in network.inputs:
        input.spikes += [
            (row + 1, index) for row, index in np.argwhere(table[:, : input.size]).tolist()
        ]
        table = table[:, input.size :]
    return len(table)


def _read_table(path: Path, width: int) -> Array:
    check_file_size(path, MAX_FILE_BYTES, "give fewer steps")
    try:
        if path.suffix.lower() == ".npy":
            table = np.load(path).astype(float)
        else:
            table = _read_text(decoded(path.read_bytes()), width)
    except (ValueError, EOFError) as error:
        raise meshd.InputError(f"it is no table of input spikes: {error}") from None
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or table.shape[1] < width:
        raise meshd.InputError(
            f"it has the shape {table.shape}, and the inputs need {width} columns"
        )
    for row, column in np.argwhere(~np.isin(table[:, :width], (0, 1)))[:1]:
        raise meshd.InputError(
            f"step {row + 1}, column {column + 1} is {table[row, column]:g}, not 0 or 1"
        )
    return table


def _read_text(text: str, width: int) -> Array:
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
