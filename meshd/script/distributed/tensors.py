"""A tensor's bytes, and how to fold them."""

from functools import cache, partial
from typing import Any

import torch

from meshd import native
from meshd.script import marks
from meshd.script.team import Fold

_IN_C = {"SUM": native.SUM, "MIN": native.MIN, "MAX": native.MAX}
_IN_TORCH = {
    "SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum,
    "BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor,
}  # fmt: skip


@cache
def _code_of(dtype: Any) -> int:
    kind = "f" if dtype.is_floating_point else "c" if dtype.is_complex else "i"
    special = {"bool": "b", "bfloa": "B", "uint8": "u", "uint1": "u", "uint3": "u", "uint6": "u"}
    return marks.dtype_code(
        special.get(str(dtype).removeprefix("torch.")[:5], kind), dtype.itemsize
    )


class Flat:
    """A tensor's elements in order: its own memory if it lies that way, or else a copy."""

    def __init__(self, tensor: Any) -> None:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            raise RuntimeError(
                f"meshd moves dense tensors on the CPU, not {tensor.layout} ones on {tensor.device}"
            )
        self._tensor = self._plain = plain = tensor
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            self._plain = plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
        address, size = plain.data_ptr(), plain.nbytes
        if size and (not address or plain.untyped_storage().nbytes() < size):
            raise RuntimeError(f"this {type(tensor).__name__} has no memory of its own to move")
        self.bytes = memoryview(native.Memory()._point_at(plain, address, size, False))
        self.marks = _code_of(tensor.dtype)

    def landed(self) -> None:
        """After its bytes have been written."""
        if self._plain is not self._tensor:
            self._tensor.data.copy_(self._plain)


def name_of(op: Any) -> str:
    return str(getattr(op, "op", op).name)


@cache
def fold_for(name: str, dtype: Any) -> Fold:
    name = "SUM" if name in ("AVG", "PREMUL_SUM") else name
    if name.startswith("B") and (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"ReduceOp.{name} cannot reduce {dtype}")
    return Fold(
        partial(_apply, _IN_TORCH[name], dtype), dtype.itemsize, _code_of(dtype), _IN_C.get(name)
    )


def _apply(function: Any, dtype: Any, left: memoryview, right: memoryview) -> None:
    ours, theirs = (torch.frombuffer(side, dtype=dtype) for side in (left, right))
    is_unsupported = dtype.is_floating_point and dtype.itemsize == 1  # float8 has no arithmetic
    if is_unsupported or (not dtype.is_signed and dtype.itemsize > 1):  # nor have these, in torch
        theirs.copy_(_by_numpy(function, ours, theirs))
    else:
        function(ours, theirs, out=theirs)


def _by_numpy(function: Any, left: Any, right: Any) -> Any:
    import numpy as np

    ufunc = getattr(np, {"mul": "multiply"}.get(function.__name__, function.__name__))
    sides = (side.float() if side.dtype.is_floating_point else side for side in (left, right))
    return torch.from_numpy(ufunc(*(side.numpy() for side in sides)))


def before_reducing(tensor: Any, op: Any) -> Any:
    return tensor * op.__getstate__()[1] if name_of(op) == "PREMUL_SUM" else tensor


def after_reducing(tensor: Any, name: str, size: int) -> None:
    if name == "AVG":
        is_exact = tensor.dtype.is_floating_point or tensor.dtype.is_complex
        tensor.data.div_(size, rounding_mode=None if is_exact else "trunc")
