"""One setting's value, read by the type of its default."""

import math
from contextlib import suppress
from typing import Any

from meshd.program.documents import Unquoted

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class WrongType(ValueError):
    """Its text says what the setting takes."""


def read_like(default: object, value: Any) -> Any:
    match default:
        case bool():
            return _boolean(value)
        case int() | float():
            return _number(value)
        case str():
            return _text(value)
        case list():
            return _list(default, value)
    return by_format(value)


def by_format(value: Any) -> Any:
    """Where no default gives a type, the rules of TOML, JSON or YAML 1.2 do."""
    match value:
        case Unquoted():
            return by_format(value.value)
        case list():
            return [by_format(item) for item in value]
        case dict():
            return {key: by_format(item) for key, item in value.items()}
    return value


def _boolean(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _BOOLEANS:
        raise WrongType("true or false")
    return _BOOLEANS[word]


def _number(value: object) -> int | float:
    number = by_format(value)
    if isinstance(number, str):
        number = _spelled_number(number)
    overflowed = number in (math.inf, -math.inf) and "inf" not in str(value).lower()
    if isinstance(number, bool) or not isinstance(number, int | float) or overflowed:
        raise WrongType("a number")
    return number


def _spelled_number(text: str) -> int | float | None:
    for read in (int, float):
        with suppress(ValueError):
            return read(text)
    return None


def _text(value: object) -> str:
    if isinstance(value, list | dict):
        raise WrongType("text")
    if by_format(value) is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _list(default: list[Any], value: Any) -> list[Any]:
    """Its items take the type of the default's, if those have one."""
    items = value.value if isinstance(value, Unquoted) else value
    if not isinstance(items, list):
        items = [value] if isinstance(items, dict) else _split(_text(value))
    kinds = {float if type(item) is int else type(item) for item in default}
    try:
        return [read_like(default[0] if len(kinds) == 1 else None, item) for item in items]
    except WrongType as wanted:
        raise WrongType(f"a list, with each item {wanted}") from None


def _split(text: str) -> list[Unquoted]:
    """`a,b`, or `[a, b]`, whose quotes a shell has eaten. With no type to go by, an item is a
    number only if that loses nothing: 1.10 stays text."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    words = filter(None, map(str.strip, text.split(",")))
    numbers = ((word, _spelled_number(word)) for word in words)
    return [
        Unquoted(word, number if repr(number) == word and word[-1].isdigit() else word)
        for word, number in numbers
    ]
