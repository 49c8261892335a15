"""What every kind of table comes down to, and how its columns are named."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import meshd
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed, there_are

MAX_CELLS = 2**27
MAX_COLUMNS = 2**16
MAX_WORD_LENGTH = 200


@dataclass(frozen=True)
class Columns:
    input_names: list[str]
    inputs: Array  # float32, with a row for each sample
    target_names: list[str]
    targets: Array  # likewise: float64, which keeps long class numbers apart, or a column of words


def key(name: str) -> str:
    """A name without what varies between two savings of one table."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def choose(
    names: Sequence[str], target: Sequence[str], ignore: Sequence[str]
) -> tuple[list[int], list[int]]:
    """The positions of the inputs and of the targets. A column with no name is neither."""
    if not target:
        raise meshd.InputError(f"add --set target=COLUMN, with one of {listed(names)}")
    keys = [key(name) for name in names]
    for name in (*target, *ignore):
        if not key(name) or key(name) not in keys:
            raise meshd.InputError(f"no column is named {name!r}; {there_are(names)}")
    for name, count in Counter(keys).items():
        if name and count > 1 and name not in map(key, ignore):
            raise meshd.InputError(f"{count} columns are named {name!r}: rename all but one")
    taken = {"", *map(key, target), *map(key, ignore)}
    if not (inputs := [at for at, name in enumerate(keys) if name not in taken]):
        raise meshd.InputError("it has no column to learn from, apart from the target")
    return inputs, [keys.index(key(name)) for name in target]


def check_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise meshd.InputError(
            f"it is over the limit of {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        )
