"""What every kind of table comes down to, and how its columns are named."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

import meshd
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed, there_are

from .cells import number
from .settings import Settings

MAX_CELLS = 2**27
MAX_COLUMNS = 2**16
FEW = 20  # so few different values say little about a column's kind

# What pandas and R call a column of row labels, once they have read it and saved it again.
_ROW_LABELS = re.compile(r"unnamed: 0(\.\d+)*|\.\.\.1|row\.?names")
_QUOTE = "A name that looks like a number keeps its spelling in a quoted list: '[\"{}\"]'"


@dataclass(frozen=True)
class Words:
    """A column of text."""

    spellings: list[str]  # each once, sorted
    positions: Array  # each row's place among them, or -1 if its cell is missing

    @classmethod
    def of(cls, cells: Sequence[str], missing_marks: Collection[str]) -> "Words":
        spellings = sorted(set(cells).difference(missing_marks))
        position = {spelling: at for at, spelling in enumerate(spellings)}
        return cls(spellings, np.array([position.get(cell, -1) for cell in cells], np.int32))

    def take(self, rows: Array) -> "Words":
        """Without the spellings that only other rows have."""
        used, positions = np.unique(
            np.append(self.positions[rows], np.int64(-1)), return_inverse=True
        )
        return Words([self.spellings[at] for at in used[1:]], positions[:-1] - 1)

    def values(self, of_spellings: Sequence[float]) -> Array:
        """A number for each row, and NaN where the cell is missing."""
        return np.array([*of_spellings, np.nan])[self.positions]

    def counts(self) -> Array:
        return np.bincount(self.positions + 1, minlength=len(self.spellings) + 1)[1:]


@dataclass(frozen=True)
class Columns:
    """The matrices have a row for each sample, NaN for a missing cell, and 0 for any text."""

    input_names: list[str]
    inputs: Array  # float32
    categories: dict[str, Words]  # the inputs that hold text
    target_names: list[str]
    targets: Array  # float64, which keeps long class numbers apart
    target_words: Words | None  # a single target as it is spelled, if the file has spellings
    target_is_text: bool
    describe_missing: Callable[[int, str], str]  # the cell in a row and a named column
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Choice:
    inputs: list[int]
    targets: list[int]
    categories: set[int]  # those that are text whatever they look like
    notes: list[str]
    warnings: list[str]


def key(name: str) -> str:
    """A name without what varies between two savings of one table."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def choose(names: Sequence[str], settings: Settings, models_inputs: Collection[object]) -> Choice:
    """Columns by their positions. One with no name is neither an input nor a target."""
    target, ignore, categories = (
        [key(name) for name in chosen]
        for chosen in (settings.target, settings.ignore, settings.categories)
    )
    if not target:
        raise meshd.InputError(f"add --set target=COLUMN, with one of {listed(names)}")
    keys = [key(name) for name in names]
    twins = {name: _twin(name, keys) for name in settings.numeric_names}
    for name in (*settings.target, *settings.ignore, *settings.categories):
        if not key(name) or key(name) not in keys:
            hint = f". {_QUOTE.format(twins[name])}" if twins.get(name) else ""
            raise meshd.InputError(f"no column is named {name!r}; {there_are(names)}{hint}")
    for name, count in Counter(keys).items():
        if name and count > 1 and name not in ignore:
            raise meshd.InputError(f"{count} columns are named {name!r}: rename all but one")
    if len(target) > 1 and not set(target).isdisjoint(categories):
        raise meshd.InputError("of several targets, none can be in `categories`")

    labels = set() if settings.as_first_release else set(filter(_ROW_LABELS.fullmatch, keys))
    labels = labels.difference(target, ignore, categories, models_inputs)
    taken = {"", *target, *ignore, *labels}
    if not (inputs := [at for at, name in enumerate(keys) if name not in taken]):
        raise meshd.InputError("it has no column to learn from, apart from the target")
    return Choice(
        inputs,
        [keys.index(name) for name in target],
        {keys.index(name) for name in categories},
        [f"left out as row labels: {listed(sorted(labels))}"] if labels else [],
        [
            f"the settings name the column {name!r}, and not {twin!r}. {_QUOTE.format(twin)}"
            for name, twin in twins.items()
            if twin
        ],
    )


def _twin(name: str, keys: list[str]) -> str | None:
    """Another column whose name is the same number."""
    return next((k for k in keys if k != key(name) and number(k, ".") == float(name)), None)


def check_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise meshd.InputError(
            f"it is over the limit of {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        )
