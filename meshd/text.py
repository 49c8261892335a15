"""Wording that messages share. Users' text stays text, wherever it is written."""

import re
from collections.abc import Iterable
from datetime import datetime
from textwrap import indent
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would otherwise obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def as_cell(text: str) -> str:
    """For a CSV file. A spreadsheet would run text that starts like a formula."""
    is_number = re.fullmatch(r"[-+][\d.]+(e[-+]?\d+)?", text, re.IGNORECASE)
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) and not is_number else text


def log_line(time: float, group: str, rank: int | None, text: str) -> str:
    who = group if rank is None else f"{group}[{rank}]"
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S} {who}: {printable(text)}"


def finding_text(finding: dict[str, Any]) -> str:
    faults = "".join(f"\n    {fault}" for fault in finding["faults"]) or " none"
    return (
        f"\n{finding['kind']}, in seed {finding['seed']}:\n{indent(finding['message'], '  ')}\n"
        f"  Faults needed:{faults}\n  Replay: {finding['replay']}"
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or all of them."""
    from difflib import get_close_matches

    known = sorted(known)
    if nearest := get_close_matches(word[:100], known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"there is {', '.join(known[:30])}" if known else "there are none"


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {', '.join(numbers)}"


def name_bytes(count: int) -> str:
    if count < 2**20:
        return f"{count:,} bytes"
    return f"{count:,} bytes ({count / 2**20:,.0f} MiB)"
