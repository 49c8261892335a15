"""What each column of a CSV file holds: numbers, True and False, or text.

A column goes by most of its cells, so a slip among numbers is refused and makes no category.
"""

import math
import re
from array import array
from collections.abc import Collection
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.weights import Array

from .cells import decimal_mark, is_amount, number, plain_numbers, truth
from .columns import FEW, Columns, Words, check_size, choose, key
from .settings import Settings
from .table import Table

MAX_WORD_LENGTH = 200

_NAMELESS = re.compile(r"unnamed: \d+")  # as pandas saves a spreadsheet's empty column


def read_csv(path: Path, settings: Settings, models_inputs: Collection[object]) -> Columns:
    table = Table(path, settings.target)
    choice = choose(table.names, settings, models_inputs)
    chosen, names = choice.inputs + choice.targets, [key(name) for name in table.names]
    telling = table.marked_cells([at for at in chosen if at not in choice.categories])
    reader = _Reader(table, settings, settings.decimal or decimal_mark(telling, table.delimiter))

    target = choice.targets[0] if len(choice.targets) == 1 else None
    together = chosen if target is None else choice.inputs
    values, with_text, target_words = reader.scan(together, target)
    place = {at: position for position, at in enumerate(together)}
    categories = {}
    for at, words in reader.words(sorted((with_text | choice.categories) & place.keys())).items():
        numbers = None if at in choice.categories else reader.numbers(at, words)
        if numbers is None and at in choice.targets:
            numbers = reader.all_numbers(at, words)
        if numbers is None:
            categories[names[at]], numbers = words, reader.text(at, words)
        values[:, place[at]] = numbers

    targets, is_text = values[:, len(choice.inputs) :].astype(np.float64), False
    if target is not None and target_words:
        is_text = target in choice.categories or not reader.is_numeric_target(target_words)
        targets = (reader.text if is_text else reader.all_numbers)(target, target_words)[:, None]
    inputs = [
        at
        for at in choice.inputs
        if not (_NAMELESS.fullmatch(names[at]) and np.isnan(values[:, place[at]]).all())
    ] or choice.inputs
    return Columns(
        [names[at] for at in inputs],
        values if inputs == together else values.take([place[at] for at in inputs], 1),
        categories,
        [names[at] for at in choice.targets],
        targets,
        target_words,
        is_text,
        lambda row, name: reader.describe_missing(row, names.index(name)),
        choice.notes,
        choice.warnings,
    )


class _Reader:
    def __init__(self, table: Table, settings: Settings, mark: str) -> None:
        self._table, self._mark = table, mark
        self._as_first_release = settings.as_first_release
        self._missing_marks = {"", *map(_tidy, settings.missing_marks)}
        self._missing_numbers = {number(word, mark) for word in self._missing_marks} - {None}

    def scan(self, columns: list[int], spelled: int | None) -> tuple[Array, set[int], Words | None]:
        """The numbers in `columns`, those of them that have other text, and `spelled` as text."""

        @lru_cache(maxsize=4096)
        def read(cell: str) -> float | None:
            return math.nan if _tidy(cell) in self._missing_marks else number(cell, self._mark)

        values, with_text, spellings, rows = array("f"), set[int](), list[str](), 0
        for rows, (_, cells) in enumerate(self._table.rows(), 1):
            check_size(rows, len(cells))
            if numbers := plain_numbers([cells[at] for at in columns], self._mark):
                values.extend(numbers)
            else:
                found = [None if at in with_text else read(cells[at]) for at in columns]
                with_text.update(at for at, x in zip(columns, found, strict=True) if x is None)
                values.extend([math.nan if x is None else x for x in found])
            if spelled is not None:
                spellings.append(_tidy(cells[spelled]))
        if not rows:
            raise meshd.InputError("it has no rows below its header")
        matrix = np.frombuffer(values, np.float32).reshape(rows, -1)
        for value in self._missing_numbers:
            matrix[matrix == np.float32(value)] = np.nan
        return matrix, with_text, None if spelled is None else self._words(spellings)

    def words(self, columns: list[int]) -> dict[int, Words]:
        found: dict[int, list[str]] = {at: [] for at in columns}
        tidy = lru_cache(maxsize=2**16)(_tidy)  # so that equal cells share their memory
        for _, cells in self._table.rows() if columns else ():
            for at, spellings in found.items():
                spellings.append(tidy(cells[at]))
        return {at: self._words(spellings) for at, spellings in found.items()}

    def _words(self, cells: list[str]) -> Words:
        marks = self._missing_marks
        if self._missing_numbers:
            marks = marks | {
                c for c in set(cells) if number(c, self._mark) in self._missing_numbers
            }
        return Words.of(cells, marks)

    def numbers(self, column: int, words: Words) -> Array | None:
        """None if the column holds text."""
        truths = [truth(word) for word in words.spellings]
        if 2 * words.counts()[[x is not None for x in truths]].sum() > words.counts().sum():
            bits = {"0": 0.0, "1": 1.0}
            values = [bits.get(word, x) for word, x in zip(words.spellings, truths, strict=True)]
            return self._checked(column, words, values, "is neither True nor False")
        # A few amounts that recur, as "2 door" and "4 door" do, make sound categories.
        recur = len(words.spellings) <= min(FEW, words.counts().sum() / 4)
        if recur and all(number(word, self._mark) is None for word in words.spellings):
            return None
        if _mostly(words, [is_amount(word) for word in words.spellings]):
            return self.all_numbers(column, words)
        return None

    def is_numeric_target(self, words: Words) -> bool:
        are_numbers = [number(word, self._mark) is not None for word in words.spellings]
        if self._as_first_release:
            return bool(2 * words.counts()[are_numbers].sum() > len(words.positions))
        return _mostly(words, are_numbers)

    def all_numbers(self, column: int, words: Words) -> Array:
        values = [number(word, self._mark) for word in words.spellings]
        fault = f"is no finite float32 number with {self._mark!r} for decimals"
        return self._checked(column, words, values, fault)

    def text(self, column: int, words: Words) -> Array:
        values = [0.0 if len(word) <= MAX_WORD_LENGTH else None for word in words.spellings]
        remedy = "Shorten it, or name the column in `ignore`"
        return self._checked(
            column, words, values, f"has over {MAX_WORD_LENGTH} characters", remedy
        )

    def _checked(
        self, column: int, words: Words, values: list[float | None], fault: str,
        remedy: str = "Correct it, add it to `missing_marks`, or name the column in `ignore` or "
        "in `categories`",
    ) -> Array:  # fmt: skip
        """`values` has None for a spelling that has the fault."""
        if bad := [at for at, value in enumerate(values) if value is None]:
            where, cell = self._find(int(np.isin(words.positions, bad).argmax()), column)
            raise meshd.InputError(f"{where}: {cell!r} {fault}. {remedy}")
        return words.values([value for value in values if value is not None])

    def describe_missing(self, sample: int, column: int) -> str:
        where, cell = self._find(sample, column)
        if not cell:
            return f"{where}: the cell is empty"
        return f"{where}: {cell!r} marks a missing value (see `missing_marks`)"

    def _find(self, sample: int, column: int) -> tuple[str, str]:
        row, cells = next(islice(self._table.rows(), sample, None))
        return f"row {row}, column {self._table.names[column][:60]!r}", cells[column].strip()[:40]


def _tidy(cell: str) -> str:
    return " ".join(cell.split())


def _mostly(words: Words, chosen: list[bool]) -> bool:
    """By cells, or by spellings: one word may stand for many values that were never measured."""
    counts = words.counts()
    return bool(2 * counts[chosen].sum() >= counts.sum() or 2 * sum(chosen) > len(chosen))
