"""Reading a grid: `[rows, columns, 8]`, of x, y and the six fields, with NaN where unknown."""

import math
import zipfile
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.files import open_npz, reading
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed, there_are

FIELDS = ("u", "v", "p", "uu", "uv", "vv")
COLUMNS = ("x", "y", *FIELDS)
MINDFLOW_SHAPE = (300, 700, 10)
MAX_POINTS = 2**22
MAX_BYTES = 2**30  # once unpacked
MAX_MAGNITUDE = 1e15  # so that a square fits a float32


def read_grid(path: Path) -> tuple[Array, bool]:
    """Also says whether the file names its columns, which goes by its content alone."""
    with reading(path, "data.data_path"):
        stored, names = _load(path)
        return _arranged(stored, names), names is not None


def _load(path: Path) -> tuple[Array, list[str] | None]:
    remedy = "give a file from numpy.save or numpy.savez, with no objects"
    try:
        if not zipfile.is_zipfile(path):
            return np.lib.format.open_memmap(path, "r"), None
        with open_npz(path, MAX_BYTES, "thin the grid") as archive:
            if not {"grid", "columns"} <= set(archive.names):
                raise meshd.InputError(
                    f"an .npz needs the arrays 'grid' and 'columns'; {there_are(archive.names)}"
                )
            grid = archive.read("grid", remedy)
            names = archive.read("columns", "save a list of text, such as list(frame.columns)")
        # A name that was taken from a CSV file's header may start with a byte-order mark.
        return grid, [name.lstrip("\ufeff").strip().lower() for name in names.ravel().astype(str)]
    except (ValueError, EOFError, MemoryError) as error:
        raise meshd.InputError(f"cannot read it ({error}): {remedy}") from None


def _arranged(stored: Array, names: list[str] | None) -> Array:
    if stored.shape == (math.prod(MINDFLOW_SHAPE[:2]), MINDFLOW_SHAPE[2]):
        stored = stored.reshape(MINDFLOW_SHAPE)  # as MindFlow does
    if stored.ndim != 3 or stored.dtype.kind not in "fiu":
        raise meshd.InputError(
            f"the grid must be real numbers of shape [rows, columns, values], not {stored.dtype} "
            f"of shape {list(stored.shape)}"
        )
    rows, columns, depth = stored.shape
    if min(rows, columns) < 2 or rows * columns > MAX_POINTS:
        raise meshd.InputError(
            f"the grid is {rows} by {columns}: it must be at least 2 by 2, and have at most "
            f"{MAX_POINTS:,} points"
        )
    grid = np.full((rows, columns, len(COLUMNS)), np.nan, np.float32)
    with np.errstate(over="ignore"):
        for name, index in _places(names, depth).items():
            grid[..., COLUMNS.index(name)] = stored[..., index]
    _check_values(grid)
    return grid


def _places(names: list[str] | None, depth: int) -> dict[str, int]:
    """Where each of `COLUMNS` is along the last axis."""
    if names is None:
        if depth < len(COLUMNS):
            raise meshd.InputError(
                f"the last axis must start {', '.join(COLUMNS)}, but has {depth} values: fill an "
                "unknown field with NaN, or give an .npz with 'grid' and 'columns'"
            )
        return {name: index for index, name in enumerate(COLUMNS)}
    if len(names) != depth:
        raise meshd.InputError(
            f"'columns' has {len(names)} names for the grid's {depth} values a point: name each"
        )
    places = {name: names.index(name) for name in COLUMNS if name in names}
    if repeated := [name for name in places if names.count(name) > 1]:
        raise meshd.InputError(f"'columns' has {repeated[0]!r} twice: rename one")
    if not {"x", "y"} < set(places):
        raise meshd.InputError(
            f"'columns' must name x, y and some of {', '.join(FIELDS)}, and has {listed(names)}"
        )
    return places


def _check_values(grid: Array) -> None:
    wrong = np.abs(grid) > MAX_MAGNITUDE
    wrong[..., :2] |= np.isnan(grid[..., :2])
    if wrong.any():
        row, column, index = np.unravel_index(wrong.argmax(), wrong.shape)
        raise meshd.InputError(
            f"{COLUMNS[index]} is {grid[row, column, index]:g} at [{row}, {column}]: give a number "
            f"within ±{MAX_MAGNITUDE:g}, or NaN for a field that is unknown there"
        )
    for name in "xy":
        if np.ptp(grid[..., COLUMNS.index(name)]) < 1 / MAX_MAGNITUDE:
            raise meshd.InputError(f"{name} is the same everywhere: the grid must span a plane")
