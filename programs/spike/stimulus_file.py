"""Reading input spikes, from text or `.npy`."""

import io
import math
import re
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.files import check_file_size, decoded, reading
from meshd.programs.kit.weights import Array, Shape

from . import form
from .conventions import Findings
from .wiring import has_bursts

MAX_SPIKES = 1 << 28

_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def add_spikes(network: form.Form, path: Path, findings: Findings) -> int:
    """From a table with a row for each step, whose first columns are those of the inputs, in order.
    Returns the number of rows."""
    width = sum(input.size for input in network.inputs)
    with reading(path, "`input`"):
        if not width:
            raise meshd.InputError("the network has no inputs to take it")
        table, columns = _read_table(path, width, findings.input_shapes)
        _check_counts(table, form.MAX_BURST if has_bursts(network) else 1)
    if columns > width:
        findings.warnings.append(f"{path}: the inputs take only {width} of its {columns} columns")
    for input in network.inputs:
        own, table = table[:, : input.size], table[:, input.size :]
        places = np.argwhere(own)
        places = places.repeat(own[tuple(places.T)].astype(int), 0)
        input.spikes += [(row + 1, index) for row, index in places.tolist()]
    return len(table)


def _read_table(path: Path, width: int, shapes: list[Shape]) -> tuple[Array, int]:
    """The first `width` columns, and how many there are."""
    check_file_size(path, form.MAX_FILE_BYTES, "give fewer steps")
    data = path.read_bytes()
    try:
        if data.startswith(b"PK\3\4"):
            raise ValueError("it is an archive; save one array with numpy.save, or a sheet as CSV")
        if not data.startswith(np.lib.format.MAGIC_PREFIX):
            return _read_text(decoded(data), width)
        table = _by_step(np.load(io.BytesIO(data)), width, shapes)
    except (ValueError, EOFError, MemoryError) as error:
        raise meshd.InputError(f"it is no table of input spikes: {error}") from None
    return table[:, :width], table.shape[1]


def _by_step(array: Array, width: int, shapes: list[Shape]) -> Array:
    """A step's values may have the input's own shape, and a batch of one may come first."""
    if array.dtype.kind == "c":
        raise ValueError("its numbers are complex")
    shape = array.shape
    if array.ndim > 2 and len(array) == 1 and math.prod(shape[1:]) != width:
        array = array[0]
    columns = math.prod(array.shape[1:])
    if not array.ndim or not len(array) or columns < width or (array.ndim > 2 and columns > width):
        raise ValueError(f"it has the shape {shape}, and the inputs need steps of {width} columns")
    if len(shapes) == 1:
        given, wanted = ([n for n in it if n > 1] for it in (array.shape[1:], shapes[0]))
        if len(given) > 1 and len(wanted) > 1 and given != wanted:
            raise ValueError(f"it has the shape {shape}, and a step's input has {shapes[0]}")
    table = array.reshape(len(array), columns)
    return table if table.dtype.kind in "biuf" else table.astype(float)


def _check_counts(table: Array, most: int) -> None:
    for row, column in np.argwhere(~np.isin(table, range(most + 1)))[:1]:
        wanted = "0 or 1" if most == 1 else f"a count from 0 to {most}"
        raise meshd.InputError(
            f"step {row + 1}, column {column + 1} is {table[row, column]:g}, not {wanted}"
        )
    if (total := int(table.sum(dtype=np.int64))) > MAX_SPIKES:
        raise meshd.InputError(f"it has {total:,} spikes, and the limit is {MAX_SPIKES:,}")


def _is_numbering(cells: list[str]) -> bool:
    """The header that pandas gives an array, which could pass for counts of spikes."""
    numbers = cells if cells[0] else cells[1:]
    return len(cells) > 2 and numbers == [str(at) for at in range(len(numbers))]


def _read_text(text: str, width: int) -> tuple[Array, int]:
    separator = next((mark for mark in ";\t," if mark in text), r"\s+")
    rows: list[list[float]] = []
    columns = 0
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip(' "').replace(",", ".") for cell in re.split(separator, line.strip())]
        if not any(cells):
            continue
        if not rows and _is_numbering(cells):
            raise ValueError(
                f"line {number} numbers the columns: save the table without a header or an index"
            )
        try:
            rows.append([float(cell) for cell in cells[:width]])
        except ValueError as error:
            if rows or any(map(_NUMBER.fullmatch, cells)):  # else it is a title or a header
                cell = str(error).partition(": ")[2][:80]
                raise ValueError(f"line {number} has a cell that is no number: {cell}") from None
        if rows and len(rows[-1]) < width:
            raise ValueError(f"line {number} has {len(cells)} columns, and the inputs need {width}")
        if rows:
            columns = max(columns, *(at for at, cell in enumerate(cells, 1) if cell))
    if not rows:
        raise ValueError("it has no rows of numbers")
    return np.array(rows), columns
