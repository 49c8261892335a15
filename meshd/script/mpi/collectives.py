"""A communicator's collectives on buffers. Each is written once, as work for the engine, and gets
its blocking, non-blocking and persistent forms from that."""

from collections.abc import Callable, Iterable, Sequence
from sys import _getframe
from typing import Any

from meshd import native
from meshd.native import BARRIER, DONE, RELEASED, UNFIT
from meshd.script.engine import engine
from meshd.script.mpi.context import Context
from meshd.script.mpi.handles import NamedHandle
from meshd.script.mpi.memory import IN_PLACE
from meshd.script.mpi.operations import SUM, Op, check_alike, fold_for, name_of
from meshd.script.mpi.parts import (
    Part,
    blocks_of,
    is_in_place,
    part_of,
    typed_vector_of,
    vector_of,
)
from meshd.script.mpi.requests import Operation, Prequest, Request
from meshd.script.requests import Work
from meshd.script.team import Collective, split

Parse = Callable[..., list[Part]]
Parts = Iterable[tuple[int, Part]]  # each with its member of the team

_reduce, _reduce_among = engine.endpoint.reduce, engine.endpoint.reduce_among
_swap = engine.endpoint.swap
_ALLREDUCE_TEXTS = {
    getattr(native, name): f"Allreduce({name})".encode() for name in ("SUM", "MIN", "MAX")
}


def add_forms(cls: type, name: str, work: Callable[..., Work[Any]], *fixed: object) -> None:
    """`work` takes the context, the call's name, whatever is `fixed`, and the call's arguments."""
    started = f"I{name.lower()}"

    def blocking(self: NamedHandle[Context], *arguments: Any, **options: Any) -> None:
        engine.run(steps := work(self._live, name, *fixed, *arguments, **options))  # noqa: F841

    def non_blocking(self: NamedHandle[Context], *arguments: Any, **options: Any) -> Request:
        steps = work(self._live, started, *fixed, *arguments, **options)
        return Request._of(Operation(self._mpi).start(steps))

    def persistent(self: NamedHandle[Context], *arguments: Any, **options: Any) -> Prequest:
        context = self._live
        options.pop("info", None)
        arguments = arguments[: work.__code__.co_argcount - 2 - len(fixed)]
        return Prequest._for(
            context, lambda _: work(context, started, *fixed, *arguments, **options)
        )

    for form, its_name in ((blocking, name), (non_blocking, started), (persistent, f"{name}_init")):
        form.__name__, form.__qualname__ = its_name, f"{cls.__name__}.{its_name}"
        form.__code__ = form.__code__.replace(co_name=its_name)
        if its_name not in vars(cls):
            setattr(cls, its_name, form)


def move(
    call: Collective, sends: Parts, receives: Parts, *, exact: bool, copies: bool = False
) -> Work[None]:
    """With `copies`, a receive may overwrite what is being sent."""
    outgoing = [(to, part.outgoing(), part.marks) for to, part in sends]
    landings = [(source, part, part.landing()) for source, part in receives]
    yield from call.exchange(
        [(to, bytes(data), marked) for to, data, marked in outgoing] if copies else outgoing,
        [(source, landing, part.marks) for source, part, landing in landings],
        exact=exact,
    )
    for _, part, landing in landings:
        part.landed(landing)


def _for_peers(context: Context, parse: Parse, spec: object, *, writable: bool) -> dict[int, Part]:
    parts = parse(spec, len(context.peers), writable=writable)
    return dict(zip(context.peer_indices, parts, strict=True))


def _barrier(context: Context, name: str) -> Work[None]:
    return context.team.barrier(f"{name}()", may_take_round=name == "Barrier")


def _bcast(context: Context, name: str, buf: object, root: int = 0) -> Work[None]:
    context.roles(root)
    yield from _broadcast(context, context.team.begin(context.rooted(name, root)), buf, root)


def _broadcast(context: Context, call: Collective, buf: object, root: int) -> Work[None]:
    is_root, at = context.roles(root)
    part = part_of(buf, writable=not is_root) if is_root or at is not None else None
    if part and is_root:
        data = part.outgoing()
        yield from call.exchange((to, data, part.marks) for to in context.peer_indices if to != at)
    elif part and at is not None:
        yield from move(call, (), [(at, part)], exact=True)


def _with_root(
    context: Context, parse: Parse, roots: object, own: object, root: int, *, gathers: bool
) -> tuple[Parts, Parts]:
    """The root's part for each peer, and this rank's own."""
    is_root, at = context.roles(root)
    many = _for_peers(context, parse, roots, writable=gathers) if is_root else {}
    if at is not None and is_root and is_in_place(own):
        del many[at]
        at = None
    return many.items(), [] if at is None else [(at, part_of(own, writable=not gathers))]


def _gather(
    context: Context, name: str, parse: Parse, sendbuf: object, recvbuf: object, root: int = 0
) -> Work[None]:
    receives, sends = _with_root(context, parse, recvbuf, sendbuf, root, gathers=True)
    call = context.team.begin(context.rooted(name, root))
    yield from move(call, sends, receives, exact=parse is blocks_of)


def _scatter(
    context: Context, name: str, parse: Parse, sendbuf: object, recvbuf: object, root: int = 0
) -> Work[None]:
    sends, receives = _with_root(context, parse, sendbuf, recvbuf, root, gathers=False)
    call = context.team.begin(context.rooted(name, root))
    yield from move(call, sends, receives, exact=parse is blocks_of)


def _allgather(
    context: Context, name: str, parse: Parse, sendbuf: object, recvbuf: object
) -> Work[None]:
    receives = _for_peers(context, parse, recvbuf, writable=True)
    in_place = is_in_place(sendbuf) and not context.remote
    own = receives.pop(context.rank) if in_place else part_of(sendbuf, writable=False)
    sends = [(to, own) for to in receives]
    yield from move(
        context.team.begin(f"{name}()"), sends, receives.items(), exact=parse is blocks_of
    )


def _alltoall(
    context: Context, name: str, parse: Parse, sendbuf: object, recvbuf: object
) -> Work[None]:
    receives = _for_peers(context, parse, recvbuf, writable=True)
    in_place = is_in_place(sendbuf)
    sends = receives if in_place else _for_peers(context, parse, sendbuf, writable=False)
    call = context.team.begin(f"{name}()")
    yield from move(
        call, sends.items(), receives.items(), exact=parse is blocks_of, copies=in_place
    )


def _operands(context: Context, sendbuf: object, recvbuf: object) -> tuple[Part, Part]:
    out = part_of(recvbuf, writable=True)
    x = out if is_in_place(sendbuf) else part_of(sendbuf, writable=False)
    if not context.remote:
        check_alike(x, out)
    return x, out


def _reduce_to_root(
    context: Context, name: str, sendbuf: object, recvbuf: object, op: Op = SUM, root: int = 0
) -> Work[None]:
    is_root, at = context.roles(root)
    out = x = None
    if is_root:
        x, out = _operands(context, None if at is None else sendbuf, recvbuf)
    elif at is not None:
        x = part_of(sendbuf, writable=False)
    fold = x and fold_for(op, x)
    call = context.team.begin(context.rooted(name, root, name_of(op)))
    if x and fold:
        sends = [] if at is None else [(at, x.outgoing())]
        total = yield from call.fold_from(context.peer_indices if out else (), x.size, sends, fold)
        if out:
            out.store(total)


def _allreduce(
    context: Context, name: str, sendbuf: object, recvbuf: object, op: Op = SUM
) -> Work[None]:
    x, out = _operands(context, sendbuf, recvbuf)
    fold, text, team = fold_for(op, out), f"{name}({name_of(op)})", context.team
    if context.remote:
        peers, data = context.peer_indices, x.outgoing()
        sends = [(to, data) for to in peers]
        out.store((yield from team.begin(text).fold_from(peers, out.size, sends, fold)))
    elif name == "Allreduce" and team.takes_round_for(fold):
        data, landing = _bytes_to_sum(x, out)
        yield from team.allreduce(text, data, landing, fold)
        out.landed(landing)
    else:
        yield from _sum(team.begin(text), x, out, op)


def _sum(call: Collective, x: Part, out: Part, op: Op, *, has_sent: bool = False) -> Work[None]:
    data, landing = _bytes_to_sum(x, out)
    yield from call.allreduce(data, landing, fold_for(op, out), has_sent=has_sent)
    out.landed(landing)


def _bytes_to_sum(x: Part, out: Part) -> tuple[memoryview, memoryview]:
    landing = out.landing()
    if x is out:
        return landing, landing
    return memoryview(bytes(x.outgoing())) if _overlap(x, out) else x.outgoing(), landing


def _overlap(one: Part, other: Part) -> bool:
    starts = [part.region.address + part.start + part.typemap.true_lb for part in (one, other)]
    return abs(starts[0] - starts[1]) < one.size


def _reduce_scatter(
    context: Context, name: str, sendbuf: object, recvbuf: object,
    recvcounts: Sequence[int] | None = None, op: Op = SUM,
) -> Work[None]:  # fmt: skip
    if context.remote:
        raise NotImplementedError(f"MPI.Intercomm.{name}: meshd does not offer it")
    out, size = part_of(recvbuf, writable=True), len(context.ranks)
    x = out if is_in_place(sendbuf) else part_of(sendbuf, writable=False)
    call = context.team.begin(f"{name}({name_of(op)})")
    if name.endswith("_block"):
        recvcounts = [x.count // size if x is out else out.count] * size
    elif recvcounts is None:
        told = [(to, out.count.to_bytes(8), 0) for to in range(size)]
        heard = yield from call.exchange(told, [(source, None, 0) for source in range(size)])
        recvcounts = [int.from_bytes(count) for count in heard]
    counts = [int(count) for count in recvcounts]
    if len(counts) != size or (x is not out and out.count != counts[context.rank]):
        raise ValueError(f"the counts {counts} do not fit {size} ranks and this one's {out.count}")
    check_alike(x, out, sum(counts))
    parts = split(x.outgoing(), [count * x.typemap.size for count in counts])
    total = yield from call.reduce_scatter(parts, fold_for(op, out))
    Part(out.region, out.start, counts[context.rank], out.datatype).store(total)


def _reduce_scatter_block(
    context: Context, name: str, sendbuf: object, recvbuf: object, op: Op = SUM
) -> Work[None]:
    return _reduce_scatter(context, name, sendbuf, recvbuf, None, op)


def _scan(
    context: Context, name: str, inclusive: bool, sendbuf: object, recvbuf: object, op: Op = SUM
) -> Work[None]:
    x, out = _operands(context, sendbuf, recvbuf)
    fold, call = fold_for(op, out), context.team.begin(f"{name}({name_of(op)})")
    total = yield from call.scan(x.outgoing(), fold, inclusive=inclusive)
    if inclusive or context.rank:
        out.store(total)


def _rest_of_round() -> Work[None]:
    yield (engine.round(None),)


class Collectives(NamedHandle[Context]):
    def Barrier(self) -> None:
        context = self._mpi
        got = _reduce(context.team.chain, BARRIER, ..., None) if context.is_world else UNFIT
        if got != DONE:
            engine.run(_barrier(self._live, "Barrier") if got == UNFIT else _rest_of_round())

    def Allreduce(self, sendbuf: object, recvbuf: object, op: Op = SUM) -> None:
        context, x = self._mpi, ... if sendbuf is IN_PLACE else sendbuf
        in_c = op._mpi.in_c if type(op) is Op else -1
        if context.is_world:
            if (got := _reduce(context.team.chain, in_c, x, recvbuf)) != DONE:
                work = _allreduce(context, "Allreduce", sendbuf, recvbuf, op)
                engine.run(work if got == UNFIT else _rest_of_round())
        elif context.remote or not context.ranks or in_c < 0:
            engine.run(_allreduce(self._live, "Allreduce", sendbuf, recvbuf, op))
        else:
            team, caller = context.team, _getframe(1)
            chain = team.add(_ALLREDUCE_TEXTS[in_c], (caller.f_code, caller.f_lasti))
            got = _reduce_among(team.ranks, team.context, team.number, chain, in_c, x, recvbuf)
            if got != DONE:
                x, out = _operands(context, sendbuf, recvbuf)
                engine.run(_sum(Collective(team), x, out, op, has_sent=got == RELEASED))

    def Bcast(self, buf: object, root: int = 0) -> None:
        context = self._mpi
        if context.remote or type(root) is not int or not 0 <= root < len(context.ranks):
            engine.run(_bcast(self._live, "Bcast", buf, root))
            return
        team, caller = context.team, _getframe(1)
        chain = team.add(b"Bcast(root=%d)" % root, (caller.f_code, caller.f_lasti))
        is_root, tag = root == context.rank, team.number
        to, source = None if is_root else ..., ... if is_root else root
        if _swap(team.ranks, team.context, buf, to, tag, buf, source, tag, chain) != DONE:
            engine.run(_broadcast(context, Collective(team), buf, root))


class Scans(NamedHandle[Context]):
    pass


add_forms(Collectives, "Barrier", _barrier)
add_forms(Collectives, "Bcast", _bcast)
for _name, _work in {
    "Gather": _gather, "Scatter": _scatter, "Allgather": _allgather, "Alltoall": _alltoall,
}.items():  # fmt: skip
    add_forms(Collectives, _name, _work, blocks_of)
    add_forms(Collectives, f"{_name}v", _work, vector_of)
add_forms(Collectives, "Alltoallw", _alltoall, typed_vector_of)
add_forms(Collectives, "Reduce", _reduce_to_root)
add_forms(Collectives, "Allreduce", _allreduce)
add_forms(Collectives, "Reduce_scatter", _reduce_scatter)
add_forms(Collectives, "Reduce_scatter_block", _reduce_scatter_block)
add_forms(Scans, "Scan", _scan, True)
add_forms(Scans, "Exscan", _scan, False)
