"""Answering `meshd req`."""

import csv
import json
import shlex
from typing import Any

import msgspec
import numpy as np

import meshd
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import listed

from .columns import key
from .dataset import Dataset
from .learner import Learner

MAX_OUTPUTS = 2**15  # in one answer
MAX_ANSWER_BYTES = 2**20


def answer(body: bytes, learner: Learner, dataset: Dataset, step: int) -> bytes:
    x = _rows(body, dataset)
    if len(x) * learner.outputs > MAX_OUTPUTS:
        raise meshd.InputError(f"an answer holds at most {MAX_OUTPUTS:,} outputs: send fewer rows")
    outputs = dataset.encoding.raw_outputs(learner.predict(dataset.encoding.features(x)))
    result: dict[str, object] = {"step": step, "outputs": outputs.tolist()}
    if dataset.classes:
        result["classes"] = [dataset.classes[at] for at in outputs.argmax(1)]
    if len(text := msgspec.json.encode(result) + b"\n") > MAX_ANSWER_BYTES:
        raise meshd.InputError("an answer holds at most 1 MiB: send fewer rows")
    return text


def _rows(body: bytes, dataset: Dataset) -> Array:
    names, encoding, reason = dataset.input_names, dataset.encoding, ""
    try:
        if rows := [_values(row, names) for row in _parse(body)]:
            return encoding.read_rows(rows, dataset.missing_marks)
    except KeyError as error:
        reason = f"; a row lacks {error}"
    except (meshd.InputError, ValueError, TypeError, csv.Error, RecursionError) as error:
        reason = f"; {error}"
    kind = "cells" if encoding.text_columns else "finite numbers"
    raise meshd.InputError(
        f"a request is one or more rows of {len(names)} {kind}, as JSON or as lines with "
        f"commas, for {listed(names)}{reason}"
    )


def _parse(body: bytes) -> list[Any]:
    text = body.decode("utf-8-sig").strip()
    if not text.startswith(("[", "{")):
        return [
            next(csv.reader([line], skipinitialspace=True)) if "," in line else shlex.split(line)
            for line in text.splitlines()
            if line.replace(",", "").strip()
        ]
    value = json.loads(text)
    many = isinstance(value, list) and all(isinstance(row, list | dict) for row in value)
    return value if many else [value]


def _values(row: Any, names: list[str]) -> Any:
    if not isinstance(row, dict):
        return np.ravel(np.array(row, object)).tolist()  # it may be nested, as an image is
    by_name = {key(name): value for name, value in row.items()}
    return [by_name[name] for name in names]
