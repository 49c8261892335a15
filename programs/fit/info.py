"""Training info: how a model is trained, and how far it has come. It travels in its metadata."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args, get_origin

from msgspec import Meta, Struct
from msgspec.structs import asdict, fields

from meshd.programs.kit.settings import Count, Positive


class Info(Struct, frozen=True):
    """How a model is trained. Its ONNX file keeps this in its metadata."""

    learning_rate: Positive = 0.001
    batch_size: Count = 32
    loss: Literal["mse", "cross_entropy"] = "mse"
    reduction: Literal["sum_over_batch_size", "sum"] = "sum_over_batch_size"
    optimizer: Literal["sgd", "adam"] = "sgd"
    trainable_ops: Annotated[int, Meta(ge=-1)] = -1
    steps: Annotated[int, Meta(ge=0)] = 0  # updates made, over the model's whole life

    def metadata(self) -> dict[str, str]:
        """As it is written to an ONNX file."""
        return {key: str(value) for key, value in asdict(self).items()}


CHOICES = {
    field.name: get_args(field.type) for field in fields(Info) if get_origin(field.type) is Literal
}


def read_info(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The info that a model has. It is not validated, as the user may yet override it."""
    found: dict[str, Any] = {}
    for key, default in asdict(Info()).items():
        if key in metadata:
            found[key] = metadata[key]
            with suppress(ValueError):
                found[key] = type(default)(metadata[key])
    return found
