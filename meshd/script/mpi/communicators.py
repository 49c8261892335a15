"""MPI.Comm and MPI.Intercomm, and making one communicator from another."""

from collections.abc import Callable
from operator import index
from typing import Any, ClassVar, NoReturn, Self

from meshd.script import libraries
from meshd.script.engine import engine
from meshd.script.mpi import constants, errors
from meshd.script.mpi.constants import COMM_TYPE_SHARED, CONGRUENT, IDENT, UNDEFINED
from meshd.script.mpi.context import Context, Errhandler, Reaction
from meshd.script.mpi.groups import Group, compare, ranks_of
from meshd.script.mpi.handles import state_of
from meshd.script.mpi.info import INFO_NULL, Info
from meshd.script.mpi.lacking import add_lacking
from meshd.script.mpi.messages import Messages
from meshd.script.mpi.objects import Objects, to_each, trade
from meshd.script.mpi.requests import Request

_WORLDS_ATTRIBUTES: dict[int, Callable[[], int]] = {
    constants.TAG_UB: lambda: constants.MAX_TAG,
    constants.IO: lambda: constants.ANY_SOURCE,
    constants.WTIME_IS_GLOBAL: lambda: int(not libraries.rank.assignment.wiring),
    constants.APPNUM: lambda: 0,
    constants.UNIVERSE_SIZE: lambda: engine.size,
    constants.LASTUSEDCODE: errors.last_used_code,
}


def tell_all(context: Context, name: str, value: object) -> dict[int, Any]:
    """What each member has to say, by its rank in the whole group. Both sides count."""
    team = context.team
    everyone = range(len(team.ranks))
    return dict(
        zip(
            team.ranks, trade(context, f"{name}()", to_each(everyone, value), everyone), strict=True
        )
    )


class Comm(Messages, Objects):
    _error = "COMM"
    _classes: ClassVar[dict[int | str, type["Comm"]]] = {}  # by topology, or "intra" or "inter"

    @classmethod
    def _class_for(cls, state: Context) -> Any:
        return cls if cls.__module__ != Comm.__module__ or not state.ranks else _own_class(state)

    @classmethod
    def _can_stand_for(cls, state: Context) -> bool:
        ours = next(base for base in cls.__mro__ if base.__module__ == Comm.__module__)
        return not state.ranks or issubclass(_own_class(state), ours)

    def Get_size(self) -> int:
        return len(self._live.ranks)

    def Get_rank(self) -> int:
        return self._live.rank

    def Get_group(self) -> Group:
        return Group._with(self._live.ranks)

    def Is_inter(self) -> bool:
        return bool(self._live.remote)

    def Is_intra(self) -> bool:
        return not self._live.remote

    def Get_topology(self) -> int:
        return topology.kind if (topology := self._live.topology) else UNDEFINED

    size, rank, group = property(Get_size), property(Get_rank), property(Get_group)
    is_inter, is_intra, topology = property(Is_inter), property(Is_intra), property(Get_topology)
    is_topo = property(lambda self: self._live.topology is not None)

    def Compare(self, comm: "Comm") -> int:
        ours, theirs = self._live, state_of(comm, Comm)
        likeness = max(compare(ours.ranks, theirs.ranks), compare(ours.remote, theirs.remote))
        return IDENT if ours is theirs else max(likeness, CONGRUENT)

    # Making others.

    def _duplicate(self, info: Info | None) -> Self:
        context = self._live
        copy = context.derive(context.next_id(), context.ranks, context.remote)
        copy.topology, copy.hints = context.topology, dict(context.hints if info is None else info)
        self._copy_attributes(copy)
        return self._of(copy)

    def Dup(self, info: Info | None = None) -> Self:
        engine.run(self._live.team.barrier("Dup()", may_take_round=False))
        return self._duplicate(info)

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        request = self._start(self._live.team.barrier("Idup()", may_take_round=False))
        return self._duplicate(info), request

    def Clone(self) -> Self:
        return Comm.Dup(self)

    def Dup_with_info(self, info: Info) -> Self:
        return Comm.Dup(self, info)

    def Idup_with_info(self, info: Info) -> tuple[Self, Request]:
        return Comm.Idup(self, info)

    def _split(self, name: str, color: object, key: int) -> Context:
        """The null context for a color of None."""
        context = self._live
        said, id = tell_all(context, name, (color, key)), context.next_id()

        def alike(ranks: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(
                sorted((it for it in ranks if said[it][0] == color), key=lambda it: said[it][1])
            )

        if color is None or (context.remote and not alike(context.remote)):
            return self._null
        return context.derive(id, alike(context.ranks), alike(context.remote))

    def _plain(self, context: Context) -> Any:
        """A handle for a communicator that has not inherited this one's topology."""
        return (self._classes["intra"] if self._mpi.topology else type(self))._of(context)

    def Split(self, color: int = 0, key: int = 0) -> Any:
        if index(color) < 0 and color != UNDEFINED:
            raise self._live.refusal("ARG", f"a color is UNDEFINED or at least 0, not {color}")
        return self._plain(
            self._split("Split", None if color == UNDEFINED else index(color), index(key))
        )

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Any:
        """Groups the ranks by host. meshd knows no smaller unit, such as a socket."""
        is_shared = split_type == COMM_TYPE_SHARED or "mpi_shared_memory" in info.values()
        return self._plain(
            self._split("Split_type", engine.host if is_shared else None, index(key))
        )

    def Create(self, group: Group) -> Any:
        ranks = ranks_of(group)
        if not set(ranks) <= set(self._live.ranks):
            raise self._mpi.refusal("GROUP", "the group has ranks that the communicator lacks")
        color = None if engine.rank not in ranks else 0 if self._mpi.remote else ranks
        return self._plain(self._split("Create", color, group.rank))

    @classmethod
    def _from_groups(
        cls,
        ranks: tuple[int, ...],
        remote: tuple[int, ...],
        tag: str,
        errhandler: Errhandler | None,
    ) -> Self:
        if engine.rank not in ranks:
            return cls._of(cls._null)
        context = cls._null.derive(
            cls._null.next_id((*sorted([ranks, remote]), tag)), ranks, remote
        )
        if errhandler:
            context.reaction = state_of(errhandler, Errhandler)
        return cls._of(context)

    def Disconnect(self) -> None:
        engine.run(self._live.team.barrier("Disconnect()", may_take_round=False))
        Comm.Free(self)

    @classmethod
    def Get_parent(cls) -> Any:
        return Intercomm()

    # Hints, attributes and errors.

    def Set_info(self, info: Info) -> None:
        self._live.hints |= dict(info)

    def Get_info(self) -> Info:
        return Info.Create(self._live.hints)

    info = property(Get_info, Set_info)

    def Get_attr(self, keyval: int) -> Any:
        if self._live and keyval in _WORLDS_ATTRIBUTES:
            return _WORLDS_ATTRIBUTES[keyval]()
        return super().Get_attr(keyval)

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[["Comm", int], None]) -> Errhandler:
        return Errhandler._of(
            Reaction(lambda comm, problem: errhandler_fn(comm, problem.error_code))
        )

    def Get_errhandler(self) -> Errhandler:
        return Errhandler._of(self._live.reaction)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._live.reaction = state_of(errhandler, Errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        self._live.handled(errors.MPIError(errorcode))

    def Abort(self, errorcode: int = 0) -> NoReturn:
        libraries.rank.abort(errorcode, f"called Abort({errorcode})")

    def Is_revoked(self) -> bool:
        return False


def _own_class(state: Context) -> type[Comm]:
    kind = state.topology.kind if state.topology else "inter" if state.remote else "intra"
    return Comm._classes[kind]


class Intercomm(Comm):
    def Get_remote_group(self) -> Group:
        return Group._with(self._live.remote)

    def Get_remote_size(self) -> int:
        return len(self._live.remote)

    remote_group, remote_size = property(Get_remote_group), property(Get_remote_size)

    @classmethod
    def Create_from_groups(
        cls, local_group: Group, local_leader: int, remote_group: Group, remote_leader: int,
        stringtag: str = "org.mpi4py", info: Info = INFO_NULL, errhandler: Errhandler | None = None,
    ) -> Self:  # fmt: skip
        return cls._from_groups(
            ranks_of(local_group), ranks_of(remote_group), stringtag, errhandler
        )

    def Merge(self, high: bool = False) -> Any:
        context = self._live
        said = tell_all(context, "Merge", bool(high))
        ranks = tuple(sorted(context.team.ranks, key=said.__getitem__))
        return self._classes["intra"]._of(context.derive(context.next_id(), ranks))


add_lacking(Comm, "partitioned messages", "Psend_init Precv_init")
add_lacking(Comm, "connections between separate programs", "Join")
add_lacking(
    Comm, "MPI's fault tolerance: it recovers a lost rank by itself",
    "Revoke Get_failed Ack_failed Agree Iagree Shrink Ishrink",
)  # fmt: skip
Comm._classes["inter"] = Intercomm
Comm._define_null("COMM_NULL", Context(0, ()))
Context.wrap = lambda context: Comm._class_for(context)._of(context)
