"""A whole group's collectives: numpy arrays in, native rounds underneath, numpy arrays out."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshd import native
from meshd.native import BARRIER, BROADCAST, DONE, GATHER, MISMATCH, STAMP_ONLY, UNFIT, UNFOLDED
from meshd.relay.communicator import Communicator
from meshd.relay.exchange import (
    OPERATIONS,
    Exchange,
    Mismatch,
    check_out,
    dtype_of,
    fold_into,
    numbers,
    operation_of,
    park,
    plain,
)
from meshd.text import name_ranks

_SHARED_OUT_BYTES = 256 << 10  # from here on, a relay is spared copying all of `x` to every rank
_NOTHING = np.empty(0, np.uint8)


class Rounds(Communicator):
    """Each of these collectives waits for all ranks."""

    def __init__(self, exchange: Exchange) -> None:
        _, (size, _, _, relayed) = exchange.place()
        super().__init__(exchange, tuple(range(size)))
        self._shares_by_message = relayed and size > 2  # direct rounds share a fold out themselves
        # The simulator and traces watch each call, and so may a program that wraps the method.
        if isinstance(exchange, native.Exchange) and type(self).allreduce is _UNWRAPPED_ALLREDUCE:
            self.allreduce = exchange.quick_allreduce(self)  # type: ignore[method-assign]

    def _forbid_messages(self) -> None:
        super()._forbid_messages()
        self._shares_by_message = False

    async def allreduce(
        self, x: ArrayLike, *, op: str = "sum", out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Fold every member's `x` in rank order, with "sum", "min" or "max". `out` may be `x`."""
        if type(x) is not np.ndarray:
            x = numbers(x)
        if out is None:
            out = np.empty(x.shape, x.dtype)
        if op not in OPERATIONS or (self._shares_by_message and x.nbytes >= _SHARED_OUT_BYTES):
            outcome = UNFIT
        else:
            outcome = self._exchange.run(OPERATIONS[op], 0, self._step, x, out)
        if outcome == DONE:
            return out
        if outcome == UNFIT:
            check_out(out, like=x)
            out[...] = await self._allreduce_awkward(plain(x), operation_of(op))
        else:
            await self._see_through(outcome)
        return out

    async def _allreduce_awkward(self, x: NDArray[Any], operation: int) -> NDArray[Any]:
        """For a layout, a dtype or a size that is not simply folded in rounds."""
        if self._shares_by_message and x.nbytes >= _SHARED_OUT_BYTES:
            await self._see_through(self._exchange.run(operation | STAMP_ONLY, 0, self._step, x, x))
            return await self._allreduce_shared_out(x, operation)
        total = np.empty(x.shape, x.dtype)
        if (outcome := self._exchange.run(operation, 0, self._step, x, total)) != UNFIT:
            await self._see_through(outcome)
            return total
        parts = await self._run(operation | UNFOLDED, 0, x, (self.size, *x.shape))
        for rank in range(1, self.size):
            fold_into(operation, parts[0, ...], parts[rank, ...])
        return parts[0, ...]

    async def allgather(self, x: ArrayLike) -> NDArray[Any]:
        """Every member's `x`, along a new first axis of ranks."""
        x = plain(x)
        return await self._run(GATHER, 0, x, (self.size, *x.shape))

    async def broadcast(self, x: ArrayLike, root: int = 0) -> NDArray[Any]:
        """The `x` of rank `root`. The others pass one of the same shape and dtype."""
        if root not in range(self.size):
            self._checked(root, "root")
        x = plain(x)
        return await self._run(BROADCAST, int(root), x, x.shape)

    async def barrier(self) -> None:
        """Return once every member has called this."""
        await self._run(BARRIER, 0, _NOTHING, (self.size, 0))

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
        for rank in range(self.size):
            ranks_by_stamp.setdefault(self._exchange.stamp(rank), []).append(rank)
        calls = (
            f"{name_ranks(ranks)} called {describe_round(*stamp[3:8])} in step {stamp[1]}"
            for stamp, ranks in ranks_by_stamp.items()
        )
        return f"collectives do not match in round {self._exchange.round()}: {'; '.join(calls)}"


_UNWRAPPED_ALLREDUCE = Rounds.allreduce


def describe_round(operation: int, root: int, code: int, ndim: int, shape: tuple[int, ...]) -> str:
    if operation == BARRIER:
        return "barrier()"
    array = f"{dtype_of(code)} {shape[:ndim]}" + ("..." if ndim > len(shape) else "")
    for name, known in OPERATIONS.items():
        if operation == known:
            return f"allreduce({array}, op={name!r})"
    return f"allgather({array})" if operation == GATHER else f"broadcast({array}, root={root})"
