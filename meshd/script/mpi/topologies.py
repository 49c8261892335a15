"""Communicators with a topology, and the collectives among neighbours."""

from collections.abc import Iterable, Sequence
from operator import index
from typing import Any, TypeVar

from meshd.script.mpi.collectives import Parse, add_forms, move
from meshd.script.mpi.constants import CART, DIST_GRAPH, GRAPH, PROC_NULL
from meshd.script.mpi.context import Context
from meshd.script.mpi.intracommunicators import Intracomm
from meshd.script.mpi.layouts import Cartesian, Edges, Graph, Neighbors
from meshd.script.mpi.objects import one_each, to_each, trade
from meshd.script.mpi.parts import blocks_of, part_of, typed_vector_of, vector_of
from meshd.script.requests import Bytes, Work

Item = TypeVar("Item")


def _layout(context: Context, kind: type[Item] | None = None) -> Any:
    if context.topology is None or (kind and not isinstance(context.topology, kind)):
        raise context.refusal("TOPOLOGY", "the communicator does not have that kind of topology")
    return context.topology


def _neighbors(context: Context) -> Neighbors:
    return _layout(context).neighbors(context.rank)  # type: ignore[no-any-return]


def _real(pairs: Iterable[tuple[int, Item]]) -> list[tuple[int, Item]]:
    return [pair for pair in pairs if pair[0] != PROC_NULL]


def _in_sending_order(
    context: Context, sends: Sequence[tuple[int, Item]]
) -> list[tuple[int, Item]]:
    """On a grid both neighbours along an axis may be one rank. What goes up is then sent first,
    since it arrives from below, and that is received first."""
    is_grid = context.topology.kind == CART
    return _real(sends[at ^ is_grid] for at in range(len(sends)))


def _allgather(
    context: Context, name: str, parse: Parse, sendbuf: object, recvbuf: object
) -> Work[None]:
    sources, targets = _neighbors(context)
    own, parts = part_of(sendbuf, writable=False), parse(recvbuf, len(sources), writable=True)
    sends, receives = _real((to, own) for to in targets), _real(zip(sources, parts, strict=True))
    yield from move(context.team.begin(f"{name}()"), sends, receives, exact=parse is blocks_of)


def _alltoall(
    context: Context, name: str, parse: Parse, sendbuf: object, recvbuf: object
) -> Work[None]:
    sources, targets = _neighbors(context)
    sends = list(zip(targets, parse(sendbuf, len(targets), writable=False), strict=True))
    receives = _real(zip(sources, parse(recvbuf, len(sources), writable=True), strict=True))
    call = context.team.begin(f"{name}()")
    yield from move(call, _in_sending_order(context, sends), receives, exact=parse is blocks_of)


class Topocomm(Intracomm):
    inoutedges = property(lambda self: _neighbors(self._live))
    inedges = property(lambda self: self.inoutedges[0])
    outedges = property(lambda self: self.inoutedges[1])
    degrees = property(lambda self: tuple(map(len, self.inoutedges)))
    indegree = property(lambda self: len(self.inedges))
    outdegree = property(lambda self: len(self.outedges))

    def _trade(self, name: str, sends: list[tuple[int, Bytes]]) -> list[Any]:
        context, sources = self._live, self.inedges
        real = [source for source in sources if source != PROC_NULL]
        came = iter(trade(context, f"{name}()", _in_sending_order(context, sends), real))
        return [None if source == PROC_NULL else next(came) for source in sources]

    def neighbor_allgather(self, sendobj: object) -> list[Any]:
        return self._trade("neighbor_allgather", to_each(self.outedges, sendobj))

    def neighbor_alltoall(self, sendobj: Iterable[object]) -> list[Any]:
        return self._trade("neighbor_alltoall", one_each(self.outedges, sendobj))


add_forms(Topocomm, "Neighbor_allgather", _allgather, blocks_of)
add_forms(Topocomm, "Neighbor_allgatherv", _allgather, vector_of)
add_forms(Topocomm, "Neighbor_alltoall", _alltoall, blocks_of)
add_forms(Topocomm, "Neighbor_alltoallv", _alltoall, vector_of)
add_forms(Topocomm, "Neighbor_alltoallw", _alltoall, typed_vector_of)


class Cartcomm(Topocomm):
    @property
    def _grid(self) -> Cartesian:
        return _layout(self._live, Cartesian)  # type: ignore[no-any-return]

    def Get_dim(self) -> int:
        return len(self._grid.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        return list(self._grid.dims), list(self._grid.periods), self._grid.coords(self.rank)

    dim, ndim, topo = property(Get_dim), property(Get_dim), property(Get_topo)
    dims = property(lambda self: self.topo[0])
    periods = property(lambda self: self.topo[1])
    coords = property(lambda self: self.topo[2])

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        if (rank := self._grid.rank_at(coords)) == PROC_NULL:
            raise self._mpi.refusal("ARG", f"{list(coords)} is not on a grid of {self.dims}")
        return rank

    def Get_coords(self, rank: int) -> list[int]:
        if not 0 <= index(rank) < self.size:
            raise self._mpi.refusal("RANK", f"there is no rank {rank} on a grid of {self.dims}")
        return self._grid.coords(index(rank))

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        if not 0 <= direction < self.dim:
            raise self._mpi.refusal("DIMS", f"a grid of {self.dims} has no direction {direction}")
        return self._grid.shift(self.rank, direction, disp)

    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        axes = list(zip(remain_dims, *self.topo, strict=True))
        context = self._split("Sub", [at for stays, _, _, at in axes if not stays], 0)
        kept = [axis for axis in axes if axis[0]]
        context.topology = Cartesian([axis[1] for axis in kept], [axis[2] for axis in kept])
        return self._of(context)


class Graphcomm(Topocomm):
    def Get_topo(self) -> tuple[list[int], list[int]]:
        graph = _layout(self._live, Graph)
        return list(graph.ends), list(graph.edges)

    def Get_dims(self) -> tuple[int, ...]:
        return tuple(map(len, self.Get_topo()))

    def Get_neighbors(self, rank: int) -> list[int]:
        if not 0 <= rank < self.size:
            raise self._mpi.refusal("RANK", f"there is no rank {rank} in a graph of {self.size}")
        return _layout(self._live, Graph).neighbors(rank)[0]  # type: ignore[no-any-return]

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self.Get_neighbors(rank))

    dims, topo = property(Get_dims), property(Get_topo)
    nnodes, nedges = property(lambda self: self.dims[0]), property(lambda self: self.dims[1])
    index, edges = property(lambda self: self.topo[0]), property(lambda self: self.topo[1])
    neighbors, nneighbors = Topocomm.inedges, Topocomm.indegree


class Distgraphcomm(Topocomm):
    def Get_dist_neighbors(self) -> tuple[list[int], list[int], Any]:
        edges = _layout(self._live, Edges)
        weights = list(edges.source_weights or ()), list(edges.destination_weights or ())
        is_weighted = edges.source_weights is not None or edges.destination_weights is not None
        return self.inedges, self.outedges, weights if is_weighted else None

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        return self.indegree, self.outdegree, self.Get_dist_neighbors()[2] is not None


Intracomm._classes.update({CART: Cartcomm, GRAPH: Graphcomm, DIST_GRAPH: Distgraphcomm})
