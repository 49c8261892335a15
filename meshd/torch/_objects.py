"""What one object holds, and how to change that without calling any of its own methods."""

import array
import base64
import inspect
import json
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from types import CellType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

CONTAINERS = OrderedDict, dict, list, set, deque
_TRANSPARENT = object, SimpleNamespace, defaultdict, *CONTAINERS
_DEFINED_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_PROCESS_LIBRARIES = {
    "_asyncio", "_io", "_queue", "_socket", "_thread", "asyncio", "concurrent", "io", "logging",
    "meshd", "mmap", "multiprocessing", "queue", "socket", "sqlite3", "subprocess", "tempfile",
    "threading", "tqdm",
}  # fmt: skip

GENERATORS = (
    torch.Generator, random.Random, np.random.Generator, np.random.RandomState,
    np.random.BitGenerator,
)  # fmt: skip
BYTES = bytearray, array.array


Result = TypeVar("Result")


def per_class(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """With a limit, since the simulator makes a program's classes anew at every launch."""
    return lru_cache(maxsize=4096)(function)


@per_class
def belongs_to_the_process(cls: type) -> bool:
    """Files, locks, threads and the like are no part of a result, and end with their process."""
    return str(cls.__module__).partition(".")[0] in _PROCESS_LIBRARIES


@per_class
def transparent_base(cls: type) -> Any:
    """The built-in class that allocates these objects, if attributes and items are all that they
    hold. Otherwise None: compiled code may hold more."""
    base = next(it for it in cls.__mro__ if inspect.isbuiltin(vars(it).get("__new__")))
    is_plain = cls in _TRANSPARENT or cls.__flags__ & _DEFINED_AT_RUN_TIME
    return base if is_plain and base in _TRANSPARENT else None


@per_class
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    declaring = (it for it in cls.__mro__ if "__slots__" in vars(it) or it is defaultdict)
    members = (pair for it in declaring for pair in vars(it).items())
    return {name: it for name, it in members if isinstance(it, MemberDescriptorType)}


def _dict_of(it: object) -> dict[str, Any]:
    return object.__getattribute__(it, "__dict__") if type(it).__dictoffset__ else {}


def attributes_of(it: object) -> dict[str, Any]:
    if isinstance(it, type | ModuleType):
        return {name: value for name, value in vars(it).items() if not name.startswith("__")}
    found = dict(_dict_of(it))
    for name, slot in _slots(type(it)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(it)
    return found


def set_attribute(it: object, name: str, value: object) -> None:
    if isinstance(it, type):
        type.__setattr__(it, name, value)
    elif slot := _slots(type(it)).get(name):
        slot.__set__(it, value)
    else:
        _dict_of(it)[name] = value


def delete_attribute(it: object, name: str) -> None:
    with suppress(AttributeError):
        type.__delattr__(it, name) if isinstance(it, type) else object.__delattr__(it, name)


@per_class
def _container_base(cls: type) -> Any:
    return next((base for base in CONTAINERS if issubclass(cls, base)), None)


def items_of(it: Any) -> list[Any]:
    """A container's, in order. For a dict, keys and values alternate."""
    if type(it) is CellType:
        with suppress(ValueError):
            return [it.cell_contents]
    if (base := _container_base(type(it))) is None:
        return []
    return list(chain(*base.items(it)) if issubclass(base, dict) else base.__iter__(it))


def pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)


def set_items(it: Any, items: list[Any]) -> None:
    if type(it) is CellType:
        for item in items:
            it.cell_contents = item
        return
    base = _container_base(type(it))
    base.clear(it)
    if issubclass(base, dict):
        for key, value in pairs(items):
            base.__setitem__(it, key, value)
    else:
        (base.update if base is set else base.extend)(it, items)


def inner_state(it: Any) -> Any:
    """What one of `GENERATORS` or `BYTES` holds in compiled code, as JSON's values."""
    match it:
        case torch.Generator():
            return inner_state(bytearray(it.get_state().numpy()))
        case random.Random():
            return as_json(random.Random.getstate(it))
        case np.random.Generator():
            return as_json(it.bit_generator.state)
        case np.random.RandomState():
            return as_json(it.get_state(legacy=False))
        case np.random.BitGenerator():
            return as_json(it.state)
    return base64.b64encode(it).decode()


def as_json(state: object) -> Any:
    return json.loads(json.dumps(state, default=lambda numbers: numbers.tolist()))


def python_generator_state(state: Any) -> tuple[Any, ...]:
    return state[0], tuple(state[1]), state[2]


def set_inner_state(it: Any, state: Any) -> None:
    match it:
        case torch.Generator():
            it.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
        case random.Random():
            random.Random.setstate(it, python_generator_state(state))
        case np.random.Generator():
            it.bit_generator.state = state
        case np.random.RandomState():
            it.set_state(state)
        case np.random.BitGenerator():
            it.state = state
        case array.array():
            it[:] = array.array(it.typecode, base64.b64decode(state))
        case _:
            it[:] = base64.b64decode(state)


def blank_argument(it: Any) -> Any:
    """What `blank` needs besides the class: whatever cannot be set afterwards."""
    if isinstance(it, np.random.Generator | np.random.RandomState):
        return inner_state(it)["bit_generator"]
    return it.maxlen if isinstance(it, deque) else it.typecode if type(it) is array.array else None


def blank(cls: Any, argument: Any) -> Any:
    """An empty object of that class. No constructor that was written in Python runs."""
    if cls in (np.random.Generator, np.random.RandomState):
        (source,) = (
            it for it in np.random.BitGenerator.__subclasses__() if it.__name__ == argument
        )
        return cls(source(0))
    if cls is array.array:
        return cls(argument)
    if issubclass(cls, GENERATORS + BYTES):
        return cls()
    it = transparent_base(cls).__new__(cls)
    if isinstance(it, deque):
        deque.__init__(it, (), argument)
    return it


def own_state(it: Any) -> Any:
    """What the object gives by PyTorch's protocol. A module's tensors are kept in any case."""
    return it.get_extra_state() if has_extra_state(it) else it.state_dict()


def load_own_state(it: Any, state: Any) -> None:
    it.set_extra_state(state) if has_extra_state(it) else it.load_state_dict(state)


def has_extra_state(it: Any) -> bool:
    cls, module = type(it), torch.nn.Module
    return (
        issubclass(cls, module)
        and cls.get_extra_state is not module.get_extra_state
        and cls.set_extra_state is not module.set_extra_state
    )


def describes_itself(it: object) -> bool:
    """Whether `own_state` can stand in for what cannot be seen in the object. The methods that
    PyTorch's base classes have know nothing of what a subclass adds."""
    if isinstance(it, torch.jit.ScriptModule) or has_extra_state(it):
        return True
    bases = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    cls = type(it)
    return (
        not issubclass(cls, bases)
        and hasattr(cls, "state_dict")
        and hasattr(cls, "load_state_dict")
    )
