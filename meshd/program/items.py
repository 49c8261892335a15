"""A job's items as users name them: a count, a set of integers, or a file of JSON lines."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from meshd.errors import InputError
from meshd.text import name_bytes
from meshd.values import to_wire

ENDLESS = 2**64 - 1  # where a set such as `5-` ends
MAX_ITEM_BYTES = 1 << 20
MAX_RANGES = 4096

Ranges = tuple[tuple[int, int], ...]  # each a start and an end, in order and apart

_SET = re.compile(r"(?:0x[0-9a-f]{1,16}+|[\d\s,-])*", re.IGNORECASE)
_NUMBER = r"\s*(0x[0-9a-f]{1,16}|[0-9]{1,20})\s*"
_PART = re.compile(rf"{_NUMBER}(?:(-)(?:{_NUMBER}|\s*))?", re.IGNORECASE)
_FORMS = "a count such as 1000, a set such as 0-10,20,30-40, or a .jsonl file"


def names_a_file(items: int | str) -> bool:
    return isinstance(items, str) and not _SET.fullmatch(items[:200])


def parse_set(items: int | str) -> Ranges:
    """A count, or a list with commas of `a`, `a-b` (without b) and `a-`."""
    parts, ranges = str(items).split(","), []
    if len(parts) > MAX_RANGES:
        raise InputError(f"a set has at most {MAX_RANGES} parts; use a .jsonl file")
    if len(parts) > 1 and any(re.fullmatch(r"0\d\d", part) for part in parts[1:]):
        raise InputError(f"write the count {str(items)[:80]} without commas: they make it a set")
    for part in parts:
        if not (found := _PART.fullmatch(part)):
            raise InputError(f"the items must be {_FORMS}, not {str(items)[:80]!r}")
        start = _number(found[1])
        if found[2]:
            end = _number(found[3]) if found[3] else ENDLESS
        else:
            start, end = (0, start) if len(parts) == 1 else (start, start + 1)
        if not start <= end <= ENDLESS:
            raise InputError(f"the items {part.strip()} must run upwards, and fit in 64 bits")
        ranges.append((start, end))
    return _merged(ranges)


def is_endless(ranges: Ranges | None) -> bool:
    return any(end == ENDLESS for _, end in (ranges or ())[-1:])


def _number(text: str) -> int:
    return int(text, 16 if text[:2].lower() == "0x" else 10)


def _merged(ranges: list[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif start < end:
            merged.append((start, end))
    return tuple(merged)


def read_item_file(path: Path) -> Iterator[bytes]:
    """Each item as compact JSON. Blank lines are passed over."""
    try:
        with path.open("rb") as file:
            # The JSON rule covers UTF-8, -16 and -32, with or without a byte-order mark.
            encoding = json.detect_encoding(file.peek(4)[:4])
            with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
                lines = iter(lambda: text.readline(8 * MAX_ITEM_BYTES), "")
                yield from read_item_lines(lines, str(path))
    except FileNotFoundError:
        raise InputError(f"there is no file {path}; the items must be {_FORMS}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not text; save it as UTF-8") from None


def read_item_lines(lines: Iterable[str], source: str) -> Iterator[bytes]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip().removeprefix("\ufeff")):  # files may have been joined
            continue
        try:
            yield _compact(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{source}, line {number}, column {error.colno}: {error.msg}. Each line must be "
                f"one JSON value, with text in double quotes, and this is: {line[:80]}"
            ) from None
        except UnicodeError:
            raise InputError(f"{source}, line {number}: it is not UTF-8; save it as that") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}, line {number}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)[:80]!r} is given twice")
    return table


_decode = json.JSONDecoder(object_pairs_hook=_without_repeats).decode
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _compact(line: str) -> bytes:
    if len(line) <= 4 * MAX_ITEM_BYTES:
        to_wire(item := _decode(line))  # which refuses what is nested too deeply
        if len(data := _encode(item).encode()) <= MAX_ITEM_BYTES:
            return data
    raise ValueError(f"an item may have at most {name_bytes(MAX_ITEM_BYTES)}")
