"""Answering `meshd req`."""

import json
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
    x = _rows(body, dataset.input_names)
    if len(x) * learner.outputs > MAX_OUTPUTS:
        raise meshd.InputError(f"an answer holds at most {MAX_OUTPUTS:,} outputs: send fewer rows")
    outputs = learner.predict(x)
    result: dict[str, object] = {"step": step, "outputs": outputs.tolist()}
    if dataset.classes:
        result["classes"] = [dataset.classes[at] for at in outputs.argmax(1)]
    if len(text := msgspec.json.encode(result) + b"\n") > MAX_ANSWER_BYTES:
        raise meshd.InputError("an answer holds at most 1 MiB: send fewer rows")
    return text


def _rows(body: bytes, names: list[str]) -> Array:
    try:
        with np.errstate(over="ignore"):
            x = np.array([_values(row, names) for row in _parse(body)], np.float32)
        x = x.reshape(len(x), len(names))
        if len(x) and np.isfinite(x).all():
            return x
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    raise meshd.InputError(
        f"a request is one or more rows of {len(names)} finite numbers, as JSON or as lines with "
        f"commas, for {listed(names)}"
    )


def _parse(body: bytes) -> list[Any]:
    text = body.decode("utf-8-sig").strip()
    if not text.startswith(("[", "{")):
        return [line.split("," if "," in line else None) for line in text.splitlines() if line]
    value = json.loads(text)
    many = isinstance(value, list) and all(isinstance(row, list | dict) for row in value)
    return value if many else [value]


def _values(row: Any, names: list[str]) -> Any:
    if not isinstance(row, dict):
        return row
    by_name = {key(name): value for name, value in row.items()}
    return [by_name[name] for name in names]
