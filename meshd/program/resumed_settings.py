"""A run that resumes keeps the settings in its checkpoint, though an older meshd read them.

That meshd went by how a value looked, not by its default: `no` was text after --set and false in
YAML, `032` was 26 there, and `1.10` was 1.1 everywhere.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from meshd.program.documents import Unquoted
from meshd.program.setting_values import WrongType, read_like

_NUMBER = re.compile(r"[-+]?(\d{1,18}(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


@dataclass
class ResumedSettings:
    program: str
    values: dict[str, Any]  # by dotted key
    warnings: list[str] = field(default_factory=list)

    def explains(self, key: str, default: object, given: object) -> bool:
        """Whether the checkpoint's value is the older reading of what the user gives now."""
        old = _by_looks(given)
        if (
            type(default) in (int, float)
            and isinstance(old, str)
            and _NUMBER.fullmatch(old.strip())
        ):
            old = read_like(default, old)
        return key in self.values and repr(self.values[key]) == repr(old)

    def keep(self, key: str, default: object, given: object, *, splits_lists: bool) -> Any:
        """A program that `splits_lists` itself takes `a,b` and `["a", "b"]` for the same."""
        old = self.values[key]
        try:
            new = read_like(default, given)
            same = read_like(default, old) if splits_lists and isinstance(new, list) else old
            otherwise = None if repr(same) == repr(new) else f"read it as {new!r}"
        except WrongType:
            otherwise = "refuse it"
        if otherwise:
            self.warnings.append(
                f"warning: the setting {key!r} stays {old!r}, as the checkpoint has it; a new run "
                f"would {otherwise}"
            )
        return old


def _by_looks(value: Any) -> Any:
    match value:
        case Unquoted(text, _, True):
            return _by_yaml_1_1(text, value.value)
        case Unquoted():
            return _by_looks(value.value)
        case list():
            return [_by_looks(item) for item in value]
        case dict():
            return {key: _by_looks(item) for key, item in value.items()}
    return value


def _by_yaml_1_1(text: str, by_1_2: object) -> object:
    import yaml

    with suppress(yaml.YAMLError, ValueError):
        old = yaml.safe_load(text)
        if hasattr(old, "isoformat"):
            return old.isoformat()
        if not isinstance(old, str | list | dict):
            return old
    return by_1_2 if isinstance(by_1_2, float) and "e" in text.lower() else text
