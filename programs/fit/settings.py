"""The settings, as a user may type them."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

import meshd
from meshd.programs.kit.settings import Count, as_list, as_widths, checked
from meshd.programs.kit.shards import ShardCount

from .info import CHOICES, Info, read_info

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


def read_settings(config: Mapping[str, Any], given: Collection[str]) -> Settings:
    lists = {
        "target": [str(name) for name in as_list(config["target"])],
        "ignore": [str(name) for name in as_list(config["ignore"])],
        "layers": as_widths(config["layers"]),
    }
    settings = checked({**config, **lists}, Settings)
    if not settings.data:
        raise meshd.InputError(
            "fit needs a table: add --set data=FILE (CSV or .npz) and --set target=COLUMN"
        )
    if settings.model and settings.layers and "layers" in given:
        raise meshd.InputError("`layers` makes a new model, and `model` loads one: set only one")
    return settings


def choose_info(
    config: Mapping[str, Any], given: Collection[str], metadata: Mapping[str, str]
) -> Info:
    """What the user set, else what the model has, else the defaults."""
    ours = {key: config[key] for key in Info.__struct_fields__ if key in given}
    for key, choices in CHOICES.items():
        if key in ours:
            ours[key] = str(ours[key]).lower()
            if ours[key] not in choices:
                raise meshd.InputError(
                    f"the setting {key!r} cannot be {config[key]!r}: use {' or '.join(choices)}"
                )
    checked(ours, Info)
    try:
        return checked(read_info(metadata) | ours, Info)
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
