"""Checking a program's settings against a msgspec Struct."""

import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

import meshd

Settings = TypeVar("Settings")

Count = Annotated[int, Meta(ge=1, le=2**31)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]  # and so finite
Share = Annotated[float, Meta(ge=0, le=1)]


def checked(config: Mapping[str, Any], kind: type[Settings]) -> Settings:
    try:
        return msgspec.convert(_plain(config), kind)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$.")
        key = re.sub(r"\[.*", "", path.rstrip("`"))
        value: Any = config
        for part in key.split(".") if key else ():
            value = value[part]
        reason = re.sub(r"<= 1\.797\S+", "that is finite", reason[0].lower() + reason[1:])
        subject = f"the setting {key!r} cannot be {value!r}" if key else "the settings do not fit"
        raise meshd.InputError(f"{subject}: {reason}") from None


def as_list(value: object) -> list[Any]:
    """A list, one item, or text such as `a,b` and `[a, b]`, whose quotes a shell has eaten."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str):
        return [value]
    if value.startswith("[") and value.endswith("]"):
        value = value[1:-1]
    return [item.strip() for item in value.split(",") if item.strip()]


def as_widths(value: object) -> list[Any]:
    """As `as_list`, with whole numbers read. Anything else is left for `checked` to refuse."""
    return [int(item) if re.fullmatch(r"\d{1,18}", str(item)) else item for item in as_list(value)]


def _plain(value: Any) -> Any:
    return {k: _plain(v) for k, v in value.items()} if isinstance(value, Mapping) else value
