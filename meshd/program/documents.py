"""Reading the small files that people write: manifests and settings."""

import datetime
import json
import re
import stat
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from meshd.errors import InputError

MAX_DOCUMENT_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,256}+"|'[^'\n]{0,256}+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{4 * MAX_DEPTH}}}")


def read_document(path: Path) -> dict[str, Any]:
    """A TOML, JSON or YAML file's table, as plain values."""
    if (parse := _PARSERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: the name must end in .toml, .json, .yaml or .yml")
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(data) > MAX_DOCUMENT_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes")
        # The JSON rule covers UTF-8, -16 and -32, with or without a byte-order mark.
        document = parse(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a table of keys and values")
    return plain(document, str(path))


def parse_toml(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):  # tomllib takes quadratic time and memory in a key's parts
        raise RecursionError
    return tomllib.loads(text)


def _yaml(text: str) -> object:
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads 1e-3 as a number, as YAML 1.2, TOML and JSON do. PyYAML makes it a string."""

        def fetch_more_tokens(self) -> None:
            if self.flow_level > MAX_DEPTH:  # the scanner takes quadratic time in open brackets
                raise RecursionError
            super().fetch_more_tokens()

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            super().flatten_mapping(node)
            if len(node.value) > MAX_VALUES:  # some versions let merge keys multiply without end
                raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values")

    exponent = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    try:
        document = yaml.load(text, Loader)
    except (yaml.YAMLError, AttributeError, LookupError, OverflowError, TypeError) as error:
        # PyYAML lets the last four out when a value does not suit its tag.
        raise ValueError(" ".join(str(error).split())) from None
    return {} if document is None else document


_PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": parse_toml,
    ".json": json.loads,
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
            case None | int() | float() | str():
                return value
        raise InputError(f"{source}: {key!r} has a value of type {type(value).__name__}")

    result: dict[str, Any] = copy(table, "", 0)
    return result
