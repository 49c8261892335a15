"""A table as a model sees it: inputs in its order, and an expected value for each output."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np

import meshd
from meshd.programs.kit.files import reading
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed

from .archive import read_npz
from .columns import Columns, key
from .model import Model
from .settings import Settings
from .table import read_csv

MAX_CLASSES = 4096

Label = int | float | str


def read_columns(settings: Settings) -> Columns:
    path = Path(settings.data)
    with reading(path):
        if path.suffix.lower() == ".npz":
            return read_npz(path, settings.target, settings.ignore)
        return read_csv(path, settings.target, settings.ignore, settings.decimal)


class Dataset:
    def __init__(self, columns: Columns, loss: str, model: Model | None) -> None:
        metadata = model.metadata if model else {}
        outputs = model.graph.width(model.graph.output) if model else None
        self._known_inputs = _noted(metadata, "input_columns")
        self._known_classes = _noted(metadata, "classes")
        self.input_names, self.inputs = _in_order(
            columns.input_names, columns.inputs, self._known_inputs
        )
        self.target_names, targets = _in_order(
            columns.target_names, columns.targets, _noted(metadata, "target_columns")
        )

        self.classes: list[Label] = []
        one_of_many = loss == "cross_entropy" or outputs not in (None, 1)
        if targets.dtype.kind == "U" or (targets.shape[1] == 1 and one_of_many):
            self.classes, self.labels = _classify(targets[:, 0], self._known_classes)
        else:
            self._targets = targets.astype(np.float32)
        self.outputs: int = len(self.classes) or targets.shape[1]
        if model:
            self._check_fit(model)

    def _check_fit(self, model: Model) -> None:
        graph = model.graph
        if (inputs := graph.width(graph.source)) != len(self.input_names):
            raise meshd.InputError(
                f"the model takes {inputs} inputs, and the table has {len(self.input_names)}: "
                f"{listed(self.input_names)}. `ignore` leaves columns out"
            )
        if (outputs := graph.width(graph.output)) != self.outputs:
            raise meshd.InputError(
                f"the model has {outputs} outputs, and `target` needs {self.outputs}, for "
                f"{listed(self.classes or self.target_names)}: check `target`"
            )

    def warnings(self) -> list[str]:
        found = []
        if self._known_inputs and self._known_inputs != self.input_names:
            found.append(
                f"the model was trained on the columns {listed(self._known_inputs)}; the table's "
                "have other names, and are taken in the table's order"
            )
        if self._known_classes and self.classes and self._known_classes != self.classes:
            found.append(
                f"the model was trained on the classes {listed(self._known_classes)}; the table "
                f"has others, and the outputs now stand for {listed(self.classes)}"
            )
        spellings = Counter(key(str(label)) for label in self.classes)
        if alike := [label for label in self.classes if spellings[key(str(label))] > 1]:
            found.append(f"these classes differ only in case, and are kept apart: {listed(alike)}")
        return found

    def expected(self, rows: Array) -> Array:
        if not self.classes:
            return self._targets.take(rows, 0)
        one_hot = np.zeros((len(rows), self.outputs), np.float32)
        one_hot[np.arange(len(rows)), self.labels[rows]] = 1
        return one_hot

    def metadata(self) -> dict[str, str]:
        notes = {
            "input_columns": self.input_names,
            "target_columns": self.target_names,
            "classes": self.classes,
        }
        return {note: json.dumps(names, ensure_ascii=False) for note, names in notes.items()}


def _noted(metadata: Mapping[str, str], note: str) -> list[Label]:
    """What an earlier run wrote. Another tool may have used the key for something else."""
    try:
        return msgspec.json.decode(metadata.get(note, "[]"), type=list[Label])
    except msgspec.DecodeError:
        return []


def _in_order(names: list[str], values: Array, known: list[Label]) -> tuple[list[str], Array]:
    """The model's order, if it knows these very columns."""
    positions: dict[Label, int] = {name: at for at, name in enumerate(names)}
    if names == known or len(names) != len(known) or positions.keys() != set(known):
        return names, values
    order = [positions[name] for name in known]
    return [names[at] for at in order], values.take(order, 1)


def _classify(column: Array, known: list[Label]) -> tuple[list[Label], Array]:
    """The classes, and each row's position in them. A table may lack some that the model knows."""
    distinct, labels = np.unique(column, return_inverse=True)
    classes: list[Label] = [
        int(label) if isinstance(label, float) and label.is_integer() else label
        for label in distinct.tolist()
    ]
    if set(classes) <= set(known):
        return known, np.array([known.index(label) for label in classes])[labels]
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise meshd.InputError(
            f"`target` must hold 2 to {MAX_CLASSES:,} classes, and has {len(classes):,}: "
            f"{listed(classes)}. To predict a quantity, use numbers and loss=mse"
        )
    return classes, labels
