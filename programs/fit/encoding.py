"""From a table's raw rows to a network's inputs, and from its outputs back to the table's units.

The network gets the columns of numbers first, filled and then scaled. After them, each column of
text gives a 0 or a 1 for each of its categories. All are 0 for a missing cell.
"""

import math
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
from msgspec import Struct

import meshd
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed

from .cells import MAX_FLOAT32, number, truth


def _singles(values: list[float]) -> Array:
    return np.array(values, np.float32)


class Scaling(Struct, frozen=True):
    """For each column, (x - offset) * factor."""

    offsets: list[float]
    factors: list[float]

    @classmethod
    def of(cls, values: Array) -> "Scaling":
        """To a mean of 0 and a standard deviation of 1. A constant column is only shifted."""
        means, deviations = values.mean(0, np.float64), values.std(0, np.float64)
        varies = (values.min(0) < values.max(0)) & (deviations > 1 / MAX_FLOAT32)
        return cls(means.tolist(), (1 / np.where(varies, deviations, 1)).tolist())

    @np.errstate(all="ignore")
    def apply(self, values: Array) -> Array:
        return (values - _singles(self.offsets)) * _singles(self.factors)

    @np.errstate(all="ignore")
    def undo(self, values: Array) -> Array:
        return values / _singles(self.factors) + _singles(self.offsets)


class Encoding(Struct, frozen=True):
    """A *raw* matrix has a column for each of the table's. For text it holds the category's
    position, and for a missing cell NaN."""

    categories: list[list[str]]  # for each column; one of numbers has none
    fills: list[float] | None = None  # for each column of numbers, if cells may be missing
    scaling: Scaling | None = None  # of the columns of numbers
    target_scaling: Scaling | None = None

    @classmethod
    def plain(cls, columns: int) -> "Encoding":
        return cls([[]] * columns)

    @property
    def number_columns(self) -> list[int]:
        return [at for at, names in enumerate(self.categories) if not names]

    @property
    def text_columns(self) -> list[int]:
        return [at for at, names in enumerate(self.categories) if names]

    @property
    def width(self) -> int:
        return sum(len(names) or 1 for names in self.categories)

    @property
    def changes_inputs(self) -> bool:
        return any(self.categories) or self.fills is not None or self.scaling is not None

    def check(self, inputs: int, outputs: int) -> None:
        numbers = len(self.number_columns)
        lengths = [
            (self.width, inputs),
            (numbers if self.fills is None else len(self.fills), numbers),
        ]
        for scaling, wanted in (self.scaling, numbers), (self.target_scaling, outputs):
            if scaling:
                lengths += [(len(scaling.offsets), wanted), (len(scaling.factors), wanted)]
        if any(length != wanted for length, wanted in lengths):
            raise meshd.InputError("its filling, scaling or categories do not fit its network")

    def features(self, raw: Array) -> Array:
        if not self.changes_inputs:
            return raw
        numbers = raw.take(self.number_columns, 1)
        if self.fills is not None:
            numbers = np.where(np.isnan(numbers), _singles(self.fills), numbers)
        parts = [self.scaling.apply(numbers) if self.scaling else numbers]
        parts += [raw[:, [at]] == np.arange(len(self.categories[at])) for at in self.text_columns]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def scaled_targets(self, targets: Array) -> Array:
        return self.target_scaling.apply(targets) if self.target_scaling else targets

    def raw_outputs(self, outputs: Array) -> Array:
        return self.target_scaling.undo(outputs) if self.target_scaling else outputs

    def read_rows(self, rows: Sequence[Sequence[object]], marks: Collection[str] = ()) -> Array:
        """The raw matrix of cells that are numbers, booleans, text or None."""
        raw = np.empty((len(rows), len(self.categories)), np.float32)
        for index, row in enumerate(rows):
            if len(row) != len(self.categories):
                raise meshd.InputError(
                    f"row {index + 1} has {len(row)} cells, and needs {len(self.categories)}"
                )
            for at, cell in enumerate(row):
                try:
                    raw[index, at] = self._read_cell(cell, self.categories[at], marks)
                except ValueError as error:
                    raise meshd.InputError(
                        f"row {index + 1}, column {at + 1}: {listed([cell])} {error}"
                    ) from None
        return raw

    def _read_cell(self, cell: object, categories: list[str], marks: Collection[str]) -> float:
        word = " ".join(str(cell).split())
        for spelling in (
            () if cell is None else (str(cell), word, unicodedata.normalize("NFC", word))
        ):
            if spelling in categories:
                return categories.index(spelling)
        if cell is None or cell != cell or not word or _is_a_mark(word, marks):
            if self.fills is None:
                raise ValueError("is missing, and the model was trained without missing=fill")
            return math.nan
        if categories:
            raise ValueError(f"is none of the categories {listed(categories)}")
        with suppress(ValueError):
            value = truth(word)
            if abs(value := float(word) if value is None else value) <= MAX_FLOAT32:
                return value
        raise ValueError("is no finite float32 number")


def _is_a_mark(word: str, marks: Collection[str]) -> bool:
    """As in training, a number counts by its value, so -999.0 is the mark -999."""
    if (value := number(word, ".")) is None:
        return word in marks
    numbers = (number(mark, ".") for mark in marks)
    return np.float32(value) in [np.float32(it) for it in numbers if it is not None]
