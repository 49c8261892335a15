"""The classes of a target, and each row's position among them."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

import meshd
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed

from .cells import is_amount
from .columns import Columns, Words, key

MAX_CLASSES = 4096

Label = int | float | str

_DIGITS = re.compile(r"-?\d+(?:[.,]\d+)?")


class Classes(NamedTuple):
    labels: list[Label]
    positions: Array
    warnings: list[str]


def classify(columns: Columns, known: list[Label], *, by_value: bool) -> Classes:
    """A table may lack some classes that the model knows. `by_value` takes 1.10 for 1.1."""
    words = columns.target_words
    if words and columns.target_is_text:
        readings = [_by_words(words)]
    elif words and not by_value:
        readings = _by_codes(words, columns.targets[:, 0])
    else:
        readings = [_by_values(columns.targets[:, 0], [])]

    for labels, positions, warnings in readings:
        if set(labels) <= set(known):
            return Classes(known, np.array([known.index(it) for it in labels])[positions], warnings)
    classes = readings[0]
    if not 2 <= len(classes.labels) <= MAX_CLASSES:
        raise meshd.InputError(
            f"`target` must hold 2 to {MAX_CLASSES:,} classes, and has {len(classes.labels):,}: "
            f"{listed(classes.labels)}. To predict a quantity, use numbers and loss=mse"
        )
    if known:
        classes.warnings.append(
            f"the model was trained on the classes {listed(known)}; the table has others, and "
            f"the outputs now stand for {listed(classes.labels)}"
        )
    return classes


def nearly_alike(spellings: list[str]) -> list[str]:
    """Those that differ only in case, in Unicode's form, or by a full stop at the end."""
    keys = [key(spelling).rstrip(".") for spelling in spellings]
    counts = Counter(keys)
    return [spelling for spelling, it in zip(spellings, keys, strict=True) if counts[it] > 1]


def _by_words(words: Words) -> Classes:
    warnings = []
    if alike := nearly_alike(words.spellings):
        warnings.append(f"these classes are spelled nearly alike, and kept apart: {listed(alike)}")
    numbers = sum(bool(_DIGITS.fullmatch(spelling)) for spelling in words.spellings)
    if 0 < numbers < len(words.spellings):
        warnings.append(
            f"the target's classes mix numbers and words: {listed(words.spellings)}. If a word "
            "stands for no value, add it to `missing_marks`"
        )
    elif not numbers and len(words.spellings) > 2 and all(map(is_amount, words.spellings)):
        warnings.append(
            f"the target is read as classes: {listed(words.spellings)}. To predict a quantity, "
            "write it as plain numbers"
        )
    return Classes([*words.spellings], words.positions, warnings)


def _by_values(values: Array, warnings: list[str]) -> Classes:
    distinct, positions = np.unique(values, return_inverse=True)
    return Classes([_label(value) for value in distinct.tolist()], positions, warnings)


def _by_codes(words: Words, values: Array) -> list[Classes]:
    """The readings of a column of numbers, with the likeliest first."""
    of_spellings = np.empty(len(words.spellings))
    of_spellings[words.positions] = values
    pairs = list(zip(of_spellings.tolist(), words.spellings, strict=True))
    by_value = defaultdict(list)
    for value, spelling in pairs:
        by_value[value].append(spelling)
    alike = [spelling for group in by_value.values() if len(group) > 1 for spelling in group]

    order = sorted(range(len(pairs)), key=pairs.__getitem__)
    codes = Classes([pairs[at][1] for at in order], np.argsort(order)[words.positions], [])
    if not any(_is_code(spelling, value) for value, spelling in pairs):
        merged = (
            f"classes that are the same number are taken as one: {listed(alike)}. To keep them "
            "apart, name the target in `categories`"
        )
        return [_by_values(values, [merged] if alike else []), codes]
    if not alike:
        return [codes, _by_values(values, [])]
    codes.warnings.append(f"these classes are equal as numbers, and kept apart: {listed(alike)}")
    return [codes]


def _is_code(spelling: str, value: float) -> bool:
    """Whether its number lacks some of its digits, as with 1.10 and 007. 2.0 is just 2."""
    if not _DIGITS.fullmatch(spelling):
        return False
    plain = np.format_float_positional(value, trim="-")
    digits = re.sub(r"\D", "", spelling)
    return re.sub(r"\D", "", plain) not in (digits, re.sub(r"[.,]0+$|\D", "", spelling))


def _label(value: float) -> Label:
    return int(value) if value.is_integer() else value
