"""Training in this process, batch by batch: load, set_info, prepare, train, export."""

import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import ArrayLike

import meshd
from meshd.programs.kit.settings import checked
from meshd.programs.kit.weights import Array, in_memory

from .info import Info, read_info
from .learner import Learner
from .model import Model


class Session:
    """Trains an ONNX model in this process, one batch at a time."""

    def __init__(self) -> None:
        self._model: Model | None = None
        self._info = Info()
        self._learner: Learner | None = None
        self._loss: float | None = None

    def load(self, path: str | PathLike[str]) -> None:
        """Read an ONNX model, and the training info in its metadata."""
        if self._model:
            raise self._out_of_order("load")
        self._model = Model.load(Path(path))
        self._info = Info(**read_info(self._model.metadata))

    def get_info(self) -> Info:
        """The training info, with what `set_info` has changed."""
        if not self._model:
            raise self._out_of_order("get_info")
        return self._learner.info if self._learner else self._info

    def set_info(self, **changes: Any) -> None:
        """Override some of the info. `prepare` validates it."""
        if not self._model or self._learner:
            raise self._out_of_order("set_info")
        if unknown := sorted(changes.keys() - {*Info.__struct_fields__}):
            known = ", ".join(Info.__struct_fields__)
            raise meshd.InputError(f"the info has no {unknown[0]!r}, only {known}")
        self._info = replace(self._info, **changes)

    def prepare(self) -> None:
        """Check the info, and get ready for `train`."""
        if not self._model or self._learner:
            raise self._out_of_order("prepare")
        self._learner = Learner(self._model, checked(asdict(self._info), Info), in_memory)
        self._learner.init()
        for warning in self._learner.warnings():
            warnings.warn(warning, stacklevel=2)

    def train(self, inputs: ArrayLike, expected: ArrayLike, *, update: bool = True) -> bool:
        """Run a batch of up to `batch_size` rows. Says whether an update was made: none is, if the
        gradient is not finite or is too large."""
        if not (learner := self._learner) or not self._model:
            raise self._out_of_order("train")
        encoding = self._model.encoding
        if encoding.text_columns:
            inputs = encoding.read_rows(np.atleast_2d(np.asarray(inputs, object)).tolist())
        x = encoding.features(self._batch("inputs", inputs, len(encoding.categories)))
        y = encoding.scaled_targets(self._batch("expected", expected, learner.outputs))
        if len(x) != len(y):
            raise meshd.InputError(f"`inputs` has {len(x)} rows, and `expected` has {len(y)}")
        gradient = np.empty_like(learner.weights.vector)
        loss, _ = learner.score(x, y, learner.weights.split(gradient) if update else None)
        self._loss = loss / learner.divisor(len(x))
        return update and learner.update(gradient, len(x))

    def loss(self) -> float:
        """Of the last batch, before its update."""
        if self._loss is None:
            raise self._out_of_order("loss")
        return self._loss

    def export(self, path: str | PathLike[str]) -> None:
        """Write the trained model as ONNX, with its training info."""
        if not self._learner:
            raise self._out_of_order("export")
        self._learner.export(Path(path), {})

    def _batch(self, name: str, values: ArrayLike, width: int) -> Array:
        try:
            batch = np.atleast_1d(np.asarray(values, np.float32))
        except (TypeError, ValueError) as error:
            raise meshd.InputError(f"`{name}` must be an array of numbers: {error}") from None
        if not 1 <= len(batch) <= self._info.batch_size or batch.size != len(batch) * width:
            raise meshd.InputError(
                f"`{name}` has the shape {batch.shape}, and must have 1 to "
                f"{self._info.batch_size} rows (`batch_size`) of {width} values"
            )
        return batch.reshape(len(batch), width)

    def _out_of_order(self, call: str) -> meshd.InputError:
        due = "train" if self._learner else "prepare" if self._model else "load"
        return meshd.InputError(f"{call}() is out of order: {due}() is due")
