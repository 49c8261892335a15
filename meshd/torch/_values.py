"""Values that never change, as JSON, and the classes and functions that a commit may name.

A commit holds no code. It names only what the program has imported already, and of that only the
program's own classes and functions, those of what `build` made, and PyTorch's building blocks.
"""

import base64
import dataclasses
import datetime
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial, reduce
from pathlib import PosixPath
from types import MethodType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from meshd.torch._objects import (
    BYTES,
    GENERATORS,
    belongs_to_the_process,
    per_class,
    transparent_base,
)

ATOMS = frozenset({NoneType, bool, int, float, str})  # JSON has these


class Form(NamedTuple):
    """How to take one kind of value apart, and put it together."""

    cls: Any
    parts: Callable[[Any], Iterable[Any]]
    make: Callable[..., Any]


def _spelled(cls: Any, make: Callable[[str], Any]) -> Form:
    return Form(cls, lambda it: [str(it)], make)


def _in_torch(cls: type) -> Form:
    return _spelled(cls, lambda name: vars(torch)[name.removeprefix("torch.")])


def _dtype_parts(dtype: np.dtype[Any]) -> list[Any]:
    fields = [(name, *spot[:2]) for name, spot in (dtype.fields or {}).items()]
    return [dtype.subdtype or dtype.str, *fields]


def _make_dtype(kind: Any, *fields: Any) -> Any:
    if not fields:
        return np.dtype(kind)
    layout: Any = dict(zip(("names", "formats", "offsets"), zip(*fields, strict=True), strict=True))
    return np.dtype(layout | {"itemsize": np.dtype(kind).itemsize})


# The first that fits counts. Their names are part of the checkpoint format.
FORMS = {
    "enum": Form(
        Enum, lambda it: [type(it), it.value], lambda cls, value: Enum.__new__(cls, value)
    ),
    "scalar": Form(
        np.generic,
        lambda it: [it.dtype, it.tobytes()],
        lambda dtype, data: np.ndarray((), dtype, data)[()],
    ),
    "size": Form(torch.Size, tuple, lambda *lengths: torch.Size(lengths)),
    "tuple": Form(tuple, lambda it: [type(it), *it], lambda cls, *items: _make_tuple(cls, items)),
    "frozenset": Form(frozenset, tuple, lambda *items: frozenset(items)),
    "bytes": Form(bytes, lambda it: [base64.b64encode(it).decode()], base64.b64decode),
    "complex": Form(complex, lambda it: [it.real, it.imag], complex),
    "range": Form(range, lambda it: [it.start, it.stop, it.step], range),
    "slice": Form(slice, lambda it: [it.start, it.stop, it.step], slice),
    "decimal": _spelled(Decimal, Decimal),
    "fraction": _spelled(Fraction, Fraction),
    "path": _spelled(PosixPath, PosixPath),
    "datetime": _spelled(datetime.datetime, datetime.datetime.fromisoformat),
    "date": _spelled(datetime.date, datetime.date.fromisoformat),
    "timedelta": Form(
        datetime.timedelta, lambda it: [it.days, it.seconds, it.microseconds], datetime.timedelta
    ),
    "numpy dtype": Form(np.dtype, _dtype_parts, _make_dtype),
    "dtype": _in_torch(torch.dtype),
    "memory format": _in_torch(torch.memory_format),
    "device": _spelled(torch.device, torch.device),
    "method": Form(MethodType, lambda it: [it.__func__, it.__self__], MethodType),
    "partial": Form(
        partial,
        lambda it: [it.func, it.args, tuple(it.keywords.items())],
        lambda function, args, keywords: partial(function, *args, **dict(keywords)),
    ),
    "weak reference": Form(
        weakref.ref, lambda it: [it()], lambda it: weakref.ref(set() if it is None else it)
    ),
}


def _make_tuple(cls: Any, items: tuple[Any, ...]) -> Any:
    is_compiled = hasattr(cls, "n_sequence_fields")  # such as what `torch.max` returns
    return cls(items) if is_compiled else tuple.__new__(cls, items)


@per_class
def form_of(cls: type) -> str | None:
    return next((name for name, form in FORMS.items() if issubclass(cls, form.cls)), None)


_COMMON = bool, int, float, str, tuple, list, dict, set, deque, OrderedDict, defaultdict, Counter
_TORCH_BASES = (
    torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler, torch.Tensor,
)  # fmt: skip
_TORCH_PARTS = "torch.nn.utils.", "torch.distributions.", "torch.utils.hooks"


class Names:
    """Classes and functions by name, such as `program:Net.Block`."""

    def __init__(self, own_modules: Iterable[str], built_classes: Iterable[type]) -> None:
        self._own_modules = set(own_modules)
        functions = (*vars(torch.nn.functional).values(), torch.relu, torch.sigmoid, torch.tanh)
        plain = filter(transparent_base, built_classes)
        known = (
            *_COMMON, SimpleNamespace, *BYTES, *GENERATORS,
            *np.random.BitGenerator.__subclasses__(),
            *(it for it in plain if not belongs_to_the_process(it)),
            *(it for it in functions if str(getattr(it, "__module__", "")).startswith("torch")),
        )  # fmt: skip
        self._known = {_spell(it): it for it in known}

    def name_of(self, it: Any) -> str | None:
        name = _spell(it)
        return name if self.find(name) is it else None

    def find(self, name: str) -> Any:
        """None unless a commit may name it."""
        if name in self._known:
            return self._known[name]
        module, _, path = name.partition(":")
        it = reduce(
            lambda home, part: getattr(home, "__dict__", {}).get(part),
            path.split("."),
            sys.modules.get(module),
        )
        if it is None or _spell(it) != name:  # not something that the module merely imports
            return None
        return it if module in self._own_modules or _is_plain_data(it) else None


def _spell(it: Any) -> str:
    return f"{getattr(it, '__module__', None)}:{getattr(it, '__qualname__', None)}"


def _is_plain_data(it: object) -> bool:
    return isinstance(it, type) and (
        issubclass(it, (*_TORCH_BASES, Enum, tuple))
        or dataclasses.is_dataclass(it)
        or it.__module__.startswith(_TORCH_PARTS)
    )
