"""`.npz` files. Each array is a column, or many, with the samples along its first axis."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.files import Npz, open_npz
from meshd.programs.kit.weights import Array

from .cells import MAX_FLOAT32
from .columns import MAX_CELLS, Columns, check_size, choose, key

MAX_UNPACKED_BYTES = 8 * MAX_CELLS


def read_npz(path: Path, target: Sequence[str], ignore: Sequence[str]) -> Columns:
    with open_npz(path, MAX_UNPACKED_BYTES, "use fewer rows") as archive:
        names = archive.names
        inputs, targets = choose(names, target, ignore)
        arrays = {names[at]: _read(archive, names[at]) for at in inputs + targets}

    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise meshd.InputError(
            f"its arrays differ in length, {lengths}: name the others in `ignore`"
        )
    check_size(max(lengths.values()), sum(array.shape[1] for array in arrays.values()))
    x, y = ({names[at]: arrays[names[at]] for at in part} for part in (inputs, targets))
    return Columns(_names(x), _numbers(x, np.float32), _names(y), _targets(y))


def _read(archive: Npz, name: str) -> Array:
    array = archive.read(name, "save it as float or str, or name it in `ignore`")
    if not array.ndim or not array.size:
        raise meshd.InputError(f"{name!r} has no rows: name it in `ignore`")
    return array.reshape(len(array), -1)


def _names(arrays: dict[str, Array]) -> list[str]:
    return [
        key(name) if array.shape[1] == 1 else f"{key(name)}[{at}]"
        for name, array in arrays.items()
        for at in range(array.shape[1])
    ]


def _targets(arrays: dict[str, Array]) -> Array:
    first, *others = arrays.values()
    if others or first.shape[1] > 1 or first.dtype.kind not in "SU":
        return _numbers(arrays, np.float64)
    return first if first.dtype.kind == "U" else np.char.decode(first, "utf-8", "replace")


def _numbers(arrays: dict[str, Array], dtype: type) -> Array:
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise meshd.InputError(f"{name!r} holds no real numbers: name it in `ignore`")
        if len(bad := np.argwhere(~(np.abs(array) <= np.float32(MAX_FLOAT32)))):
            row, column = bad[0]
            raise meshd.InputError(
                f"row {row}, column {column} of {name!r}, counting from 0: {array[row, column]} "
                "is no finite float32 number. Correct it, or remove the row"
            )
    return np.concatenate(list(arrays.values()), axis=1, dtype=dtype)
