"""Messages, and the collectives that are made of them: the uneven ones, and those of subgroups."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from meshd import limits
from meshd.errors import InputError
from meshd.mailbox.view import block_of
from meshd.native import DONE, FOUND, UNFIT
from meshd.relay.exchange import (
    Exchange,
    check_out,
    dtype_of,
    fold_into,
    numbers,
    operation_of,
    park,
    plain,
)

MAX_TAG = 2**63 - 1
OF_COLLECTIVES = 1  # a bit of a message's context, so that no receive takes a collective's

_NOBODY = -1
_MAX_KNOWN_SUBGROUPS = 1024
_LEAST_PART_BYTES = 32 << 10  # of a fold that is shared out
_NOTHING = np.empty(0, np.uint8)
_NO_PARTS: Mapping[int, NDArray[Any]] = {}


class Collective(IntEnum):
    """The low bits of its messages' tag. The others are a hash of what ranks must agree on."""

    GATHER = 0
    SCATTER = 1
    ALLTOALL = 2
    REDUCE_SCATTER = 3
    ALLREDUCE = 4
    ALLGATHER = 5
    BROADCAST = 6
    BARRIER = 7

    def tag(self, root_or_operation: int = 0, like: NDArray[Any] | None = None) -> int:
        form = () if like is None else (ord(like.dtype.kind), like.itemsize, *like.shape)
        return hash((root_or_operation, *form)) << 3 & MAX_TAG | self

    @classmethod
    def of_tag(cls, tag: int) -> "Collective":
        return cls(tag & 7)


class _NoPeers(dict[int | None, int]):
    def __missing__(self, rank: int | None) -> int:
        raise InputError("messages, uneven collectives and subgroups need a step program")


def _no_channel(error: OSError) -> InputError:
    return InputError(f"the system refused a channel's shared memory: {limits.explain(error)}")


class Communicator:
    """Some ranks, in an order. Whoever gets a result owns it."""

    rank: int
    size: int

    def __init__(
        self, exchange: Exchange, ranks: tuple[int, ...], whole: "Communicator | None" = None
    ) -> None:
        """`ranks` are those of the whole group, which is this one unless it is given."""
        own_rank, (self._whole_size, *_) = exchange.place()
        self.rank, self.size = ranks.index(own_rank), len(ranks)
        self._exchange = exchange
        self._ranks = ranks
        self._peers: dict[int | None, int] = {None: _NOBODY} | dict(enumerate(ranks))
        self._whole = whole or self
        self._context = (
            (xxhash.xxh3_64_intdigest(bytes(ranks)) | 2) & ~OF_COLLECTIVES if whole else 0
        )
        # These two count only in the whole group.
        self._step = 0  # goes into each stamp and message
        self._subgroups: dict[tuple[int, ...], Subgroup] = {}

    def subgroup(self, ranks: Iterable[int]) -> "Subgroup":
        """These ranks, in this order, with every collective and message call. Only they call it."""
        listed = list(ranks)
        members = tuple(self._peers[self._checked(rank, "each of `ranks`")] for rank in listed)
        known = self._whole._subgroups
        if members not in known:
            if len(set(members)) < len(members):
                raise ValueError(f"a subgroup lists each rank once, unlike {listed}")
            if self.rank not in listed:
                raise ValueError(f"only its ranks make subgroup({listed}), and this is {self.rank}")
            if len(known) == _MAX_KNOWN_SUBGROUPS:
                del known[next(iter(known))]
            known[members] = Subgroup(self._exchange, members, self._whole)
        return known[members]

    def _forbid_messages(self) -> None:
        """A worker that takes over a dead one's mailbox could not go on with its channels."""
        self._peers = _NoPeers()

    def _checked(self, rank: Any, name: str) -> int:
        if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < self.size:
            scope = "" if self._whole is self else f" of subgroup({list(self._ranks)})"
            raise ValueError(
                f"{name} must be a rank{scope} from 0 to {self.size - 1}, not {rank!r}"
            )
        return operator.index(rank)

    # Messages.

    async def send(self, x: ArrayLike, to: int, *, tag: int = 0) -> None:
        """Return once `x` may be changed. It may wait for room, but never for the receive."""
        await self.sendrecv(x, self._checked(to, "`to`"), None, tag=tag)

    async def recv(
        self, source: int, *, tag: int = 0, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """The oldest message from `source` with this tag, in the sender's shape and dtype."""
        source = self._checked(source, "`source`")
        return await self.sendrecv(None, None, source, tag=tag, out=out)  # type: ignore[no-any-return]

    async def sendrecv(
        self, x: ArrayLike | None, to: int | None, source: int | None, *, tag: int = 0,
        out: NDArray[Any] | None = None,
    ) -> Any:  # fmt: skip
        """Both at once. Either rank may be None, for nobody. With no source it returns None."""
        peers = self._peers
        try:
            outcome = self._exchange.transfer(
                self._whole._step, self._context, tag, x, peers[to], peers[source], out
            )
        except (KeyError, TypeError, OSError):  # nothing was sent
            outcome = UNFIT
        if outcome == DONE:
            return None if source is None else out
        if outcome == UNFIT:
            return await self._sendrecv_awkward(x, to, source, tag, out)
        return await self._see_transfer_through(outcome, source, out)

    async def _sendrecv_awkward(
        self, x: Any, to: int | None, source: int | None, tag: int, out: NDArray[Any] | None
    ) -> Any:
        """For a mistake, or for arrays that C does not take as they are."""
        to = None if to is None else self._checked(to, "`to`")
        source = None if source is None else self._checked(source, "`source`")
        if not hasattr(tag, "__index__") or not 0 <= operator.index(tag) <= MAX_TAG:
            raise ValueError(f"a tag is an integer from 0 to 2**63 - 1, not {tag!r}")
        x = None if to is None else plain(x)
        if source is None or out is None:
            return await self._transfer(tag, x, to, source, None)
        check_out(out)
        room = np.empty(out.shape, out.dtype.newbyteorder("="))
        out[...] = await self._transfer(tag, x, to, source, plain(room))
        return out

    async def _transfer(
        self, tag: int, x: NDArray[Any] | None, to: int | None, source: int | None,
        out: NDArray[Any] | None,
    ) -> Any:  # fmt: skip
        """Of plain arrays that do not overlap."""
        step, context, peers = self._whole._step, self._context, self._peers
        try:
            outcome = self._exchange.transfer(step, context, tag, x, peers[to], peers[source], out)
        except OSError as error:
            raise _no_channel(error) from None
        return out if outcome == DONE else await self._see_transfer_through(outcome, source, out)

    async def _see_transfer_through(
        self, outcome: int, source: int | None, out: NDArray[Any] | None
    ) -> NDArray[Any] | None:
        exchange, misfit = self._exchange, None
        while outcome != DONE:
            if outcome == FOUND:
                _, code, shape = exchange.found()
                if out is None:
                    exchange.accept(out := np.empty(shape, dtype_of(code)))
                else:
                    exchange.accept(None)
                    misfit = (
                        f"`out` does not fit the message from rank {source}: it is {out.dtype} "
                        f"{out.shape}, and the message is {dtype_of(code)} {shape}"
                    )
            else:
                await park()
            outcome = exchange.resume()
        if misfit:
            raise ValueError(misfit)
        return None if source is None else out

    # Uneven collectives.

    async def gather(self, x: ArrayLike, root: int = 0) -> list[NDArray[Any]] | None:
        """At the root, every rank's `x` in a list. Elsewhere None."""
        root = self._checked(root, "root")
        sources = range(self.size if self.rank == root else 0)
        parts = await self._trade(Collective.GATHER.tag(root), {root: plain(x)}, sources)
        return [parts[rank] for rank in sources] or None

    async def scatter(self, parts: Sequence[ArrayLike] | None, root: int = 0) -> NDArray[Any]:
        """This rank's item of the root's list. The others pass None."""
        root = self._checked(root, "root")
        by_rank = self._by_rank(parts) if self.rank == root else _NO_PARTS
        return (await self._trade(Collective.SCATTER.tag(root), by_rank, (root,)))[root]

    async def alltoall(self, parts: Sequence[ArrayLike]) -> list[NDArray[Any]]:
        """Send `parts[k]` to rank k, and return what each rank has sent here."""
        sent = self._by_rank(parts)
        return list((await self._trade(Collective.ALLTOALL, sent, sent)).values())

    async def reduce_scatter(self, x: ArrayLike, *, op: str = "sum") -> NDArray[Any]:
        """This rank's `np.array_split` part of what `allreduce` gives, with the same bits."""
        x, operation = plain(x), operation_of(op)
        if not x.ndim:
            raise ValueError("reduce_scatter splits the first axis, and a scalar has none")
        parts = {rank: x[block_of(len(x), self.size, rank)] for rank in range(self.size)}
        return await self._fold_parts(Collective.REDUCE_SCATTER.tag(operation, x), operation, parts)

    def _by_rank(self, parts: Sequence[ArrayLike] | None) -> dict[int, NDArray[Any]]:
        if parts is None or hasattr(parts, "keys") or not hasattr(parts, "__len__"):
            raise TypeError(f"`parts` must be a list by rank, not {type(parts).__name__}")
        if len(parts) != self.size:
            raise ValueError(
                f"`parts` must have an item for each of {self.size} ranks, not {len(parts)}"
            )
        return dict(enumerate(map(plain, parts)))

    async def _trade(
        self, tag: int, parts: Mapping[int, NDArray[Any]], sources: Iterable[int],
        outs: Mapping[int, NDArray[Any]] = _NO_PARTS,
    ) -> dict[int, NDArray[Any]]:  # fmt: skip
        """Send each part to its rank, and receive one from each source, all at once."""
        exchange, peers, own = self._exchange, self._peers, self.rank
        sent: list[NDArray[Any] | None] = [None] * self._whole_size
        rooms, received = sent.copy(), {}
        for rank, part in parts.items():
            sent[peers[rank]] = part
        for rank in sources:
            # Until a part comes, the best guess is that it is like the one that goes there.
            like = parts.get(rank, _NOTHING)
            room = outs[rank] if outs else np.empty(like.shape, like.dtype)
            rooms[peers[rank]] = received[rank] = room
        if own in received:
            received[own][...] = parts[own]
        sent[peers[own]] = rooms[peers[own]] = None
        try:
            context = self._context | OF_COLLECTIVES
            outcome = exchange.trade(self._whole._step, context, tag, sent, rooms)
        except OSError as error:
            raise _no_channel(error) from None
        while outcome != DONE:
            if outcome == FOUND:
                source, code, shape = exchange.found()
                received[self._ranks.index(source)] = room = np.empty(shape, dtype_of(code))
                exchange.accept(room)
            else:
                await park()
            outcome = exchange.resume()
        return received

    async def _fold_parts(
        self, tag: int, operation: int, parts: Mapping[int, NDArray[Any]]
    ) -> NDArray[Any]:
        """Send each part to its rank, which folds all that it gets in rank order."""
        sources = range(self.size if self.rank in parts else 0)
        received = await self._trade(tag, parts, sources)
        for rank in sources[1:]:
            fold_into(operation, received[0], received[rank])
        return received[0] if sources else np.empty(0)

    async def _allreduce_shared_out(self, x: NDArray[Any], operation: int) -> NDArray[Any]:
        """Each of the first ranks folds one part, and sends the result to all."""
        count = max(1, min(self.size, x.nbytes // _LEAST_PART_BYTES))
        blocks = {rank: block_of(x.size, count, rank) for rank in range(count)}
        tag, total = Collective.ALLREDUCE.tag(operation, x), np.empty(x.shape, x.dtype)
        flat_x, flat_total = x.reshape(-1), total.reshape(-1)
        own = await self._fold_parts(tag, operation, {k: flat_x[at] for k, at in blocks.items()})
        results = dict.fromkeys(range(self.size if self.rank in blocks else 0), own)
        await self._trade(tag, results, blocks, {k: flat_total[at] for k, at in blocks.items()})
        return total


class Subgroup(Communicator):
    """Its collectives give what a whole group of its size would."""

    async def allreduce(
        self, x: ArrayLike, *, op: str = "sum", out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Fold every member's `x` in rank order, with "sum", "min" or "max". `out` may be `x`."""
        x, operation = numbers(x), operation_of(op)
        if out is None:
            return (await self._allreduce_shared_out(plain(x), operation)).astype(
                x.dtype, copy=False
            )
        check_out(out, like=x)
        out[...] = await self._allreduce_shared_out(plain(x), operation)
        return out

    async def allgather(self, x: ArrayLike) -> NDArray[Any]:
        """Every member's `x`, along a new first axis of ranks."""
        x, ranks = plain(x), range(self.size)
        result = np.empty((self.size, *x.shape), x.dtype)
        outs = {rank: result[rank, ...] for rank in ranks}
        await self._trade(Collective.ALLGATHER.tag(0, x), dict.fromkeys(ranks, x), ranks, outs)
        return result

    async def broadcast(self, x: ArrayLike, root: int = 0) -> NDArray[Any]:
        """The `x` of rank `root`. The others pass one of the same shape and dtype."""
        x, root = plain(x), self._checked(root, "root")
        parts = dict.fromkeys(range(self.size), x) if self.rank == root else _NO_PARTS
        return (await self._trade(Collective.BROADCAST.tag(root, x), parts, (root,)))[root]

    async def barrier(self) -> None:
        """Return once every member has called this."""
        ranks = range(self.size)
        others = ranks if self.rank == 0 else ()
        await self._trade(Collective.BARRIER, {0: _NOTHING}, others)
        await self._trade(Collective.BARRIER, dict.fromkeys(others, _NOTHING), (0,))
