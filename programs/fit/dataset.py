"""A table as a model sees it: inputs in its order, and an expected value for each output."""

import json
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

import meshd
from meshd.programs.kit.files import reading
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed

from .archive import read_npz
from .classes import Label, classify, nearly_alike
from .columns import FEW, MAX_CELLS, MAX_COLUMNS, Columns, key
from .encoding import Encoding, Scaling
from .missing import apply_missing
from .model import Model
from .settings import Settings
from .table_columns import read_csv

MAX_CATEGORIES = 4096  # in one column


def read_columns(settings: Settings, model: Model | None) -> Columns:
    path, known = Path(settings.data), _noted(model, "input_columns")
    # A column that the model knows as text is text, even if this table has only digits in it.
    texts = [str(name) for name in _noted(model, "text_columns")]
    settings = replace(settings, categories=settings.categories + texts)
    with reading(path):
        read = read_npz if path.suffix.lower() == ".npz" else read_csv
        columns = read(path, settings, known)
        _check_categories(columns, set(map(key, settings.categories)))
        return apply_missing(columns, settings.missing)


class Dataset:
    def __init__(
        self, columns: Columns, settings: Settings, loss: str, model: Model | None, training: Array
    ) -> None:
        """Only the `training` rows decide how cells are filled and scaled."""
        self.notes, self.warnings = [*columns.notes], [*columns.warnings]
        self.missing_marks = settings.missing_marks
        known = _noted(model, "input_columns")
        self.input_names, raw = _in_order(columns.input_names, columns.inputs, known)
        if known and known != self.input_names:
            self.warnings.append(
                f"the model was trained on the columns {listed(known)}; the table's have other "
                "names, and are taken in the table's order"
            )
        self.target_names, targets = _in_order(
            columns.target_names, columns.targets, _noted(model, "target_columns")
        )

        self.classes: list[Label] = []
        outputs = model.graph.width(model.graph.output) if model else None
        one_of_many = loss == "cross_entropy" or outputs not in (None, 1)
        if columns.target_is_text or (targets.shape[1] == 1 and one_of_many):
            self.classes, self.labels, warnings = classify(
                columns, _noted(model, "classes"), by_value=settings.as_first_release
            )
            self.warnings += warnings
        self.outputs: int = len(self.classes) or targets.shape[1]

        self.encoding = self._categorise(columns, model)
        if model:
            self._check_fit(model)
        raw = self._with_categories(columns, raw)
        self._note_inputs(raw)
        if settings.missing == "fill" and self.encoding.fills is None:
            self.encoding = replace(self.encoding, fills=self._medians(raw[training]))
        if settings.scale and not self.encoding.scaling:
            self._scale(raw[training], targets[training], model)
        self.inputs = self.encoding.features(raw)
        self._targets = self.encoding.scaled_targets(targets.astype(np.float32))

    def _categorise(self, columns: Columns, model: Model | None) -> Encoding:
        """The model's own encoding if it has one, and else the table's categories."""
        words = [columns.categories.get(name) for name in self.input_names]
        ours = Encoding([it.spellings if it else [] for it in words])
        if model and model.encoding.changes_inputs:
            theirs = model.encoding
            if (len(theirs.categories), theirs.text_columns) != (len(words), ours.text_columns):
                raise meshd.InputError(
                    f"the model takes {len(theirs.categories)} inputs, with text in "
                    f"{listed(_noted(model, 'text_columns'))}, and the table has {len(words)}: "
                    f"{listed(self.input_names)}, with text in {listed(columns.categories)}"
                )
            ours = theirs
        if ours.width > MAX_COLUMNS or ours.width * len(columns.inputs) > MAX_CELLS:
            raise meshd.InputError(
                f"with a column for each category, the table is over the limit of {MAX_COLUMNS:,} "
                f"columns and {MAX_CELLS:,} cells: name some of {listed(columns.categories)} in "
                "`ignore`"
            )
        return ours

    def _check_fit(self, model: Model) -> None:
        graph = model.graph
        if (inputs := graph.width(graph.source)) != self.encoding.width:
            each = ", with one for each category" if self.encoding.text_columns else ""
            raise meshd.InputError(
                f"the model takes {inputs} inputs, and the table has {self.encoding.width}{each}: "
                f"{listed(self.input_names)}. `ignore` leaves columns out"
                + "".join(f"; {note}" for note in self.notes)
            )
        if (outputs := graph.width(graph.output)) != self.outputs:
            raise meshd.InputError(
                f"the model has {outputs} outputs, and `target` needs {self.outputs}, for "
                f"{listed(self.classes or self.target_names)}: check `target`"
            )
        if self.classes and self.encoding.target_scaling:
            raise meshd.InputError("the model predicts quantities, and `target` holds classes")

    def _with_categories(self, columns: Columns, raw: Array) -> Array:
        raw = raw.copy() if columns.categories else raw
        for at in self.encoding.text_columns:
            name, categories = self.input_names[at], self.encoding.categories[at]
            words, position = columns.categories[name], {c: n for n, c in enumerate(categories)}
            if unknown := [word for word in words.spellings if word not in position]:
                raise meshd.InputError(
                    f"the column {name!r} has {listed(unknown)}, and the model knows only "
                    f"{listed(categories)}: correct such cells, or add them to `missing_marks`"
                )
            raw[:, at] = words.values([position[word] for word in words.spellings])
        return raw

    def _note_inputs(self, raw: Array) -> None:
        names, categories = self.input_names, self.encoding.categories
        if texts := self.encoding.text_columns:
            counted = [f"{names[at]} ({len(categories[at]):,})" for at in texts]
            self.notes.append(f"read as categories: {listed(counted, str)}")
        for at in texts:
            if alike := nearly_alike(categories[at]):
                self.warnings.append(
                    f"these categories of {names[at]!r} are spelled nearly alike, and kept apart: "
                    f"{listed(alike)}"
                )
        for at in self.encoding.number_columns if len(raw) > FEW else ():
            if raw[0, at] in (0, 1) and (np.diff(raw[:, at]) == 1).all():
                self.warnings.append(
                    f"the input {names[at]!r} counts the rows: if it only labels them, name it in "
                    "`ignore`"
                )

    def _medians(self, raw: Array) -> list[float]:
        medians = []
        for at in self.encoding.number_columns:
            if not len(present := raw[~np.isnan(raw[:, at]), at]):
                raise meshd.InputError(
                    f"no training row has a value for {self.input_names[at]!r}: name it in `ignore`"
                )
            medians.append(float(np.median(present.astype(np.float64))))
        return medians

    def _scale(self, raw: Array, targets: Array, model: Model | None) -> None:
        numbers = self.encoding.number_columns
        filled = Encoding([[]] * len(numbers), self.encoding.fills).features(raw.take(numbers, 1))
        # An activation bounds the outputs, and scaled targets would lie beyond its bounds.
        keep_targets = self.classes or (model and model.graph.ends_in_activation)
        self.encoding = replace(
            self.encoding,
            scaling=Scaling.of(filled),
            target_scaling=None if keep_targets else Scaling.of(targets),
        )
        if not keep_targets:
            self.notes.append("the losses are those of targets scaled to a standard deviation of 1")
        if model:
            self.warnings.append(
                "the model has no scaling of its own, and `scale` adds one: whatever it learnt "
                "from unscaled values no longer holds"
            )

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
        if texts := self.encoding.text_columns:
            notes["number_columns"] = [self.input_names[at] for at in self.encoding.number_columns]
            notes["text_columns"] = [self.input_names[at] for at in texts]
        return {note: json.dumps(names, ensure_ascii=False) for note, names in notes.items()}


def _check_categories(columns: Columns, named: set[str]) -> None:
    """Names and free text would give most rows an input of their own."""
    unique = []
    for name, words in columns.categories.items():
        count = len(words.spellings)
        if name not in named and count > max(FEW, words.counts().sum() / 2):
            unique.append(name)
        elif not 0 < count <= MAX_CATEGORIES:
            raise meshd.InputError(
                f"the column {name!r} has {count:,} categories, and may have 1 to "
                f"{MAX_CATEGORIES:,}: name it in `ignore`"
            )
    if unique:
        raise meshd.InputError(
            f"the text in {listed(unique)} differs in most rows, as names do: add such columns to "
            "`ignore`, or to `categories` if they are that"
        )


def _noted(model: Model | None, note: str) -> list[Label]:
    """What an earlier run wrote. Another tool may have used the key for something else."""
    try:
        return (
            msgspec.json.decode(model.metadata.get(note, "[]"), type=list[Label]) if model else []
        )
    except msgspec.DecodeError:
        return []


def _in_order(names: list[str], values: Array, known: list[Label]) -> tuple[list[str], Array]:
    """The model's order, if it knows these very columns."""
    positions: dict[Label, int] = {name: at for at, name in enumerate(names)}
    if names == known or len(names) != len(known) or positions.keys() != set(known):
        return names, values
    order = [positions[name] for name in known]
    return [names[at] for at in order], values.take(order, 1)
