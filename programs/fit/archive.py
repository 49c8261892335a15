"""`.npz` files. Each array is a column, or many, with the samples along its first axis."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.files import Npz, open_npz
from meshd.programs.kit.weights import Array

from .cells import MAX_FLOAT32, number
from .columns import MAX_CELLS, Columns, Words, check_size, choose, key
from .settings import Settings

MAX_UNPACKED_BYTES = 8 * MAX_CELLS


def read_npz(path: Path, settings: Settings, models_inputs: Collection[object]) -> Columns:
    with open_npz(path, MAX_UNPACKED_BYTES, "use fewer rows") as archive:
        names = archive.names
        choice = choose(names, settings, models_inputs)
        arrays = {at: _read(archive, names[at]) for at in choice.inputs + choice.targets}

    lengths = {names[at]: len(array) for at, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise meshd.InputError(
            f"its arrays differ in length, {lengths}: name the others in `ignore`"
        )
    check_size(max(lengths.values()), sum(array.shape[1] for array in arrays.values()))
    columns = {at: _column_names(names[at], array) for at, array in arrays.items()}
    marks = [] if settings.as_first_release else ["", *settings.missing_marks]
    input_names, target_names = (
        [name for at in part for name in columns[at]] for part in (choice.inputs, choice.targets)
    )

    texts: dict[str, Words] = {}
    for at, array in arrays.items():
        may_be_text = at in choice.inputs or len(target_names) == 1
        if may_be_text and (array.dtype.kind in "SU" or at in choice.categories):
            found = [Words.of(_spelled(column), marks) for column in array.T]
            texts |= zip(columns[at], found, strict=True)
            arrays[at] = np.stack([w.values([0] * len(w.spellings)) for w in found], 1)
        else:
            arrays[at] = _numbers(names[at], array, marks)
    target_words = texts.pop(target_names[0], None)

    def describe_missing(row: int, name: str) -> str:
        at = next(at for at in columns if name in columns[at])
        return f"{_place(row, columns[at].index(name), names[at])}: the value is missing"

    return Columns(
        input_names,
        np.concatenate([arrays[at] for at in choice.inputs], axis=1, dtype=np.float32),
        texts,
        target_names,
        np.concatenate([arrays[at] for at in choice.targets], axis=1, dtype=np.float64),
        target_words,
        target_words is not None,
        describe_missing,
        choice.notes,
        choice.warnings,
    )


def _read(archive: Npz, name: str) -> Array:
    array = archive.read(name, "save it as float or str, or name it in `ignore`")
    if not array.ndim or not array.size:
        raise meshd.InputError(f"{name!r} has no rows: name it in `ignore`")
    return array.reshape(len(array), -1)


def _column_names(name: str, array: Array) -> list[str]:
    width = array.shape[1]
    return [key(name)] if width == 1 else [f"{key(name)}[{at}]" for at in range(width)]


def _spelled(column: Array) -> list[str]:
    if column.dtype.kind == "S":
        return np.char.decode(column, "utf-8", "replace").tolist()
    return column.astype(str).tolist()


def _numbers(name: str, array: Array, marks: list[str]) -> Array:
    if array.dtype.kind not in "biuf":
        raise meshd.InputError(f"{name!r} holds no real numbers: name it in `ignore`")
    if len(bad := np.argwhere(np.abs(array) > np.float32(MAX_FLOAT32))):
        row, column = bad[0]
        raise meshd.InputError(
            f"{_place(row, column, name)}: {array[row, column]} is no finite float32 number. "
            "Correct it, or remove the row"
        )
    for mark in marks:
        if (value := number(mark, ".")) is not None:
            array = np.where(array == value, np.nan, array)
    return array


def _place(row: int, column: int, name: str) -> str:
    return f"row {row}, column {column} of {name!r}, counting from 0"
