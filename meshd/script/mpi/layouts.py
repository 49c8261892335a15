"""The three kinds of topology, as plain data. Each can name a rank's sources and destinations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from operator import index
from typing import Any

from meshd.script.mpi.constants import CART, DIST_GRAPH, GRAPH, PROC_NULL, UNWEIGHTED, WEIGHTS_EMPTY
from meshd.script.mpi.errors import error

Neighbors = tuple[list[int], list[int]]


@dataclass(frozen=True)
class Cartesian:
    dims: list[int]
    periods: list[int]

    kind = CART

    @classmethod
    def of(cls, dims: Any, periods: Any) -> "Cartesian":
        lengths = list(map(index, dims if isinstance(dims, Iterable) else [dims]))
        wraps = periods if isinstance(periods, Iterable) else [periods] * len(lengths)
        grid = cls(lengths, [int(bool(wrap)) for wrap in wraps])
        if len(grid.periods) != len(lengths):
            raise ValueError(f"expected {len(lengths)} periods, not {len(grid.periods)}")
        if min(lengths, default=1) < 1:
            raise error("DIMS", f"a grid cannot have the dimensions {lengths}")
        return grid

    def coords(self, rank: int) -> list[int]:
        return [
            rank // prod(self.dims[axis + 1 :]) % length for axis, length in enumerate(self.dims)
        ]

    def rank_at(self, coords: Iterable[int]) -> int:
        rank = 0
        for at, length, wraps in zip(coords, self.dims, self.periods, strict=True):
            if not wraps and not 0 <= at < length:
                return PROC_NULL
            rank = rank * length + index(at) % length
        return rank

    def shift(self, rank: int, axis: int, by: int) -> tuple[int, int]:
        def moved(by: int) -> int:
            return self.rank_at(at + by * (n == axis) for n, at in enumerate(self.coords(rank)))

        return moved(-by), moved(by)

    def neighbors(self, rank: int) -> Neighbors:
        ranks = [it for axis in range(len(self.dims)) for it in self.shift(rank, axis, 1)]
        return ranks, list(ranks)


@dataclass(frozen=True)
class Graph:
    ends: list[int]  # of each node's edges
    edges: list[int]

    kind = GRAPH

    @classmethod
    def of(cls, ends: Iterable[int], edges: Iterable[int]) -> "Graph":
        graph = cls(list(map(index, ends)), list(map(index, edges)))
        if graph.ends[:1] == [0] and graph.ends[-1] == len(graph.edges):  # as in a sparse matrix
            del graph.ends[0]
        return graph

    def neighbors(self, rank: int) -> Neighbors:
        ranks = self.edges[self.ends[rank - 1] if rank else 0 : self.ends[rank]]
        return ranks, list(ranks)


@dataclass(frozen=True)
class Edges:
    """One rank's part of a distributed graph."""

    sources: list[int]
    destinations: list[int]
    source_weights: list[int] | None
    destination_weights: list[int] | None

    kind = DIST_GRAPH

    def neighbors(self, rank: int) -> Neighbors:
        return list(self.sources), list(self.destinations)


def weights_of(given: Any, edges: Sequence[int]) -> list[int] | None:
    if given is None or (isinstance(given, int) and given == UNWEIGHTED):
        return None
    weights = [] if isinstance(given, int) and given == WEIGHTS_EMPTY else list(map(index, given))
    if len(weights) != len(edges):
        raise ValueError(f"expected {len(edges)} weights, not {len(weights)}")
    return weights


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """The zeros become factors that are as close to each other as can be, the largest first."""
    given = list(map(index, dims)) if isinstance(dims, Iterable) else [0] * dims
    left, rest = divmod(nnodes, prod(filter(None, given)))
    if nnodes < 1 or rest or min(given, default=0) < 0 or (left > 1 and 0 not in given):
        raise error("DIMS", f"{nnodes} ranks do not fit the dimensions {given}")
    factors = iter(min(_factorings(left, given.count(0), left)))
    return [length or next(factors) for length in given]


def _factorings(number: int, count: int, most: int) -> Iterable[tuple[int, ...]]:
    if not count and number == 1:
        yield ()
    for first in range(1, min(number, most) + 1) if count else ():
        if number % first == 0 and first**count >= number:
            yield from ((first, *rest) for rest in _factorings(number // first, count - 1, first))
