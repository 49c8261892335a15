"""The memory behind tensors and numpy's arrays.

Each is a window on a block, and windows that share a block must share it again after a restore.
Memory is reached by its address, because `Tensor.numpy` would forbid resizing the tensor for good.
"""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_STAND_INS = {1: "u1", 2: "u2", 4: "u4", 8: "u8"}  # by size, for the types that numpy lacks
_NUMPY_TYPES = {getattr(torch, it.name, None): it for it in map(np.dtype, "?bBhHiIlLefdFD")}


class Window(NamedTuple):
    dtype: Any  # torch's or numpy's
    offset: int  # in bytes, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def covers(self, size_bytes: int) -> bool:
        """Whether it shows each byte of a block of that size exactly once."""
        reached = self.dtype.itemsize
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length != 1 and stride != reached:
                return False
            reached *= length
        return bool(reached == size_bytes)


class Block:
    def __init__(self, holder: Any) -> None:
        """`holder` is a storage of torch's, or an array whose memory is not another's."""
        self.holder = holder
        self.address, self.size_bytes = self.span = self._span_now()

    def _span_now(self) -> tuple[int, int]:
        if isinstance(holder := self.holder, np.ndarray):
            last = sum((n - 1) * step for n, step in zip(holder.shape, holder.strides, strict=True))
            return holder.ctypes.data, last + holder.itemsize if holder.size else 0
        return holder.data_ptr(), holder.nbytes()

    @property
    def has_moved(self) -> bool:
        return self._span_now() != self.span

    @property
    def is_a_file(self) -> bool:
        return isinstance(self.holder, np.memmap)

    def bytes(self) -> NDArray[np.uint8]:
        if not self.size_bytes:
            return np.empty(0, np.uint8)
        memory: Any = (ctypes.c_char * self.size_bytes).from_address(self.address)
        memory.holder = self.holder  # so that it lives as long as the array does
        return np.frombuffer(memory, np.uint8)

    def array(self, window: Window) -> NDArray[Any]:
        dtype = window.dtype
        if isinstance(dtype, torch.dtype):
            dtype = _NUMPY_TYPES.get(dtype) or np.dtype(_STAND_INS[dtype.itemsize])
        if dtype.hasobject:
            raise ValueError("bytes cannot be taken for Python's objects")
        if not math.prod(window.shape):
            return np.empty(window.shape, dtype)
        return np.ndarray(window.shape, dtype, self.bytes(), window.offset, window.strides)

    def tensor(self, window: Window) -> Any:
        self.array(window)  # which checks that the window lies in the block
        storage, size = self.holder, window.dtype.itemsize
        if isinstance(storage, np.ndarray):
            storage = torch.from_numpy(self.bytes()).untyped_storage()
        strides = [stride // size for stride in window.strides]
        empty = torch.empty(0, dtype=window.dtype)
        return empty.set_(storage, window.offset // size, window.shape, strides)


def new_block(size_bytes: int) -> Block:
    return Block(torch.zeros(size_bytes, dtype=torch.uint8).untyped_storage())


def is_dense(it: Any) -> bool:
    """Whether it is a window on a block, and nothing more."""
    if isinstance(it, np.ndarray):
        return not it.dtype.hasobject
    return (
        isinstance(it, torch.Tensor)
        and not torch.nn.parameter.is_lazy(it)
        and it.is_cpu
        and it.layout is torch.strided
        and not (it.is_quantized or it.is_nested or it.is_conj() or it.is_neg())
        and type(it).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def locate(it: Any) -> tuple[Block, Window]:
    if isinstance(it, torch.Tensor):
        size = it.element_size()
        strides = tuple(stride * size for stride in it.stride())
        window = Window(it.dtype, it.storage_offset() * size, tuple(it.shape), strides)
        return Block(it.untyped_storage()), window
    root = base = it
    while not isinstance(base, torch.Tensor | None):
        root, base = base if isinstance(base, np.ndarray) else root, getattr(base, "base", None)
    block = Block(root if base is None else base.untyped_storage())
    return block, Window(it.dtype, it.ctypes.data - block.address, it.shape, it.strides)


def values_of(block: Block, window: Window) -> NDArray[Any]:
    """Contiguous, and a copy only if it must be. numpy has no bfloat16, so that becomes the
    float32 of the same value, whose upper half it is."""
    values = np.asarray(block.array(window), order="C")
    if window.dtype is torch.bfloat16:
        wide = values.astype(np.uint32)
        return np.left_shift(wide, 16, out=wide).view(np.float32)
    return values


def set_values(tensor: Any, values: NDArray[Any]) -> None:
    block, window = locate(tensor)
    if tensor.dtype is torch.bfloat16:
        values = (values.view(np.uint32) >> 16).astype(np.uint16)
    np.copyto(block.array(window), values.reshape(window.shape), casting="no")
