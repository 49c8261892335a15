"""A member's collectives: numpy arrays in, native rounds underneath, numpy arrays out."""

import types
from collections.abc import Generator
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshd import native
from meshd.mailbox.region import map_whole
from meshd.native import BARRIER, BROADCAST, DONE, GATHER, MAX, MIN, MISMATCH, SUM, UNFIT, UNFOLDED
from meshd.relay.links import ROUND_BOUND_S, Link, slot_bytes
from meshd.text import name_ranks

PARKED = object()  # what a coroutine yields when a round's bound has run out

_OPERATIONS = {"sum": SUM, "min": MIN, "max": MAX}
_UFUNCS: dict[int, np.ufunc] = {SUM: np.add, MIN: np.minimum, MAX: np.maximum}
_CHEAP_COPY_BYTES = 4096  # up to here, copying and folding in place beats a second array
_NOTHING = np.empty(0, np.uint8)


class Mismatch(BaseException):
    """Ranks made different calls in one round. A program's `except Exception` must not hide it."""


class Exchange(Protocol):
    """What collectives need of `native.Exchange`. The simulator's waits on a virtual clock."""

    def run(self, operation: int, root: int, step: int, x: object, out: object, /) -> int: ...
    def resume(self) -> int: ...
    def round(self) -> int: ...
    def stamp(self, rank: int, /) -> tuple[Any, ...]: ...


@types.coroutine
def park() -> Generator[object, None, None]:
    yield PARKED


def join(
    fds: list[int], rank: int, size: int, link: Link, epoch: int, *, spin: bool,
    slot: int | None = None, bound_s: float = ROUND_BOUND_S,
) -> native.Exchange:  # fmt: skip
    """Attach to the descriptors of `Links.fds_for`, which must stay open."""
    if link is Link.RELAY and size > 1:
        pages, relay_fd = [map_whole(fds[0])] * size, fds[1]
    else:
        pages, relay_fd = [map_whole(fd) for fd in fds], -1
    slot = slot or slot_bytes(size, link)
    return native.Exchange(pages, slot, rank, epoch, relay_fd, bound_s, spin)


class Rounds:
    """Every collective waits for all ranks, and the caller owns its result."""

    def __init__(self, exchange: Exchange, size: int) -> None:
        self._exchange = exchange
        self._size = size
        self._step = 0  # goes into each stamp

    async def allreduce(
        self, x: ArrayLike, *, op: str = "sum", out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Fold every member's `x` in rank order, with "sum", "min" or "max". `out` may be `x`."""
        if out is None:
            x = np.asarray(x)
            if x.nbytes <= _CHEAP_COPY_BYTES:
                out = x = x.copy()
            else:
                out = np.empty(x.shape, x.dtype)
        try:
            outcome = self._exchange.run(_OPERATIONS[op], 0, self._step, x, out)
        except KeyError:
            raise ValueError(f"op must be 'sum', 'min' or 'max', not {op!r}") from None
        if outcome == DONE:
            return out
        if outcome == UNFIT:
            await self._allreduce_awkward(np.asarray(x), _OPERATIONS[op], out)
        else:
            await self._see_through(outcome)
        return out

    async def _allreduce_awkward(self, x: NDArray[Any], operation: int, out: NDArray[Any]) -> None:
        """For a layout or a dtype that the native fold does not take."""
        if not isinstance(out, np.ndarray) or (out.dtype, out.shape) != (x.dtype, x.shape):
            raise ValueError(f"`out` must be an array like `x`: {x.dtype} with shape {x.shape}")
        if not out.flags.writeable:
            raise ValueError("`out` is read-only")
        x = _plain(x)
        total = np.empty(x.shape, x.dtype)
        outcome = self._exchange.run(operation, 0, self._step, x, total)
        if outcome == UNFIT:
            parts = await self._run(operation | UNFOLDED, 0, x, (self._size, *x.shape))
            total = parts[0, ...]
            with np.errstate(all="ignore"):
                for part in parts[1:]:
                    _UFUNCS[operation](total, part, out=total)
        else:
            await self._see_through(outcome)
        out[...] = total

    async def allgather(self, x: ArrayLike) -> NDArray[Any]:
        """Every member's `x`, along a new first axis of ranks."""
        x = _plain(x)
        return await self._run(GATHER, 0, x, (self._size, *x.shape))

    async def broadcast(self, x: ArrayLike, root: int = 0) -> NDArray[Any]:
        """The `x` of rank `root`. The others pass one of the same shape and dtype."""
        if root not in range(self._size):
            raise ValueError(f"root must be a rank from 0 to {self._size - 1}, not {root!r}")
        x = _plain(x)
        return await self._run(BROADCAST, int(root), x, x.shape)

    async def barrier(self) -> None:
        """Return once every member has called this."""
        await self._run(BARRIER, 0, _NOTHING, (self._size, 0))

    async def _run(
        self, operation: int, root: int, x: NDArray[Any], shape: tuple[int, ...]
    ) -> NDArray[Any]:
        result = np.empty(shape, x.dtype)
        outcome = self._exchange.run(operation, root, self._step, x, result)
        if outcome != DONE:
            await self._see_through(outcome)
        return result

    async def _see_through(self, outcome: int) -> None:
        while outcome != DONE:
            if outcome == MISMATCH:
                raise Mismatch(self._describe_mismatch())
            await park()
            outcome = self._exchange.resume()

    def _describe_mismatch(self) -> str:
        ranks_by_stamp: dict[Any, list[int]] = {}
        for rank in range(self._size):
            ranks_by_stamp.setdefault(self._exchange.stamp(rank), []).append(rank)
        calls = (
            f"{name_ranks(ranks)} called {_describe(*stamp[3:8])} in step {stamp[1]}"
            for stamp, ranks in ranks_by_stamp.items()
        )
        return f"collectives do not match in round {self._exchange.round()}: {'; '.join(calls)}"


def dtype_of(code: int) -> np.dtype[Any]:
    """C names a dtype by its kind character and its item size."""
    return np.dtype(f"{chr(code >> 8)}{code & 0xFF}")


def _describe(operation: int, root: int, code: int, ndim: int, shape: tuple[int, ...]) -> str:
    if operation == BARRIER:
        return "barrier()"
    array = f"{dtype_of(code)} {shape[:ndim]}" + ("..." if ndim > len(shape) else "")
    for name, known in _OPERATIONS.items():
        if operation == known:
            return f"allreduce({array}, op={name!r})"
    return f"allgather({array})" if operation == GATHER else f"broadcast({array}, root={root})"


def _plain(x: ArrayLike) -> NDArray[Any]:
    x = np.asarray(x)
    if x.dtype.kind not in "biufc":
        raise TypeError(f"collectives take numbers, not {x.dtype}")
    x = np.asarray(x, x.dtype.newbyteorder("="), order="C")
    return x if x.flags.aligned else x.copy()
