"""Numbers as spreadsheets spell them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Iterable

import meshd

MAX_FLOAT32 = 3.4028234663852886e38
MAX_AMOUNT_LENGTH = 64

_GROUPING = " '\u00a0\u2009\u202f\u2019"  # besides whichever of . and , is not the decimal mark
_SPELLINGS = {
    mark: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{3}})+|\d*)(?:[{mark}]\d*)?"
        r"(?:[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {mark: str.maketrans(mark, ".", other + _GROUPING) for mark, other in (".,", ",.")}
_SIGN = r"[$\u00a2-\u00a5\u20a0-\u20bf%\u2030\u00b0]"  # of a currency, a share or a degree
_BEFORE = rf"[-+\u2212(']?(?:[A-Z]{{0,2}}{_SIGN} ?|[A-Z]{{3}} )?[-+\u2212]?"
_ANY_NUMBER = rf"(?:[.,]?\d[\d.,{_GROUPING}]*(?:[eE][-+]?\d+)?|[iI]nf)"
_AFTER = rf"(?: ?{_SIGN}[CF]?|(?<= )[^\W\d][\w/]{{0,5}}\.?)?[-)]?"
_DATE = r"\d{1,4}([-/.])(?:\d\d?|[A-Za-z]{3})\1\d{1,4}(?:[ T].*)?"
_TIME = r"\d\d?(?::\d\d){1,2}(?: ?[apAP][mM])?"
_AMOUNT = re.compile(f"{_BEFORE}{_ANY_NUMBER}{_AFTER}|{_DATE}|{_TIME}")
_TRUTHS = {"false": 0.0, "true": 1.0}


def truth(cell: str) -> float | None:
    return _TRUTHS.get(cell.strip().lower())


def is_amount(word: str) -> bool:
    """Whether it is a number in any spelling, perhaps with a unit, or a date or a time."""
    return bool(_AMOUNT.fullmatch(word[:MAX_AMOUNT_LENGTH]))


def number(cell: str, mark: str) -> float | None:
    """None unless it is a number that float32 can hold."""
    cell = cell.strip().replace("\u2212", "-")
    if not _SPELLINGS[mark].fullmatch(cell):
        return None
    try:
        value = float(cell.translate(_PLAIN[mark]))
    except ValueError:  # it has no digits
        return None
    return value if abs(value) <= MAX_FLOAT32 else None


def plain_numbers(cells: list[str], mark: str) -> list[float] | None:
    """A quick way for most rows. With None, ask `number` about each cell."""
    joined = "".join(cells)
    if "_" in joined or (mark == "," and "." in joined):
        return None
    try:
        values = list(map(float, cells if mark == "." else [c.replace(",", ".") for c in cells]))
    except ValueError:
        return None
    return values if math.hypot(*values) <= MAX_FLOAT32 else None


def decimal_mark(cells: Iterable[tuple[int, str]], delimiter: str) -> str:
    """From the first cell that has only one reading. `cells` come with their rows' numbers."""
    usual, doubtful = "," if delimiter == ";" else ".", None
    for row, cell in cells:
        marks = [mark for mark in ".," if number(cell, mark) is not None]
        if len(marks) == 1:
            return marks[0]
        if marks and usual not in cell:
            doubtful = doubtful or f"row {row} has {cell.strip()!r}"
    if doubtful:
        raise meshd.InputError(
            f"{doubtful}, which may be a fraction or thousands: name the decimal mark, with "
            "--set decimal=. or --set decimal=,"
        )
    return usual
