"""The files that every export has: `state.npz`, `metrics.csv` and `history.csv`."""

import csv
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from meshd import limits
from meshd.errors import InputError
from meshd.mailbox.view import Array, block_of
from meshd.program.context import Context
from meshd.program.curves import SavedCurve
from meshd.program.history import write_history
from meshd.relay.communicator import MAX_TAG
from meshd.text import as_cell

_PART_BYTES = 16 << 20  # a block travels to rank 0 in parts of this size
_TAG = MAX_TAG


async def write_results(
    ctx: Context, arrays: dict[Array, memoryview], curves: dict[str, SavedCurve], folder: Path
) -> None:
    """All members call this. Rank 0 writes, and the others send it their blocks."""
    if ctx.rank:
        for array, data in arrays.items():
            block = np.frombuffer(data, np.uint8)
            for start in range(0, 0 if array.rows is None else len(block), _PART_BYTES):
                await ctx.send(block[start : start + _PART_BYTES], 0, tag=_TAG)
        return
    partial = folder / ".partial"  # so that a failure leaves an earlier export whole
    try:
        with partial.open("wb") as file:
            await _write_npz(file, ctx, arrays)
        partial.replace(folder / "state.npz")
        with partial.open("w", newline="", encoding="utf-8") as text:
            _write_metrics(text, {name: curve.even_points() for name, curve in curves.items()})
        partial.replace(folder / "metrics.csv")
        with partial.open("w", newline="", encoding="utf-8") as text:
            write_history(text, [{name: curve.points() for name, curve in curves.items()}])
        partial.replace(folder / "history.csv")  # where there are commits, the daemon adds ranks
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"cannot write to {folder}: {limits.explain(error)}") from None


async def _write_npz(file: IO[bytes], ctx: Context, arrays: dict[Array, memoryview]) -> None:
    """Unlike np.savez, this takes any name, and gives the same bytes for the same arrays."""
    with zipfile.ZipFile(file, "w") as archive:
        for array, data in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{array.name}.npy"), "w", force_zip64=True) as entry:
                descr = np.dtype(array.dtype).str
                header = {"descr": descr, "fortran_order": False, "shape": array.whole_shape}
                np.lib.format.write_array_header_1_0(entry, header)
                entry.write(data)
                for rank in range(1, 0 if array.rows is None else ctx.size):
                    rows = block_of(array.whole_shape[0], ctx.size, rank)
                    for _ in range(0, (rows.stop - rows.start) * array.row_bytes, _PART_BYTES):
                        entry.write((await ctx.recv(rank, tag=_TAG)).data)


def _write_metrics(file: IO[str], curves: dict[str, dict[int, float]]) -> None:
    writer = csv.writer(file)
    writer.writerow(["step", *map(as_cell, curves)])
    for step in sorted({step for points in curves.values() for step in points}):
        writer.writerow([step, *(points.get(step, "") for points in curves.values())])
