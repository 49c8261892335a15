"""All that a program can reach, as it was built. A commit says what differs from this."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from meshd.errors import InputError
from meshd.program.context import MemberState
from meshd.torch._memory import Block, Window, is_dense, locate
from meshd.torch._objects import BYTES, inner_state
from meshd.torch._reach import Found, Reach, gradient_of, own_modules
from meshd.torch._values import Names

RANDOM_STATE = "torch.random"


@dataclass(frozen=True, slots=True)
class BuiltBlock:
    block: Block
    name: str  # its first window's path and layout, so that a block of another layout is another
    digest: int | None  # None if a `state_dict` has all of it, since that is always stored


def digest_of(block: Block) -> int:
    return xxhash.xxh3_128_intdigest(block.bytes().data)


def fills(found: Found, block: Block, window: Window) -> bool:
    """Whether this is a `state_dict`'s tensor, and storing it stores its whole block."""
    return found.replicated is not None and window.covers(block.size_bytes)


def marks_of(it: Any) -> tuple[Any, ...]:
    """Equal for as long as what an object has beside its attributes and items is as it was. The
    values in a block do not count."""
    if isinstance(it, BYTES):
        return (inner_state(it),)
    where: tuple[Any, ...] = ()
    if is_dense(it):
        block, window = locate(it)
        where = block.span, window
    if isinstance(it, torch.Tensor):
        return where or it._version, it.requires_grad, id(gradient_of(it))
    if isinstance(it, np.ndarray) and not where:
        return tuple(map(id, it.flat))
    return where


def hooks_of(it: Any) -> int:
    if not isinstance(it, torch.Tensor):
        return 0
    return len(it._backward_hooks or ()) + len(it._post_accumulate_grad_hooks or ())


def _options_of(group: dict[str, Any]) -> dict[str, str]:
    """Those that are numbers, or pairs of them as `betas` is."""
    return {
        key: repr(value)
        for key, value in group.items()
        if all(isinstance(it, int | float) for it in (value if type(value) is tuple else [value]))
    }


class Built:
    def __init__(self, program: Any, state: MemberState) -> None:
        self._program = program
        self._taken_names = {RANDOM_STATE, *state.layout.arrays}  # the program's own, so far
        self._modules = own_modules(str(program.ctx.folder))
        self._view = Block(np.frombuffer(state.view, np.uint8))
        self.objects = {id(found.it): found for found in self.reach()}
        self.by_path = {found.path: found.it for found in self.objects.values()}
        for found in self.objects.values():
            if torch.nn.parameter.is_lazy(found.it):
                raise InputError(
                    f"{found.path} has no shape yet; run one batch through the model in build"
                )
        self.marks = {key: marks_of(found.it) for key, found in self.objects.items()}
        self.hooks = {key: hooks_of(found.it) for key, found in self.objects.items()}
        self.names = Names(self._modules, {type(found.it) for found in self.objects.values()})
        self.blocks = self._find_blocks()
        self.settings = xxhash.xxh3_64_hexdigest(ascii(program.ctx.config).encode())
        self.options = {
            found.path: [_options_of(group) for group in found.it.param_groups]
            for found in self.objects.values()
            if isinstance(found.it, torch.optim.Optimizer)
        }
        self.outline = {
            found.path: outline for found in self.objects.values() if (outline := _outline(found))
        }

    def reach(self) -> Reach:
        """What the program can reach now."""
        return Reach(self._program, self._modules, set(self._taken_names))

    def is_kept_elsewhere(self, block: Block) -> bool:
        return block.is_a_file or 0 <= block.address - self._view.address < self._view.size_bytes

    def _find_blocks(self) -> dict[tuple[int, int], BuiltBlock]:
        windows = [(it, *locate(it.it)) for it in self.objects.values() if is_dense(it.it)]
        filled = {block.span for found, block, window in windows if fills(found, block, window)}
        blocks = {}
        for found, block, window in windows:
            if block.size_bytes and block.span not in blocks:
                name = f"{found.path} {' '.join(map(str, window))} {block.size_bytes}"
                is_stored = block.span in filled or self.is_kept_elsewhere(block)
                blocks[block.span] = BuiltBlock(
                    block, name, None if is_stored else digest_of(block)
                )
        return blocks


def _outline(found: Found) -> str | None:
    """An upgrade can take over a commit only if it builds all of these alike."""
    if found.replicated is not None:
        return f"{found.it.dtype} {list(found.it.shape)}"
    if isinstance(found.it, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return type(found.it).__name__
    return None
