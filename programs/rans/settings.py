"""The settings and their limits. The defaults are in program.toml."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

import meshd
from meshd.programs.kit.settings import Count, Positive, Share, checked
from meshd.programs.kit.shards import ShardCount

MAX_ACTIVATIONS = 2**25  # batch_size * layers * neurons
MAY_BE_AUTO = {
    "labelled_rim", "labelled_share", "weight", "viscosity", "train_epochs", "eval_interval_epochs"
}  # fmt: skip

Auto = Literal["auto"]
Weight = Annotated[float, Meta(ge=0, le=1e12)]
Epochs = Annotated[int, Meta(ge=1, le=10**7)]
T = TypeVar("T")


class Model(Struct, frozen=True):
    in_channels: Annotated[int, Meta(ge=2, le=2)]
    out_channels: Annotated[int, Meta(ge=6, le=6)]
    activation: str
    layers: Annotated[int, Meta(ge=2, le=32)]
    neurons: Annotated[int, Meta(ge=1, le=512)]
    residual: bool


class Data(Struct, frozen=True):
    data_path: str
    batch_size: Annotated[int, Meta(ge=1, le=65536)]
    labelled_rim: Annotated[int, Meta(ge=0, le=2**20)] | Auto
    labelled_share: Share | Auto


class Physics(Struct, frozen=True):
    weight: Weight | Auto
    viscosity: Weight | Auto
    density: Positive


class Optimizer(Struct, frozen=True):
    initial_lr: Positive
    final_lr_share: Share
    weight_decay: Weight
    train_epochs: Epochs | Auto


class Summary(Struct, frozen=True):
    eval_interval_epochs: Count | Auto
    load_ckpt: bool


class Settings(Struct, frozen=True):
    shards: ShardCount
    model: Model
    data: Data
    physics: Physics
    optimizer: Optimizer
    summary: Summary


def or_else(setting: T | Auto, default: T) -> T:
    return default if isinstance(setting, str) else setting


def _with_numbers(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A setting whose default is "auto" arrives as text, even if it spells a number."""
    read = dict(table)
    for key, value in table.items():
        if isinstance(value, Mapping):
            read[key] = _with_numbers(value, f"{prefix}{key}.")
        elif key in MAY_BE_AUTO and isinstance(value, str):
            read[key] = _number_or_auto(prefix + key, value)
    return read


def _number_or_auto(key: str, text: str) -> int | float | Auto:
    if text.strip().lower() == "auto":
        return "auto"
    for read in (int, partial(int, base=0), float):  # as in 032, 0x20 and 3.2e1
        with suppress(ValueError):
            return read(text)
    raise meshd.InputError(f"the setting {key!r} cannot be {text!r}: it takes a number, or 'auto'")


def read_settings(config: Mapping[str, Any]) -> Settings:
    settings = checked(_with_numbers(config), Settings)
    model = settings.model
    if model.activation.lower() != "tanh":
        raise meshd.InputError(
            f"the setting 'model.activation' cannot be {model.activation!r}: only 'tanh' is built"
        )
    if settings.summary.load_ckpt:
        raise meshd.InputError(
            "MindSpore's checkpoints cannot be read: set summary.load_ckpt=false, and use "
            "--checkpoints DIR to save and resume"
        )
    if (activations := settings.data.batch_size * model.layers * model.neurons) > MAX_ACTIVATIONS:
        raise meshd.InputError(
            f"data.batch_size * model.layers * model.neurons is {activations:,}, and the limit is "
            f"{MAX_ACTIVATIONS:,}: lower one of them"
        )
    return settings
