"""The settings, as a user may type them."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

import meshd
from meshd.programs.kit.settings import Count, as_list, as_widths, checked
from meshd.programs.kit.shards import ShardCount

from .info import CHOICES, Info, read_info

MISSING_CHOICES = ("refuse", "fill", "drop")
MAX_LAYERS = 256
MAX_GRADIENT_VALUES = 2**27  # in all shards together, which every member gathers


class Settings(Struct, frozen=True):
    data: str
    target: list[str]
    ignore: list[str]
    decimal: Literal["", ".", ","]
    model: str
    layers: Annotated[list[Count], Meta(max_length=MAX_LAYERS)]
    epochs: Count
    validation_split: Annotated[float, Meta(ge=0, lt=1)]
    shuffle: bool
    shards: ShardCount
    # A run that meshd 0.1.0 began has none of these, and keeps that release's way of reading.
    as_first_release: bool
    categories: list[str] = field(default_factory=list)
    missing: str = "refuse"
    missing_marks: list[str] = field(default_factory=list)
    scale: bool = False
    numeric_names: list[str] = field(default_factory=list)  # whose spelling may have been lost


def read_settings(config: Mapping[str, Any], given: Collection[str]) -> Settings:
    names = {key: as_list(config.get(key, [])) for key in ("target", "ignore", "categories")}
    derived = {
        **{key: [str(name) for name in items] for key, items in names.items()},
        "numeric_names": [str(n) for ns in names.values() for n in ns if type(n) in (int, float)],
        "layers": as_widths(config["layers"]),
        "as_first_release": "missing" not in config,
    }
    if (missing := config.get("missing", "refuse").lower()) not in MISSING_CHOICES:
        raise meshd.InputError(
            f"the setting 'missing' cannot be {missing!r}: use {' or '.join(MISSING_CHOICES)}"
        )
    settings = checked({**config, **derived, "missing": missing}, Settings)
    if not settings.data:
        raise meshd.InputError(
            "fit needs a table: add --set data=FILE (CSV or .npz) and --set target=COLUMN"
        )
    if settings.model and settings.layers and "layers" in given:
        raise meshd.InputError("`layers` makes a new model, and `model` loads one: set only one")
    return settings


def for_a_new_run(settings: Settings) -> Settings:
    """What a run of the first release would have, were it begun today."""
    manifest = tomllib.loads(Path(__file__).with_name("program.toml").read_text())
    marks = manifest["config"]["missing_marks"]
    return replace(settings, as_first_release=False, missing_marks=marks)


def choose_info(
    config: Mapping[str, Any], given: Collection[str], metadata: Mapping[str, str]
) -> Info:
    """What the user set, else what the model has, else the manifest's defaults."""
    ours = {key: config[key] for key in Info.__struct_fields__ if key in config}
    for key, choices in CHOICES.items():
        if key in ours:
            ours[key] = str(ours[key]).lower()
            if ours[key] not in choices:
                raise meshd.InputError(
                    f"the setting {key!r} cannot be {config[key]!r}: use {' or '.join(choices)}"
                )
    checked(ours, Info)
    chosen = {key: value for key, value in ours.items() if key in given}
    try:
        return checked(ours | read_info(metadata) | chosen, Info)
    except meshd.InputError as error:
        raise meshd.InputError(f"in the model's metadata, {error}; --set overrides it") from None


def count_shards(settings: Settings, info: Info, weights: int) -> int:
    count = min(settings.shards, info.batch_size)
    if count * weights > MAX_GRADIENT_VALUES:
        raise meshd.InputError(
            f"{count} shards of {weights:,} trained weights are over the limit of "
            f"{MAX_GRADIENT_VALUES:,} values: lower `shards`"
        )
    return count
