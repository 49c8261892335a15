"""Finding all that a program can reach, and giving each object a path such as `model.0.weight`."""

import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from meshd.torch._objects import (
    attributes_of,
    belongs_to_the_process,
    items_of,
    pairs,
)
from meshd.torch._values import ATOMS, FORMS, form_of

_LONGEST_PATH = 180
_ODD_CHARACTERS = re.compile(r"[^\w./ -]")
_TRAINING = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
_PLAIN_LIBRARIES = "builtins", "collections", "functools", "types"


@dataclass(slots=True)
class Found:
    it: Any
    path: str
    holder: "Found | None"
    attributes: dict[str, Any]
    items: list[Any]
    in_library: bool  # below an object of a library's, which may have caches that nobody can keep
    replicated: bool | None = None  # None unless it is a tensor that a `state_dict` would have


def own_modules(folder: str) -> dict[str, ModuleType]:
    """Those of the program's folder, whose globals are within its reach."""
    return {
        name: module
        for name, module in sorted(sys.modules.items())
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{folder}/")
    }


def top_level(program: object, kind: type) -> dict[str, Any]:
    """Attributes of this kind, and such items of those that are lists or dicts."""
    found = {}
    for name, value in vars(program).items():
        if isinstance(value, kind):
            found[name] = value
        elif isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found |= {f"{name}.{key}": it for key, it in items if isinstance(it, kind)}
    return found


class Reach:
    """Iterating over it walks the objects, breadth first. `add` may be called meanwhile.

    Modules name their tensors as soon as they are found, and optimisers come last. So a parameter
    has the path that `state_dict` gives it, even where another way to it is shorter.
    """

    def __init__(self, program: Any, modules: dict[str, ModuleType], reserved: set[str]) -> None:
        self.found: dict[int, Found] = {}
        self._own_modules = modules
        self._paths = dict.fromkeys(reserved, 1)  # how often each has been asked for
        self._left_out = tuple(f"{path}." for path in program.not_state)
        self._waiting: deque[Found] = deque()
        self._optimizers: deque[Found] = deque()
        root = self.add(program, "self", None)
        for kind in torch.nn.Parameter, torch.nn.Module:
            for path, it in top_level(program, kind).items():
                self.add(it, path, root)

    def __iter__(self) -> Iterator[Found]:
        yield from self._walk(self._waiting)
        for name, module in self._own_modules.items():
            self.add(module, name, None)
        while self._waiting or self._optimizers:
            yield from self._walk(self._waiting)
            yield from self._walk(self._optimizers)

    def _walk(self, queue: deque[Found]) -> Iterator[Found]:
        while queue:
            found = queue.popleft()
            if isinstance(found.it, torch.optim.Optimizer):
                self._name_optimizers_tensors(found)
            prefix = "" if found.path == "self" else f"{found.path}."
            for key, child in self._children(found):
                if type(child) not in ATOMS and id(child) not in self.found:
                    self.add(child, f"{prefix}{key}", found)
            yield found

    def add(self, it: Any, path: str, holder: Found | None) -> Found | None:
        """None if the program says that it is not state."""
        if found := self.found.get(id(it)):
            return found
        if f"{path}.".startswith(self._left_out):
            return None
        found = self._note(it, path, holder)
        if isinstance(it, torch.nn.Module):
            self._name_modules_tensors(found)
        return found

    def _note(self, it: Any, path: str, holder: Found | None) -> Found:
        cls, is_own = type(it), self.is_own(it)
        is_code = isinstance(it, type | ModuleType | FunctionType)
        if is_own or isinstance(it, _TRAINING):
            in_library = False
        elif cls.__module__ in _PLAIN_LIBRARIES:
            in_library = holder is not None and holder.in_library
        else:
            in_library = True
        if not is_own and (is_code or belongs_to_the_process(cls)):
            found = Found(it, self.unique(path), holder, {}, [], in_library)
        else:
            found = Found(
                it, self.unique(path), holder, attributes_of(it), items_of(it), in_library
            )
        if isinstance(it, torch.nn.Parameter):
            found.replicated = True
        self.found[id(it)] = found
        (self._optimizers if isinstance(it, torch.optim.Optimizer) else self._waiting).append(found)
        return found

    def is_own(self, it: Any) -> bool:
        """Whether it is the program's own code, or an object of one of its classes."""
        if isinstance(it, ModuleType):
            return self._own_modules.get(vars(it).get("__name__", "")) is it
        code = it if isinstance(it, type | FunctionType) else type(it)
        return code.__module__ in self._own_modules

    def unique(self, path: str) -> str:
        """The path as an array may be named, with a number if another has it already."""
        first = path = _ODD_CHARACTERS.sub("_", path[:_LONGEST_PATH])
        while path in self._paths:
            self._paths[first] += 1
            path = f"{first}-{self._paths[first]}"
        self._paths[path] = 1
        return path

    def _name_modules_tensors(self, root: Found) -> None:
        for path, module in torch.nn.Module.named_modules(root.it, prefix=root.path):
            if f"{path}.".startswith(self._left_out):
                continue
            owner = self.found.get(id(module)) or self._note(module, path, root)
            for tensors, replicated in (module._parameters, True), (module._buffers, False):
                for key, tensor in tensors.items():
                    self._name_tensor(tensor, f"{path}.{key}", owner, replicated=replicated)

    def _name_optimizers_tensors(self, owner: Found) -> None:
        groups = owner.attributes.get("param_groups", [])
        for index, parameter in enumerate(it for group in groups for it in group["params"]):
            path = f"{owner.path}.params.{index}"
            if named := self._name_tensor(parameter, path, owner, replicated=True):
                state = owner.attributes.get("state", {}).get(parameter, {})
                for key, it in state.items():
                    self._name_tensor(
                        it, f"{owner.path}.{named.path}.{key}", owner, replicated=True
                    )

    def _name_tensor(self, it: Any, path: str, owner: Found, *, replicated: bool) -> Found | None:
        found = self.add(it, path, owner) if isinstance(it, torch.Tensor) else None
        if found and found.replicated is None:
            found.replicated = replicated
        return found

    def _children(self, found: Found) -> Iterator[tuple[object, Any]]:
        it, items = found.it, found.items
        yield from found.attributes.items()
        if ATOMS.issuperset(map(type, items)):
            pass
        elif isinstance(it, dict):
            for index, (key, value) in enumerate(pairs(items)):
                yield key if isinstance(key, str) else index, value
                yield f"keys.{index}", key
        else:
            yield from enumerate(items)
        if isinstance(it, tuple):
            yield from enumerate(it)
        elif form_of(type(it)) in ("frozenset", "method", "partial"):
            yield from enumerate(FORMS[form_of(type(it)) or ""].parts(it))
        elif isinstance(it, torch.Tensor):
            yield "grad", gradient_of(it)
        elif isinstance(it, np.ndarray) and it.dtype == object:
            yield from enumerate(it.flat)
        elif isinstance(it, FunctionType) and self.is_own(it):
            yield from zip(it.__code__.co_freevars, it.__closure__ or (), strict=True)
            yield "defaults", it.__defaults__


def gradient_of(tensor: Any) -> Any:
    return tensor.grad if tensor.is_leaf else None
