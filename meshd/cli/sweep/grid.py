"""The combinations that `--grid` stands for."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

import xxhash

from meshd.errors import InputError

MAX_COMBINATIONS = 10_000
_MAX_NAME_CHARS = 120
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|(?<!\w)'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Combination:
    values: dict[str, str]  # by key, as the user wrote them

    @property
    def assignments(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items()]

    @property
    def label(self) -> str:
        return " ".join(self.assignments)

    @property
    def folder_name(self) -> str:
        """It does not depend on the order of the keys, so a sweep can be given in another."""
        name = ",".join(
            f"{quote(key, '')}={quote(value, '+', errors='surrogateescape')}"
            for key, value in sorted(self.values.items())
        )
        if len(name) <= _MAX_NAME_CHARS:
            return name
        return f"{name[: _MAX_NAME_CHARS - 17]}-{xxhash.xxh3_64_hexdigest(name.encode())}"


def combinations_of(grid: Sequence[str], fixed: Sequence[str]) -> list[Combination]:
    """`fixed` has the settings of `--set`."""
    axes: dict[str, list[str]] = {}
    for text in grid:
        key, equals, listed = text.partition("=")
        if not (key := key.strip()) or not equals:
            raise InputError(f"--grid takes KEY=A,B,..., such as lr=0.1,0.01, not {text[:80]!r}")
        if key in axes or any(it.partition("=")[0].strip() == key for it in fixed):
            raise InputError(f"the setting {key!r} is given twice; list its values in one --grid")
        axes[key] = values = _split(listed)
        if "" in values:
            raise InputError(f'--grid {text[:80]} has an empty value; for empty text, write ""')
        if len(set(values)) < len(values):
            raise InputError(f"--grid {key} lists {max(values, key=values.count)} twice")
    if (count := math.prod(map(len, axes.values()))) > MAX_COMBINATIONS:
        raise InputError(f"that is {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}")
    rows = itertools.product(*axes.values())
    return [Combination(dict(zip(axes, row, strict=True))) for row in rows]


def _split(listed: str) -> list[str]:
    """At each comma that is outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(listed):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]
