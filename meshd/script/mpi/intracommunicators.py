"""MPI.Intracomm, and the two that every script starts with."""

import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import index
from typing import Any, NoReturn

from meshd.script import libraries
from meshd.script.engine import engine
from meshd.script.mpi import objects
from meshd.script.mpi.collectives import Scans
from meshd.script.mpi.communicators import Comm, Intercomm, tell_all
from meshd.script.mpi.constants import UNDEFINED
from meshd.script.mpi.context import Context
from meshd.script.mpi.groups import Group, ranks_of
from meshd.script.mpi.lacking import add_lacking
from meshd.script.mpi.layouts import Cartesian, Edges, Graph, weights_of
from meshd.script.mpi.operations import SUM
from meshd.script.team import derive_context

_SPAWNING = "spawning; start all ranks with `meshd exec -n N`"


class Intracomm(Comm, Scans):
    def scan(self, sendobj: object, op: objects.Combine = SUM) -> Any:
        return objects.scan(self._live, sendobj, op, inclusive=True)

    def exscan(self, sendobj: object, op: objects.Combine = SUM) -> Any:
        return objects.scan(self._live, sendobj, op, inclusive=False)

    def Create_group(self, group: Group, tag: int = 0) -> Any:
        """Only the group's own members take part."""
        context, ranks = self._live, ranks_of(group)
        if engine.rank not in ranks:
            return self._plain(self._null)
        return self._plain(context.derive(context.next_id((ranks, index(tag))), ranks))

    @classmethod
    def Create_from_group(
        cls,
        group: Group,
        stringtag: str = "org.mpi4py",
        info: object = None,
        errhandler: Any = None,
    ) -> Any:
        return cls._from_groups(ranks_of(group), (), stringtag, errhandler)

    def Create_intercomm(
        self, local_leader: int, peer_comm: Comm, remote_leader: int, tag: int = 0
    ) -> Intercomm:
        context, theirs = self._live, None
        id = context.next_id()
        if context.rank == local_leader:
            theirs = Comm.sendrecv(
                peer_comm, (id, context.ranks), remote_leader, tag, None, remote_leader, tag
            )
        their_id, remote = Comm.bcast(self, theirs, local_leader)
        if set(remote) & set(context.ranks):
            raise context.refusal(
                "ARG", "the two groups of an intercommunicator cannot share a rank"
            )
        return Intercomm._of(context.derive(id ^ their_id, context.ranks, remote))

    def Spawn(self, *arguments: object, **options: object) -> NoReturn:
        if sys._getframe(1).f_globals["__name__"].startswith("mpi4py.futures"):  # it would hang
            libraries.rank.abort(
                1, "needs workers: run it as `meshd exec -n N -m mpi4py.futures SCRIPT`"
            )
        raise NotImplementedError(f"MPI.Intracomm.Spawn: meshd does not offer {_SPAWNING}")

    # Topologies. Ranks are never reordered.

    def _with_topology(self, name: str, size: int, topology: Any) -> Any:
        if size > self.size:
            raise self._mpi.refusal("ARG", f"{name} needs {size} ranks, and there are {self.size}")
        context = self._split(name, 0 if self.rank < size else None, 0)
        if context.ranks:
            context.topology = topology
        return self._classes[topology.kind]._of(context)

    def Create_cart(self, dims: Any, periods: Any = None, reorder: bool = False) -> Any:
        grid = Cartesian.of(dims, periods)
        return self._with_topology("Create_cart", prod(grid.dims), grid)

    def Create_graph(
        self, index: Sequence[int], edges: Sequence[int], reorder: bool = False
    ) -> Any:
        graph = Graph.of(index, edges)
        return self._with_topology("Create_graph", len(graph.ends), graph)

    def Cart_map(self, dims: Any, periods: Any = None) -> int:
        return self.rank if self.rank < prod(Cartesian.of(dims, periods).dims) else UNDEFINED

    def Graph_map(self, index: Sequence[int], edges: Sequence[int]) -> int:
        return self.rank if self.rank < len(Graph.of(index, edges).ends) else UNDEFINED

    def Create_dist_graph_adjacent(
        self, sources: Iterable[int] | None, destinations: Iterable[int] | None,
        sourceweights: Any = None, destweights: Any = None, info: object = None,
        reorder: bool = False,
    ) -> Any:  # fmt: skip
        ins, outs = ([] if it is None else list(map(index, it)) for it in (sources, destinations))
        edges = Edges(ins, outs, weights_of(sourceweights, ins), weights_of(destweights, outs))
        return self._with_topology("Create_dist_graph_adjacent", self.size, edges)

    def Create_dist_graph(
        self, sources: Sequence[int], degrees: Sequence[int], destinations: Sequence[int],
        weights: Any = None, info: object = None, reorder: bool = False,
    ) -> Any:  # fmt: skip
        given = weights_of(weights, destinations)
        spans = pairwise(accumulate(degrees, initial=0))
        ours = [
            (index(source), index(destinations[at]), given[at] if given else 1)
            for source, span in zip(sources, spans, strict=True)
            for at in range(*span)
        ]
        told = tell_all(self._live, "Create_dist_graph", ours).values()
        ins = [(a, weight) for edges in told for a, b, weight in edges if b == self.rank]
        outs = [(b, weight) for edges in told for a, b, weight in edges if a == self.rank]
        ranks = [[rank for rank, _ in side] for side in (ins, outs)]
        both = [None if given is None else [weight for _, weight in side] for side in (ins, outs)]
        edges = Edges(ranks[0], ranks[1], both[0], both[1])
        return self._with_topology("Create_dist_graph", self.size, edges)


add_lacking(Intracomm, _SPAWNING, "Spawn_multiple")
add_lacking(Intracomm, "connections between separate programs", "Accept Connect")
Comm._classes["intra"] = Intracomm

COMM_WORLD = Intracomm._define(
    "COMM_WORLD", Context(derive_context("world"), tuple(range(engine.size)), is_world=True)
)
COMM_SELF = Intracomm._define("COMM_SELF", Context(derive_context(engine.rank), (engine.rank,)))
