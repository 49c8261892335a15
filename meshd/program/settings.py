"""Settings: the manifest's `[config]`, overridden by a file, then by single assignments."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from meshd.errors import InputError
from meshd.program.documents import parse_toml, plain, read_document
from meshd.program.manifest import Manifest
from meshd.text import suggest

Table = dict[str, Any]

_NUMBER = re.compile(r"[-+]?(\d{1,18}(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


class UnfitSetting(InputError):
    """The manifest has no such setting, or has it in another shape."""


def resolve(
    manifest: Manifest, config: str | Table | None, assignments: list[str] | Table, cwd: Path
) -> tuple[Table, tuple[str, ...]]:
    """The settings, and the dotted keys that the user set."""
    settings = copy.deepcopy(manifest.defaults)
    given: list[str] = []
    if isinstance(config, str):
        given += _override(settings, read_document(cwd / config), config)
    elif config is not None:
        given += _override(settings, plain(config, "config"), "config")
    pairs = assignments.items() if isinstance(assignments, dict) else map(_parse, assignments)
    for key, value in pairs:
        for part in reversed(key.split(".")):
            value = {part: value}
        given += _override(settings, plain(value, "--set"), "--set")

    if type(settings["seed"]) is not int or settings["seed"] < 0:
        raise InputError(f"`seed` must be a whole number from 0 up, not {settings['seed']!r}")
    for key in manifest.paths:
        _resolve_path(settings, key, cwd if key in given else None)
    return settings, tuple(dict.fromkeys(given))


def _parse(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, not {assignment[:80]!r}")
    try:
        (value,) = parse_toml(f"value = {text}").values()
    except (ValueError, RecursionError):
        value = text
    return key.strip(), value


def _override(settings: Table, changes: Table, source: str, prefix: str = "") -> Iterator[str]:
    for key, value in changes.items():
        dotted = prefix + key
        if key not in settings:
            known = (prefix + other for other in settings)
            raise UnfitSetting(f"{source}: no setting {dotted[:80]!r}; {suggest(dotted, known)}")
        if isinstance(settings[key], dict) != isinstance(value, dict):
            shape = "a table of settings" if isinstance(settings[key], dict) else "a single setting"
            raise UnfitSetting(f"{source}: {dotted!r} is {shape}")
        if isinstance(value, dict):
            yield from _override(settings[key], value, source, f"{dotted}.")
        else:
            settings[key] = (
                _number_if_meant(value) if type(settings[key]) in (int, float) else value
            )
            yield dotted


def _number_if_meant(value: object) -> object:
    """For a setting whose default is a number: "0.5" in quotes, or `.5`, which TOML lacks."""
    if isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return value


def _resolve_path(settings: Table, dotted: str, cwd: Path | None) -> None:
    """Make a path that the user gave absolute. A default stays relative to `ctx.folder`."""
    if dotted not in (leaves := flatten(settings)):
        raise InputError(f"program.toml: `paths` names {dotted!r}, which `[config]` lacks")
    if not isinstance(path := leaves[dotted], str) or "\0" in path:
        raise InputError(f"the setting {dotted!r} must be a path, not {path!r}")
    if path and cwd is not None:
        *tables, key = dotted.split(".")
        for table in tables:
            settings = settings[table]
        settings[key] = os.path.abspath(cwd / os.path.expanduser(path))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Table:
    leaves: Table = {}
    for key, value in settings.items():
        is_table = isinstance(value, Mapping)
        leaves |= flatten(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return leaves


def read_only(settings: Table) -> Mapping[str, Any]:
    return MappingProxyType(
        {key: read_only(v) if isinstance(v, dict) else v for key, v in settings.items()}
    )
