"""Settings: the manifest's `[config]`, overridden by a file, then by single assignments."""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from meshd.errors import InputError
from meshd.program.documents import Unquoted, parse_toml, plain, read_document
from meshd.program.manifest import Manifest
from meshd.program.resumed_settings import ResumedSettings
from meshd.program.setting_values import WrongType, by_format, read_like
from meshd.text import suggest

Table = dict[str, Any]


class UnfitSetting(InputError):
    """The manifest has no such setting, or has it with another type."""


def resolve(
    manifest: Manifest, config: str | Table | None, assignments: list[str] | Table, cwd: Path,
    resumed: ResumedSettings | None = None, *, shipped: bool = False,
) -> tuple[Table, tuple[str, ...]]:  # fmt: skip
    """The settings, and the dotted keys that the user set."""
    settings = copy.deepcopy(manifest.defaults)
    given: dict[str, tuple[str, Any]] = {}  # each with its source
    for source, changes in _changes(settings, config, assignments, cwd):
        given |= {key: (source, value) for key, value in _leaves(settings, changes, source)}
    for key, (source, value) in given.items():
        table, last = _place_of(settings, key)
        if resumed and resumed.explains(key, table[last], value):
            default = table[last]
            if shipped and default == "auto" and type(resumed.values[key]) in (int, float):
                default = 0  # the program reads a number here, so 0.1 and "0.1" are the same
            table[last] = resumed.keep(key, default, value, splits_lists=shipped)
            continue
        try:
            table[last] = plain({key: read_like(table[last], value)}, source)[key]
        except WrongType as wanted:
            raise UnfitSetting(
                f"{source}: the setting {key!r} cannot be {str(by_format(value))[:80]!r}: it takes "
                f"{wanted}, like its default {json.dumps(table[last])[:80]}"
            ) from None

    if type(settings["seed"]) is not int or settings["seed"] < 0:
        raise InputError(f"`seed` must be a whole number from 0 up, not {settings['seed']!r}")
    for key in manifest.paths:
        _resolve_path(settings, key, cwd if key in given else None)
    if resumed and shipped:  # it sees from what it lacks that an older meshd began the run
        for key in flatten(settings).keys() - resumed.values.keys() - given.keys():
            table, last = _place_of(settings, key)
            del table[last]
    return settings, tuple(given)


def _changes(
    defaults: Table, config: str | Table | None, assignments: list[str] | Table, cwd: Path
) -> Iterator[tuple[str, Table]]:
    """Each with its source. Later ones override earlier ones."""
    if isinstance(config, str):
        yield config, read_document(cwd / config, Unquoted.of_float)
    elif config is not None:
        yield "config", plain(config, "config")
    pairs = assignments.items() if isinstance(assignments, dict) else map(_parse, assignments)
    for key, value in pairs:
        for part in reversed(_path_to(defaults, key) or key.split(".")):
            value = {part: value}
        yield "--set", plain(value, "--set")


def _parse(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, not {assignment[:80]!r}")
    try:
        (value,) = parse_toml(f"value = {text}", Unquoted.of_float).values()
    except (ValueError, RecursionError):
        value = text
    is_quoted = isinstance(value, str) and text.rstrip().endswith(("'", '"'))
    return key.strip(), value if is_quoted else Unquoted(text, value)


def _leaves(
    defaults: Table, changes: Table, source: str, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for key, value in changes.items():
        dotted = prefix + key
        if key not in defaults:
            known = (prefix + other for other in defaults)
            raise UnfitSetting(f"{source}: no setting {dotted[:80]!r}; {suggest(dotted, known)}")
        if isinstance(defaults[key], dict):
            table = value.value if isinstance(value, Unquoted) else value
            if not isinstance(table, dict):
                raise UnfitSetting(f"{source}: {dotted!r} is a table of settings")
            yield from _leaves(defaults[key], table, source, f"{dotted}.")
        elif isinstance(value, dict):
            raise UnfitSetting(f"{source}: {dotted!r} is a single setting")
        else:
            yield dotted, value


def _path_to(settings: Table, dotted: str) -> list[str]:
    """The keys that lead to a setting, if there is one. A key may have dots of its own."""
    for key, value in settings.items():
        if isinstance(value, dict) and dotted in flatten(value, f"{key}."):
            return [key, *_path_to(value, dotted.removeprefix(f"{key}."))]
    return [dotted] if dotted in settings else []


def _place_of(settings: Table, dotted: str) -> tuple[Table, str]:
    """The table that holds a setting, and its key there."""
    *tables, last = _path_to(settings, dotted)
    for key in tables:
        settings = settings[key]
    return settings, last


def _resolve_path(settings: Table, dotted: str, cwd: Path | None) -> None:
    """Make a path that the user gave absolute. A default stays relative to `ctx.folder`."""
    if dotted not in (leaves := flatten(settings)):
        raise InputError(f"program.toml: `paths` names {dotted!r}, which `[config]` lacks")
    if not isinstance(path := leaves[dotted], str) or "\0" in path:
        raise InputError(f"the setting {dotted!r} must be a path, not {path!r}")
    if path and cwd is not None:
        table, key = _place_of(settings, dotted)
        table[key] = os.path.abspath(cwd / os.path.expanduser(path))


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
