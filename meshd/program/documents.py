"""Reading the small files that people write: manifests and settings."""

import datetime
import io
import json
import re
import stat
import tomllib
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshd.errors import InputError

MAX_DOCUMENT_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,256}+"|'[^'\n]{0,256}+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{4 * MAX_DEPTH}}}")
_LOOKALIKE = re.compile("[\u00a0\u200b\u2018\u2019\u201c\u201d\u202f\u2212]")


_YAML_1_2: list[tuple[str, Callable[[str], object]]] = [
    (r"null|Null|NULL|~|", lambda text: None),
    (r"true|True|TRUE|false|False|FALSE", lambda text: text[0] in "tT"),
    (r"[-+]?[0-9]+", int),
    (r"0o[0-7]+|0x[0-9a-fA-F]+", lambda text: int(text, 0)),
    (r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
]

ReadFloat = Callable[[str], object]


@dataclass(frozen=True)
class Unquoted:
    """A value as it was typed. Whether `1.10` is a number or text depends on what it is for."""

    text: str
    value: Any = field(compare=False)  # by its format's own rules
    is_yaml: bool = False

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of_float(cls, text: str) -> "Unquoted":
        return cls(text, float(text))


def read_document(path: Path, read_float: ReadFloat = float) -> dict[str, Any]:
    """A TOML, JSON or YAML file's table, as plain values. YAML's may be `Unquoted`."""
    if (parse := _PARSERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: the name must end in .toml, .json, .yaml or .yml")
    text = ""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(data) > MAX_DOCUMENT_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes")
        # The JSON rule covers UTF-8, -16 and -32, with or without a byte-order mark.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        document = parse(text, read_float)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH}") from None
    except ValueError as error:
        message = f"{path} is not valid {path.suffix[1:].upper()}: {error}{_lookalike(text)}"
        raise InputError(message) from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a table of keys and values")
    return plain(document, str(path))


def _lookalike(text: str) -> str:
    """The end of a message about text that may have been pasted from a page or a document."""
    if not (found := _LOOKALIKE.search(text)):
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f". Line {line} has a {unicodedata.name(found[0]).lower()}, which may be the cause"


def _check_tables(entries: Iterable[tuple[str, bool]]) -> None:
    """Each entry is a key, and whether it holds a table. Only a key's last value is kept, which
    would lose the settings of an earlier table without a word."""
    tables = set()
    for key, is_table in entries:
        if key in tables:
            raise ValueError(f"the table {key[:80]!r} is given twice; join the two")
        if is_table:
            tables.add(key)


def _json_table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _check_tables((key, isinstance(value, dict)) for key, value in pairs)
    return dict(pairs)


def _json(text: str, read_float: ReadFloat) -> object:
    return json.loads(text, parse_float=read_float, object_pairs_hook=_json_table)


def parse_toml(text: str, read_float: ReadFloat = float) -> dict[str, Any]:
    if _DEEP_KEY.search(text):  # tomllib takes quadratic time and memory in a key's parts
        raise RecursionError
    return tomllib.loads(text, parse_float=read_float)


def _yaml_scalar(text: str) -> Unquoted:
    read = next((read for form, read in _YAML_1_2 if re.fullmatch(form, text)), str)
    return Unquoted(text, read(text), is_yaml=True)


def _yaml(text: str, read_float: ReadFloat) -> object:
    import yaml

    class Loader(yaml.SafeLoader):
        """PyYAML follows YAML 1.1, in which `no` is false, 032 is 26 and 12:30 is 750."""

        def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> Any:
            if kind is yaml.ScalarNode and implicit[0] and value != "<<":
                return "unquoted"
            return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

        def fetch_more_tokens(self) -> None:
            if self.flow_level > MAX_DEPTH:  # the scanner takes quadratic time in open brackets
                raise RecursionError
            super().fetch_more_tokens()

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            _check_tables(
                (key.value, isinstance(value, yaml.MappingNode))
                for key, value in node.value
                if isinstance(key, yaml.ScalarNode) and key.value != "<<"
            )
            return node

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            super().flatten_mapping(node)
            if len(node.value) > MAX_VALUES:  # some versions let merge keys multiply without end
                raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values")

    Loader.add_constructor("unquoted", lambda _, node: _yaml_scalar(node.value))
    try:
        document = yaml.load(text, Loader)
    except (yaml.YAMLError, AttributeError, LookupError, OverflowError, TypeError) as error:
        # PyYAML lets the last four out when a value does not suit its tag.
        raise ValueError(" ".join(str(error).split())) from None
    is_empty = document is None or (isinstance(document, Unquoted) and document.value is None)
    return {} if is_empty else document


_PARSERS: dict[str, Callable[[str, ReadFloat], object]] = {
    ".toml": parse_toml,
    ".json": _json,
    ".yaml": _yaml,
    ".yml": _yaml,
}


def plain(table: dict[str, Any], source: str) -> dict[str, Any]:
    """A copy with only what every format that we store or send can carry. Dates become text."""
    values = 0

    def copy(value: object, key: str, depth: int) -> Any:
        nonlocal values
        values += 1
        if depth > MAX_DEPTH:
            raise InputError(f"{source} is nested deeper than the limit of {MAX_DEPTH}")
        if values > MAX_VALUES:
            raise InputError(f"{source} has more than the limit of {MAX_VALUES:,} values")
        match value:
            case dict():
                return {
                    copy(str(k), key, depth): copy(v, f"{key}.{k}".lstrip("."), depth + 1)
                    for k, v in value.items()
                }
            case list() | tuple():
                return [copy(item, key, depth + 1) for item in value]
            case datetime.date() | datetime.time():
                return value.isoformat()
            case int() if not -(2**63) <= value < 2**64:
                raise InputError(f"{source}: {key!r} does not fit 64 bits")
            case str() if value.encode(errors="replace").decode() != value:
                raise InputError(f"{source}: {key!r} is not valid Unicode")
            case Unquoted(text, int() | str() as inner, is_yaml):  # it may be used as text
                return Unquoted(copy(text, key, depth), inner, is_yaml)
            case Unquoted(text, inner, is_yaml):
                return Unquoted(text, copy(inner, key, depth), is_yaml)
            case None | int() | float() | str():
                return value
        raise InputError(f"{source}: {key!r} has a value of type {type(value).__name__}")

    result: dict[str, Any] = copy(table, "", 0)
    return result
