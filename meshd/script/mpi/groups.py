"""MPI.Group."""

from collections.abc import Iterable, Sequence
from operator import index
from typing import Self

from meshd.script.engine import engine
from meshd.script.mpi.constants import IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL
from meshd.script.mpi.errors import error
from meshd.script.mpi.handles import Handle, State, state_of
from meshd.script.mpi.lacking import add_lacking


class _Members(State):
    def __init__(self, ranks: Iterable[int] = ()) -> None:
        self.ranks = tuple(ranks)  # in the whole group


def compare(ours: Sequence[int], theirs: Sequence[int]) -> int:
    return IDENT if ours == theirs else SIMILAR if set(ours) == set(theirs) else UNEQUAL


class Group(Handle[_Members]):
    _error = "GROUP"

    @classmethod
    def _with(cls, ranks: Iterable[int]) -> Self:
        members = _Members(ranks)
        return cls._of(members if members.ranks else GROUP_EMPTY._mpi)

    def Free(self) -> None:
        if self._live is GROUP_EMPTY._mpi:
            self._release()
        else:
            super().Free()

    def Get_size(self) -> int:
        return len(self._live.ranks)

    def Get_rank(self) -> int:
        ranks = self._live.ranks
        return ranks.index(engine.rank) if engine.rank in ranks else UNDEFINED

    size, rank = property(Get_size), property(Get_rank)

    def _checked(self, ranks: Iterable[int]) -> list[int]:
        size, chosen = self.size, list(map(index, ranks))
        if len(set(chosen)) < len(chosen) or not all(0 <= rank < size for rank in chosen):
            raise error("RANK", f"{chosen} are not different ranks of a group of {size}")
        return chosen

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: "Group | None" = None
    ) -> list[int]:
        ours = self._live.ranks
        theirs = range(engine.size) if group is None else state_of(group, Group).ranks
        ranks = range(len(ours)) if ranks is None else ranks
        self._checked(set(ranks) - {PROC_NULL})
        places = {n: theirs.index(it) if it in theirs else UNDEFINED for n, it in enumerate(ours)}
        return [places.get(rank, PROC_NULL) for rank in ranks]

    def Compare(self, group: "Group") -> int:
        return compare(self._live.ranks, ranks_of(group))

    def Dup(self) -> Self:
        return self._with(self._live.ranks)

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> Self:
        return cls._with(dict.fromkeys(ranks_of(group1) + ranks_of(group2)))

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> Self:
        theirs = ranks_of(group2)
        return cls._with(rank for rank in ranks_of(group1) if rank in theirs)

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> Self:
        theirs = ranks_of(group2)
        return cls._with(rank for rank in ranks_of(group1) if rank not in theirs)

    def Incl(self, ranks: Iterable[int]) -> Self:
        return self._with(self._mpi.ranks[rank] for rank in self._checked(ranks))

    def Excl(self, ranks: Iterable[int]) -> Self:
        return self.Incl(sorted(set(range(self.size)) - set(self._checked(ranks))))

    def Range_incl(self, ranks: Iterable[tuple[int, int, int]]) -> Self:
        return self.Incl(_expand(ranks))

    def Range_excl(self, ranks: Iterable[tuple[int, int, int]]) -> Self:
        return self.Excl(_expand(ranks))


def ranks_of(group: Group) -> tuple[int, ...]:
    return state_of(group, Group).ranks


def _expand(ranges: Iterable[tuple[int, int, int]]) -> list[int]:
    return [
        rank
        for first, last, stride in ranges
        for rank in range(first, last + (1 if stride > 0 else -1), stride)
    ]


add_lacking(Group, "sessions", "Create_from_session_pset")
Group._define_null("GROUP_NULL", _Members())
GROUP_EMPTY = Group._define("GROUP_EMPTY", _Members())
