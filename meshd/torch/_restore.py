"""Putting a commit's state back into what `build` has just made, in place."""

import json
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from meshd.errors import InputError, Reshaped
from meshd.program.keeper import SavedState
from meshd.torch import _objects as objects
from meshd.torch._built import RANDOM_STATE, Built
from meshd.torch._capture import (
    DESCRIPTION_BLOB,
    SMALL_BLOCKS_BLOB,
    VERSION,
    BlockRecord,
    Description,
    Record,
    Value,
    digests_by_attribute,
)
from meshd.torch._memory import Block, Window, new_block, set_values
from meshd.torch._values import FORMS

_MISSING = object()


class _LostGraph(torch.autograd.Function):  # type: ignore[misc]
    """A tensor comes back without the graph that computed it. Let that be no silent loss."""

    @staticmethod
    def forward(ctx: Any, _anchor: Any, block: Block, window: Window, path: str) -> Any:
        ctx.path = path
        return block.tensor(window)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise InputError(
            f"{ctx.path} was computed in an earlier step, and meshd.torch cannot keep its graph. "
            "Call backward in the step that computes a loss: gradients add up, and are kept"
        )


class Restore:
    def __init__(self, built: Built, saved: SavedState, warn: Callable[[str], None]) -> None:
        self._built, self._saved, self._warn = built, saved, warn
        self._description: Description = json.loads(saved.blobs[DESCRIPTION_BLOB])
        self._built_blocks = {it.name: it.block for it in built.blocks.values()}
        self._new: dict[str, Any] = {}

    def run(self) -> None:
        """First the memory and the objects, then what refers to them."""
        description = self._description
        self._check_fit()
        new_options = self._new_options()
        self._blocks = [self._block(record) for record in description["blocks"]]
        self._new = {path: self._make(path, it) for path, it in description["new"].items()}
        records = [(self._new[path], record) for path, record in description["new"].items()]
        for path, record in description["built"].items():
            if path in self._built.by_path:  # an upgrade may have dropped it
                records.append((it := self._built.by_path[path], record))
                if "window" in record:
                    self._move(it, record)
        for name, tensor in description["tensors"].items():
            set_values(self._value(tensor), self._saved.read(name))
        for step in self._set_attributes, self._set_items, self._load_own_state:
            for it, record in reversed(records):
                step(it, record)
        for option in new_options:
            self._apply(*option)

        RemovableHandle.next_id = max(RemovableHandle.next_id, description["next_hook"])
        python, numpy = description["generators"]
        random.setstate(objects.python_generator_state(python))
        np.random.set_state(numpy)
        torch.set_rng_state(torch.from_numpy(self._saved.read(RANDOM_STATE)))

    def _check_fit(self) -> None:
        if (version := self._description["version"]) != VERSION:
            raise InputError(
                f"the PyTorch state has format version {version}, and this meshd reads up to "
                f"{VERSION}; upgrade meshd"
            )
        old, new = self._description["outline"], self._built.outline
        for path in old | new:
            if old.get(path) != new.get(path):
                raise Reshaped(
                    f"{path!r} was {old.get(path, 'not there')} and is {new.get(path, 'gone')}; "
                    "saved state fits only the modules and optimisers that it was saved with"
                )
        as_built = [(it.name, it.digest) for it in self._built.blocks.values() if it.digest]
        for attribute, digest in digests_by_attribute(as_built).items():
            if self._description["as_built"].get(attribute, digest) != digest:
                self._warn(f"build has made other values for {attribute} than it did before")

    def _new_options(self) -> list[tuple[str, int, str, str, Any]]:
        """Those of optimisers that other settings have changed, as they do under `--from`."""
        if self._description.get("settings", self._built.settings) == self._built.settings:
            return []
        return [
            (path, index, key, was[key], self._built.by_path[path].param_groups[index][key])
            for path, groups in self._built.options.items()
            for index, (was, now) in enumerate(
                zip(self._description["options"].get(path, ()), groups, strict=False)
            )
            for key in now
            if was.get(key, now[key]) != now[key] and key != "initial_lr"
        ]

    def _apply(self, path: str, index: int, key: str, as_built_before: str, value: Any) -> None:
        group = self._built.by_path[path].param_groups[index]
        if repr(group[key]) == as_built_before and not (key == "lr" and "initial_lr" in group):
            group[key] = value
        else:
            self._warn(
                f"the settings give {path} {key}={value}, but a scheduler or the program has taken "
                f"charge of that, so it stays {group[key]}; change it in `step`"
            )

    def _block(self, record: BlockRecord) -> Block:
        size_bytes = record["size_bytes"]
        block = self._built_blocks.get(record.get("built", "")) or new_block(size_bytes)
        if "array" in record:
            block.bytes()[:] = self._saved.read(record["array"]).reshape(-1).view(np.uint8)
        elif "small_at" in record:
            small = self._saved.blobs[SMALL_BLOCKS_BLOB]
            block.bytes()[:] = np.frombuffer(small, np.uint8, size_bytes, record["small_at"])
        return block

    def _find(self, name: str) -> Any:
        if (it := self._built.names.find(name)) is None:
            raise Reshaped(f"the state names {name}, which is not among what the program can keep")
        return it

    def _make(self, path: str, record: Record) -> Any:
        if "window" not in record:
            return objects.blank(self._find(record["cls"]), record["argument"])
        block, window = self._blocks[record["block"]], Window(*self._value(record["window"]))
        if "requires_grad" not in record:
            return block.array(window)
        if record["in_graph"]:
            return _LostGraph.apply(torch.zeros(0, requires_grad=True), block, window, path)
        cls, tensor = self._find(record["cls"]), block.tensor(window)
        return torch.Tensor._make_subclass(cls, tensor, record["requires_grad"])

    def _move(self, tensor: Any, record: Record) -> None:
        if tensor.is_leaf:
            tensor.grad, tensor.requires_grad = None, False
        tensor.data = self._blocks[record["block"]].tensor(Window(*self._value(record["window"])))
        if tensor.is_leaf:
            tensor.requires_grad = record["requires_grad"]

    def _set_attributes(self, it: Any, record: Record) -> None:
        for name in record.get("deleted", ()):
            objects.delete_attribute(it, name)
        for name, saved in record.get("attributes", {}).items():
            if (value := self._value(saved)) is not _MISSING:
                objects.set_attribute(it, name, value)
        if "inner" in record:
            objects.set_inner_state(it, record["inner"])
        if "training" in record:
            it.training = record["training"]
        if record.get("grad") and (gradient := self._value(record["grad"])) is not _MISSING:
            it.grad = gradient

    def _set_items(self, it: Any, record: Record) -> None:
        """After all attributes, since a key's hash may depend on its own."""
        if "items" not in record:
            return
        items = [self._value(item) for item in record["items"]]
        if isinstance(it, dict):  # an entry that was left out stays as it was built
            built = dict(objects.pairs(objects.items_of(it)))
            entries = [
                (k, built.get(k, v) if v is _MISSING else v) for k, v in objects.pairs(items)
            ]
            items = [
                part
                for k, v in entries
                if k is not _MISSING and v is not _MISSING
                for part in (k, v)
            ]
        objects.set_items(it, [None if item is _MISSING else item for item in items])

    def _load_own_state(self, it: Any, record: Record) -> None:
        if "own" in record:
            objects.load_own_state(it, self._value(record["own"]))

    def _value(self, value: Value) -> Any:
        match value:
            case ["left out"]:
                return _MISSING
            case ["built", path]:
                if path not in self._built.by_path:
                    self._warn(f"the state refers to {path}, which build has not made this time")
                return self._built.by_path.get(path, _MISSING)
            case ["new", path]:
                return self._new[path]
            case ["name", name]:
                return self._find(name)
            case ["sparse", *parts]:
                indices, values, shape, is_coalesced = map(self._value, parts)
                return torch.sparse_coo_tensor(
                    indices, values, shape, check_invariants=True, is_coalesced=is_coalesced
                )
            case [form, *parts]:
                parts = [self._value(part) for part in parts]
                return FORMS[form].make(*(None if it is _MISSING else it for it in parts))
        return value
