"""Describing a program's state for a commit: tensors as named arrays, and the rest as JSON."""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import is_
from types import FunctionType
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
import xxhash
from torch.utils.hooks import RemovableHandle

from meshd.errors import InputError
from meshd.program.keeper import KeptArray, KeptState
from meshd.torch import _objects as objects
from meshd.torch._built import RANDOM_STATE, Built, digest_of, fills, hooks_of, marks_of
from meshd.torch._memory import Block, Window, is_dense, locate, values_of
from meshd.torch._reach import Found, gradient_of
from meshd.torch._values import ATOMS, FORMS, form_of

VERSION = 1
DESCRIPTION_BLOB, SMALL_BLOCKS_BLOB = "torch", "torch.small"
LEFT_OUT = ["left out"]
_SMALL_BYTES = 4096  # a smaller block is no array of its own, unless a `state_dict` has it
_ABSENT = object()

# A value is one of JSON's atoms, or a list that starts with what it is: "built" or "new" and a
# path, "name" and that of a class or function, "sparse", "left out", or one of `FORMS`.
Value = Any


class Record(TypedDict, total=False):
    """All of a new object, or what has changed in a built one."""

    cls: str
    argument: Any  # for `blank`
    attributes: dict[str, Value]
    deleted: list[str]
    items: list[Value]
    inner: Any
    own: Value  # for `load_own_state`
    training: bool  # of a module that has it in compiled code
    block: int
    window: Value
    requires_grad: bool
    in_graph: bool
    grad: Value


class BlockRecord(TypedDict, total=False):
    size_bytes: int
    built: str
    array: str  # its bytes, unless they are small or as built
    small_at: int


class Description(TypedDict):
    version: int
    outline: dict[str, str]
    settings: NotRequired[str]  # a digest
    options: NotRequired[dict[str, list[dict[str, str]]]]  # of each optimiser's groups, as built
    built: dict[str, Record]  # by the path that it was built with
    new: dict[str, Record]
    blocks: list[BlockRecord]
    tensors: dict[str, Value]  # by the name of the array that has its values
    as_built: dict[str, str]  # by attribute: a digest of the blocks that are not stored
    generators: list[Any]  # the global ones of `random` and `np.random`
    next_hook: int  # a hook with a number that is in use would replace the other


def digests_by_attribute(blocks: list[tuple[str, int]]) -> dict[str, str]:
    digests: dict[str, Any] = defaultdict(xxhash.xxh3_64)
    for name, digest in sorted(blocks):
        digests[attribute_of(name)].update(digest.to_bytes(16))
    return {attribute: it.hexdigest() for attribute, it in digests.items()}


def attribute_of(block_name: str) -> str:
    return block_name.replace(" ", ".").partition(".")[0]


class Capture:
    """It walks the program once. An object's record may find more objects, which come later."""

    def __init__(self, built: Built, warn: Callable[[str], None]) -> None:
        self._built, self._warn = built, warn
        self._reach = built.reach()
        self._records: dict[int, Record] = defaultdict(Record)
        self._windows: dict[object, list[tuple[Found, Block, Window]]] = defaultdict(list)
        self._always: set[int] = set()
        self._arrays: dict[str, KeptArray] = {}
        self._tensors: dict[str, Value] = {}
        self._small = bytearray()

    def run(self) -> KeptState:
        for found in self._reach:
            self._describe(found)
        blocks = [
            self._describe_block(index, it) for index, it in enumerate(self._windows.values())
        ]
        self._arrays[RANDOM_STATE] = KeptArray(torch.get_rng_state().numpy(), local=True)
        built, records = self._built.objects, self._records.items()
        as_built = [(it.name, it.digest) for it in self._built.blocks.values() if it.digest]
        description = Description(
            version=VERSION,
            outline=self._built.outline,
            settings=self._built.settings,
            options=self._built.options,
            built={built[key].path: it for key, it in records if it and key in built},
            new={self._reach.found[key].path: it for key, it in records if "cls" in it},
            blocks=blocks,
            tensors=self._tensors,
            next_hook=RemovableHandle.next_id,
            as_built=digests_by_attribute(as_built),
            generators=[random.getstate(), np.random.get_state(legacy=False)],
        )
        text = json.dumps(
            description, separators=(",", ":"), default=lambda it: it.tolist()
        ).encode()
        return KeptState(
            self._arrays, {DESCRIPTION_BLOB: text, SMALL_BLOCKS_BLOB: bytes(self._small)}
        )

    # Objects.

    def _describe(self, found: Found) -> None:
        it, old = found.it, self._built.objects.get(id(found.it))
        if old and type(it) in objects.CONTAINERS and id(it) not in self._always:
            self._describe_contents(found, old, self._records[id(it)])  # a shortcut: most are such
            return
        if self._is_resource(it) or form_of(type(it)):
            return
        if isinstance(it, Iterator) and not self._reach.is_own(it):
            self._cannot_keep(found, "an iterator, which does not tell where it is")
            return
        if not old and not self._can_make(it):
            return  # `_value` decides, wherever it is held
        record = self._records[id(it)]
        if not old:
            record["cls"] = self._built.names.name_of(type(it)) or ""
            record["argument"] = objects.blank_argument(it)
        if isinstance(it, torch.optim.Optimizer):
            self._always.update(map(id, found.attributes.get("param_groups", ())))
        if id(it) in self._always or isinstance(it, torch.optim.lr_scheduler.LRScheduler):
            old = None  # as in a `state_dict`, even what is unchanged outlasts an upgrade
        self._describe_contents(found, old, record)
        self._describe_compiled_part(found, record)

    def _describe_contents(self, found: Found, old: Found | None, record: Record) -> None:
        before, items = (old.attributes, old.items) if old else ({}, [])
        if not (before or items or found.attributes or found.items):
            return
        if changed := [n for n, it in found.attributes.items() if before.get(n, _ABSENT) is not it]:
            record["attributes"] = {n: self._value(found.attributes[n], found, n) for n in changed}
        if deleted := [name for name in before if name not in found.attributes]:
            record["deleted"] = deleted
        if len(items) != len(found.items) or not all(map(is_, items, found.items)):
            record["items"] = [self._value(it, found, n) for n, it in enumerate(found.items)]

    def _describe_compiled_part(self, found: Found, record: Record) -> None:
        it, marks = found.it, self._built.marks.get(id(found.it))
        has_changed = marks is None or marks != marks_of(it)
        if hooks_of(it) != self._built.hooks.get(id(it), 0):
            self._cannot_keep(found, "a tensor whose hooks have changed since build")
        if isinstance(it, torch.jit.ScriptModule):
            record["training"] = it.training
        if objects.has_extra_state(it):
            self._ask_for_own_state(found)
        if is_dense(it):
            block, window = locate(it)
            self._windows[block.span if block.size_bytes else id(it)].append((found, block, window))
            if has_changed or self._built_block(block) is None:
                self._describe_window(found, window, record)
        elif isinstance(it, objects.GENERATORS) or (has_changed and isinstance(it, objects.BYTES)):
            record["inner"] = objects.inner_state(it)
        elif has_changed:
            if marks is not None:
                self._cannot_keep(found, f"{_name_kind(it)} that has changed since build")
        elif not (objects.transparent_base(type(it)) or callable(it) or marks):
            self._ask_a_holder(found)  # compiled code may have changed it

    def _describe_window(self, found: Found, window: Window, record: Record) -> None:
        it = found.it
        if isinstance(it, np.ndarray) and id(it) in self._built.objects:
            if marks_of(it) != self._built.marks[id(it)]:
                self._cannot_keep(found, "an array that was reshaped or resized in place")
            return
        record["window"] = _window_value(window)
        if isinstance(it, torch.Tensor):
            record["requires_grad"], record["in_graph"] = it.requires_grad, not it.is_leaf
            record["grad"] = self._value(gradient_of(it), found, "grad")

    def _is_resource(self, it: Any) -> bool:
        """A scheduler wraps its optimiser's `step`, but only to warn of calls out of order."""
        is_for_a_warning = type(it) is FunctionType and hasattr(it, "_wrapped_by_lr_sched")
        is_foreign = not self._reach.is_own(it)
        return is_foreign and (is_for_a_warning or objects.belongs_to_the_process(type(it)))

    def _can_make(self, it: Any) -> bool:
        cls = type(it)
        if isinstance(it, np.ndarray):
            return cls is np.ndarray and is_dense(it)
        if self._built.names.name_of(cls) is None:
            return False
        if isinstance(it, objects.GENERATORS + objects.BYTES):
            return cls in objects.GENERATORS + objects.BYTES or cls.__module__.startswith("numpy.")
        is_lost = isinstance(it, Iterator) and not self._reach.is_own(it)
        return is_dense(it) or bool(objects.transparent_base(cls) and not is_lost)

    def _value(self, it: Any, holder: Found, key: object) -> Value:
        if type(it) in ATOMS:
            return it
        is_long = isinstance(it, tuple | bytes) and len(it) > _SMALL_BYTES
        if (old := self._built.objects.get(id(it))) and (is_long or not form_of(type(it))):
            return ["built", old.path]
        path = str(key) if holder.path == "self" else f"{holder.path}.{key}"
        if not (found := self._reach.add(it, path, holder)) or self._is_resource(it):
            return LEFT_OUT
        if form := form_of(type(it)):
            parts = [self._value(part, found, n) for n, part in enumerate(FORMS[form].parts(it))]
            return [form, *parts]
        if isinstance(it, torch.Tensor) and it.layout is torch.sparse_coo and it.is_leaf:
            parts = [it._indices(), it._values(), it.shape, it.is_coalesced()]
            return ["sparse", *(self._value(part, found, n) for n, part in enumerate(parts))]
        if callable(it) and (name := self._built.names.name_of(it)):
            return ["name", name]
        if self._can_make(it):
            return ["new", found.path]
        if not isinstance(it, Iterator):
            self._cannot_keep(found, f"{_name_kind(it)} that was made after build")
        return LEFT_OUT

    # What cannot be seen into.

    def _ask_for_own_state(self, found: Found) -> None:
        if "own" not in (record := self._records[id(found.it)]):
            record["own"] = None
            record["own"] = self._value(objects.own_state(found.it), found, "state_dict")

    def _ask_a_holder(self, found: Found) -> bool:
        """Whether an object on the way to it has PyTorch's protocol, which must then do."""
        while holder := found.holder:
            if found.path.startswith(f"{holder.path}.state_dict"):
                return False  # it is what that protocol has given us
            if objects.describes_itself(holder.it):
                self._ask_for_own_state(holder)
                return True
            found = holder
        return False

    def _cannot_keep(self, found: Found, what: str) -> None:
        if self._ask_a_holder(found):
            return
        trouble = f"meshd.torch cannot keep {found.path}, {what}"
        if found.holder and found.holder.in_library:
            self._warn(f"{trouble}; after a crash it is as build left it")
            return
        remedy = (
            "Choose each step's batch by ctx.step, as docs/guides/pytorch.md shows for a DataLoader"
            if isinstance(found.it, Iterator)
            else "Make it in build and leave it alone, or hold it in an object that has "
            "state_dict and load_state_dict"
        )
        raise InputError(
            f"{trouble}. {remedy}. If no result depends on it, name it in the class's `not_state`"
        )

    # Memory.

    def _built_block(self, block: Block) -> Any:
        built = self._built.blocks.get(block.span)
        return built if built and not built.block.has_moved else None

    def _describe_block(
        self, index: int, windows: list[tuple[Found, Block, Window]]
    ) -> BlockRecord:
        first, block, _ = windows[0]
        record = BlockRecord(size_bytes=block.size_bytes)
        if built := self._built_block(block):
            record["built"] = built.name
        for found, its_block, window in windows:
            if "window" in (its := self._records[id(found.it)]):
                its["block"] = index
            if found.replicated is not None:
                values = values_of(its_block, window)
                self._arrays[found.path] = KeptArray(values, not found.replicated)
                self._tensors[found.path] = self._value(found.it, found, "")
        if any(fills(*it) for it in windows):
            return record
        if built and (self._built.is_kept_elsewhere(block) or built.digest == digest_of(block)):
            return record
        if block.size_bytes < _SMALL_BYTES:
            record["small_at"] = len(self._small)
            self._small += block.bytes().data
            return record
        for found, _, window in windows:  # under the name and in the shape that the user knows
            values = block.array(window)
            if (
                window.covers(block.size_bytes)
                and values.flags.c_contiguous
                and _is_numbers(values)
            ):
                record["array"] = found.path
                break
        else:
            record["array"], values = self._reach.unique(f"{first.path}.bytes"), block.bytes()
        self._arrays[record["array"]] = KeptArray(values, local=True)
        return record


@lru_cache(maxsize=4096)
def _window_value(window: Window) -> Value:
    """What `Capture._value` would give, without the cost of finding and naming each part."""

    def value(it: Any) -> Value:
        if form := form_of(type(it)):
            return [form, *map(value, FORMS[form].parts(it))]
        return ["name", "builtins:tuple"] if it is tuple else it

    return value(tuple(window))


def _is_numbers(values: Any) -> bool:
    return values.dtype.kind in "biufc" and values.dtype.isnative


def _name_kind(it: Any) -> str:
    if isinstance(it, torch.Tensor):
        return f"a tensor of {it.dtype} and {it.layout} on {it.device}"
    return f"a {type(it).__name__}"
