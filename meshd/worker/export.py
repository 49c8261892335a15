"""The files that every export has: `state.npz` and `metrics.csv`."""

import csv
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from meshd import limits
from meshd.errors import InputError
from meshd.program.context import MemberState


def write_results(state: MemberState, folder: Path) -> None:
    arrays = ((name, state.bind(array)) for name, array in state.layout.arrays.items())
    partial = folder / ".partial"  # so that a failure leaves an earlier export whole
    try:
        with partial.open("wb") as file:
            _write_npz(file, arrays)
        partial.replace(folder / "state.npz")
        with partial.open("w", newline="", encoding="utf-8") as text:
            _write_metrics(text, state.curves.points())
        partial.replace(folder / "metrics.csv")
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"cannot write to {folder}: {limits.explain(error)}") from None


def _write_npz(file: IO[bytes], arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """Unlike np.savez, this takes any name, and gives the same bytes for the same arrays."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def _write_metrics(file: IO[str], curves: dict[str, dict[int, float]]) -> None:
    writer = csv.writer(file)
    # A spreadsheet would run a cell that starts with one of these as a formula.
    writer.writerow(["step", *(f"'{name}" if name[0] in "=+-@\t\r" else name for name in curves)])
    for step in sorted({step for points in curves.values() for step in points}):
        writer.writerow([step, *(points.get(step, "") for points in curves.values())])
