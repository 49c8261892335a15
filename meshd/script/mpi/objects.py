"""A communicator's collectives on pickles. Even the root's result is a copy."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from sys import _getframe
from typing import Any

from meshd.script.engine import engine
from meshd.script.mpi.collectives import Collectives
from meshd.script.mpi.context import Context
from meshd.script.mpi.memory import buffer
from meshd.script.mpi.operations import SUM
from meshd.script.mpi.pickling import pickle
from meshd.script.places import scripts_place
from meshd.script.requests import Bytes
from meshd.script.team import Collective

Combine = Callable[[Any, Any], Any]

_ONE_BY_ONE_BYTES = 4096  # parts this short go one after the other, each by a shortcut if it can

_send_bytes, _receive_bytes = engine.endpoint.send_bytes, engine.endpoint.receive_bytes


def dumps(obj: object) -> Bytes:
    data = pickle.encode(obj)
    return data if type(data) is bytes else memoryview(buffer(data))


def _trade(
    call: Collective, sends: Iterable[tuple[int, Bytes]], sources: Iterable[int]
) -> list[Any]:
    work = call.exchange([(to, data, 0) for to, data in sends], [(it, None, 0) for it in sources])
    return list(map(pickle.decode, engine.run(work)))


def trade(
    context: Context, text: str, sends: Sequence[tuple[int, Bytes]], sources: Sequence[int]
) -> list[Any]:
    """One collective. Returns the objects that came from `sources`."""
    team = context.team
    marked = team.add(text.encode(), scripts_place())
    is_alone = all(source == team.index for source in sources) and all(
        to == team.index for to, _ in sends
    )
    if is_alone or any(len(data) > _ONE_BY_ONE_BYTES for _, data in sends):
        return _trade(Collective(team), sends, sources)
    for to, data in sends:
        if to != team.index and not _send_bytes(
            team.ranks, to, team.context, team.number, marked, data
        ):
            _trade(Collective(team), [(to, data)], ())
    own, came = (data for to, data in sends if to == team.index), []
    for source in sources:
        if source == team.index:
            came.append(pickle.decode(next(own)))
        elif short := _receive_bytes(team.ranks, source, team.context, team.number, marked):
            came.append(pickle.decode(short))
        else:
            came += _trade(Collective(team), (), [source])
    return came


def to_each(members: Iterable[int], obj: object) -> list[tuple[int, Bytes]]:
    data = dumps(obj)
    return [(member, data) for member in members]


def one_each(members: Sequence[int], objects: Iterable[object] | None) -> list[tuple[int, Bytes]]:
    items = [None] * len(members) if objects is None else list(objects)
    if len(items) != len(members):
        raise ValueError(f"expected {len(members)} items, one for each rank, not {len(items)}")
    return list(zip(members, map(dumps, items), strict=True))


@cache
def _bcast_text(root: int) -> bytes:
    return b"bcast(root=%d)" % root


class Objects(Collectives):
    def barrier(self) -> None:
        Collectives.Barrier(self)

    def bcast(self, obj: object, root: int = 0) -> Any:
        context = self._mpi
        if context.remote or type(root) is not int or not 0 <= root < len(context.ranks):
            is_root, at = self._live.roles(root)
            sends = to_each(context.peer_indices, obj) if is_root else []
            came = trade(context, context.rooted("bcast", root), sends, [] if at is None else [at])
            return came[0] if came else None

        team, text, data, is_sent = context.team, _bcast_text(root), None, False
        if root == context.rank:
            data, marked = pickle.encode(obj), team.marks_of_next(text)
            is_sent = _send_bytes(team.ranks, None, team.context, team.number + 1, marked, data)
        caller = _getframe(1)
        marked = team.add(text, (caller.f_code, caller.f_lasti))
        if data is None:
            data = _receive_bytes(team.ranks, root, team.context, team.number, marked)
            if data is None:
                return _trade(Collective(team), (), [root])[0]
        elif not is_sent:
            _trade(Collective(team), [(to, memoryview(buffer(data))) for to in team.others], ())
        return pickle.decode(data)

    def _gather(self, name: str, obj: object, root: int) -> list[Any] | None:
        context = self._live
        is_root, at = context.roles(root)
        sends = [] if at is None else to_each([at], obj)
        came = trade(context, context.rooted(name, root), sends, context.peer_indices * is_root)
        return came if is_root else None

    def _allgather(self, name: str, obj: object) -> list[Any]:
        peers = self._live.peer_indices
        return trade(self._mpi, f"{name}()", to_each(peers, obj), peers)

    def gather(self, sendobj: object, root: int = 0) -> list[Any] | None:
        return self._gather("gather", sendobj, root)

    def scatter(self, sendobj: Iterable[object] | None, root: int = 0) -> Any:
        context = self._live
        is_root, at = context.roles(root)
        sends = one_each(context.peer_indices, sendobj) if is_root else []
        came = trade(context, context.rooted("scatter", root), sends, [] if at is None else [at])
        return came[0] if came else None

    def allgather(self, sendobj: object) -> list[Any]:
        return self._allgather("allgather", sendobj)

    def alltoall(self, sendobj: Iterable[object] | None) -> list[Any]:
        peers = self._live.peer_indices
        return trade(self._mpi, "alltoall()", one_each(peers, sendobj), peers)

    def reduce(self, sendobj: object, op: Combine = SUM, root: int = 0) -> Any:
        came = self._gather(f"reduce{_name_op(op)}", sendobj, root)
        return None if came is None else reduce(op, came)

    def allreduce(self, sendobj: object, op: Combine = SUM) -> Any:
        """A large group folds once, so that its traffic stays in proportion to its size."""
        context = self._live
        if context.remote or len(context.ranks) <= 4:
            return reduce(op, self._allgather(f"allreduce{_name_op(op)}", sendobj))
        came = self._gather(f"allreduce{_name_op(op)}", sendobj, 0)
        sends = to_each(context.peer_indices, reduce(op, came)) if came else []
        return trade(context, "allreduce()", sends, [0])[0]


def _name_op(op: Any) -> str:
    name = getattr(getattr(op, "_mpi", None), "constant_name", "")
    return f" by {name} " if name and op is not SUM else ""


def scan(context: Context, obj: object, op: Combine, *, inclusive: bool) -> Any:
    sends = to_each(range(context.rank + (not inclusive), len(context.ranks)), obj)
    name = "scan" if inclusive else "exscan"
    came = trade(context, f"{name}{_name_op(op)}()", sends, range(context.rank + inclusive))
    return reduce(op, came) if came else None
