"""Fingerprints of all that a program keeps outside its view, by the name its author knows."""

import functools
import gc
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import IOBase
from types import (
    BuiltinMethodType,
    FunctionType,
    GeneratorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import xxhash

from meshd.program.context import Context

_MAX_DEPTH = 6
_MAX_VALUES = 100_000  # under one name


def fingerprints(
    program: object, modules: Mapping[str, ModuleType], generators: Mapping[str, object]
) -> dict[str, str]:
    roots = {f"self.{name}": value for name, value in _attributes(program).items()}
    for module_name, module in modules.items():
        for name, value in _attributes(module).items():
            if isinstance(value, type) and value.__module__ == module_name:
                roots |= {f"{name}.{key}": it for key, it in _attributes(value).items()}
            else:
                roots[f"{name}, a global of {module_name.replace('.', '/')}.py"] = value
    prints = {}
    for name, value in {**roots, **generators}.items():
        digest = xxhash.xxh3_64()
        for _, part in zip(range(_MAX_VALUES), _parts(value, program, modules, 0), strict=False):
            digest.update(part)
        is_generator = isinstance(value, GeneratorType | np.random.Generator | random.Random)
        shown = f"{name} (a generator)" if is_generator and name in roots else name
        prints[shown] = digest.hexdigest()
    return prints


def _attributes(value: object) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    found = {**getattr(value, "__dict__", {}), **slots}
    return {name: it for name, it in found.items() if not str(name).startswith("__")}


def _parts(value: Any, program: object, own: Mapping[str, object], depth: int) -> Iterator[bytes]:
    if value is program or isinstance(value, Context | ModuleType | type) or depth > _MAX_DEPTH:
        return
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield value.tobytes()
    elif value is None or isinstance(value, int | float | complex | str | bytes | bytearray):
        yield repr(value).encode(errors="replace")
    else:
        for inner in _contents(value, own):
            yield b","
            yield from _parts(inner, program, own, depth + 1)


def _contents(value: Any, own: Mapping[str, object]) -> list[Any]:
    match value:
        case Mapping():
            return [it for pair in value.items() for it in pair]
        case list() | tuple() | deque() | set() | frozenset():
            return list(value)
        case np.random.Generator():
            return [value.bit_generator.state]
        case np.random.RandomState():
            return [value.get_state()]
        case random.Random() if not isinstance(value, random.SystemRandom):
            return [value.getstate()]
        case GeneratorType(gi_frame=frame):
            return [frame.f_lasti, dict(frame.f_locals)] if frame else []
        case FunctionType() if value.__module__ in own:
            cells = []
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    cells.append(cell.cell_contents)
            return [value.__defaults__, value.__kwdefaults__, vars(value), cells]
        case FunctionType():
            return []
        case MethodType() | BuiltinMethodType() | MethodWrapperType():
            return [value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case _ if isinstance(value, type(functools.cache(len))):
            return [held for held in gc.get_referents(value) if isinstance(held, dict)][:1]
        case IOBase():
            with suppress(OSError, ValueError):  # it is closed, or a pipe
                return [value.tell()]
            return []
        case _ if type(value).__module__.startswith("torch") and hasattr(value, "numpy"):
            with suppress(TypeError, RuntimeError):  # numpy lacks its dtype or layout
                return [value.numpy(force=True)]
        case Iterator():
            with suppress(Exception):  # whatever will not tell its position is passed over
                return list(value.__reduce__()[1:])
            return [repr(value).partition(" at 0x")[0]]
    return [_attributes(value)]
