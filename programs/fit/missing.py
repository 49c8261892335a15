"""Rows with missing cells are refused, left out, or kept for `Encoding` to fill."""

from dataclasses import replace

import numpy as np

import meshd
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed

from .columns import Columns


def apply_missing(columns: Columns, choice: str) -> Columns:
    """`choice` is the setting `missing`. A target is never made up."""
    inputs, targets = np.isnan(columns.inputs), np.isnan(columns.targets)
    if not inputs.any() and not targets.any():
        return columns
    rows, no_target = len(inputs), targets.any(1)
    if 2 * no_target.sum() > rows:
        raise meshd.InputError(
            f"{_first(columns, targets, columns.target_names)}, and {no_target.sum():,} of "
            f"{rows:,} rows have no target: check `target`, or remove those rows"
        )
    names, lacking = columns.input_names + columns.target_names, np.c_[inputs, targets]
    if choice == "refuse":
        raise meshd.InputError(
            f"{_first(columns, lacking, names)}. Add --set missing=fill or --set missing=drop, "
            "or name the column in `ignore`"
        )

    dropped = no_target | (inputs.any(1) if choice == "drop" else inputs.all(1))
    if dropped.all():
        raise meshd.InputError(
            f"every row has a missing cell, in {_tally(lacking, names)}: name such columns in "
            "`ignore`" + (", or use missing=fill" if choice == "drop" else "")
        )
    kept, notes, warnings = np.flatnonzero(~dropped), [*columns.notes], [*columns.warnings]
    if dropped.any():
        (warnings if 2 * dropped.sum() > rows else notes).append(
            f"left out {dropped.sum():,} of {rows:,} rows, for missing cells in "
            f"{_tally(lacking[dropped], names)}"
        )
    if inputs[kept].any():
        notes.append(f"filled missing cells in {_tally(inputs[kept], columns.input_names)}")
    return replace(
        columns,
        inputs=columns.inputs[kept],
        categories={name: words.take(kept) for name, words in columns.categories.items()},
        targets=columns.targets[kept],
        target_words=columns.target_words and columns.target_words.take(kept),
        notes=notes,
        warnings=warnings,
    )


def _first(columns: Columns, lacking: Array, names: list[str]) -> str:
    row, column = divmod(int(lacking.argmax()), len(names))
    return columns.describe_missing(row, names[column])


def _tally(lacking: Array, names: list[str]) -> str:
    """The columns that lack the most come first."""
    counts = lacking.sum(0)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return listed([f"{names[at]} ({counts[at]:,})" for at in order], str)
