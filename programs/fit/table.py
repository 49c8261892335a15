"""CSV files as people save them. Rows are numbered as a spreadsheet shows them."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import meshd
from meshd.programs.kit.files import check_file_size, decoded

from .columns import key

MAX_FILE_BYTES = 2**28
HEADER_WITHIN_ROWS = 50  # that are not empty
DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]


def _text(path: Path) -> str:
    check_file_size(path, MAX_FILE_BYTES, "use .npz")
    text = decoded(path.read_bytes())
    if "\0" in text:
        raise meshd.InputError("it is not text: save it as CSV, or as .npz")
    return text.rstrip("\x1a")


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    lines = (line[0] for line in re.finditer(r"[^\r\n]+(?:\r*\n|\r)?|\r*\n|\r", text))
    row = 0
    try:
        for row, cells in enumerate(
            csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
        ):
            if any(map(str.strip, cells)):
                yield row, cells
    except csv.Error as error:
        raise meshd.InputError(f"row {row + 1}: {error}; is a quote left open?") from None


def _header(text: str, target: Sequence[str]) -> tuple[str, Row]:
    """The first of the widest rows that name a target, and its delimiter. Titles are narrower."""
    wanted = set(map(key, target))
    candidates: list[tuple[str, Row]] = []
    for delimiter in DELIMITERS:
        with suppress(meshd.InputError):  # another delimiter may make sense of the quotes
            for row in islice(_rows(text, delimiter), HEADER_WITHIN_ROWS):
                candidates.append((delimiter, row))
    if not candidates:
        raise meshd.InputError("it is empty, or is no table")

    def merit(candidate: tuple[str, Row]) -> tuple[bool, int, int]:
        names = [name for name in map(key, candidate[1][1]) if name]
        words = sum(any(map(str.isalpha, name)) for name in names)
        named = not wanted.isdisjoint(names)
        return named, len(names) if named else words, -candidate[1][0]

    return max(candidates, key=merit)


class Table:
    def __init__(self, path: Path, target: Sequence[str]) -> None:
        self._text = _text(path)
        self.delimiter, (self._header_row, cells) = _header(self._text, target)
        self.names = [cell.strip() for cell in cells]
        while not self.names[-1]:
            self.names.pop()
        # A first column without a name holds the row labels of pandas or R.
        self._nameless = [at for at, name in enumerate(self.names) if at and not name]

    def rows(self) -> Iterator[Row]:
        """Those below the header, each with a cell for every name."""
        width = len(self.names)
        for row, cells in _rows(self._text, self.delimiter):
            if row <= self._header_row:
                continue
            cells += [""] * (width - len(cells))
            for at in (*self._nameless, *range(width, len(cells))):
                if cells[at].strip():
                    raise meshd.InputError(
                        f"row {row}, column {at + 1} has {cells[at][:40]!r}, but no name in the "
                        f"header (row {self._header_row}): name it, or quote a cell that holds "
                        f"{self.delimiter!r}"
                    )
            yield row, cells

    def marked_cells(self, columns: list[int]) -> Iterator[tuple[int, str]]:
        """Those that may tell the decimal mark."""
        if self.delimiter != "," or '"' in self._text:  # otherwise no cell can hold a comma
            for row, cells in self.rows():
                yield from ((row, c) for at in columns if "." in (c := cells[at]) or "," in c)
