"""Sends and receives as *work* for the engine, which is the same whether it is then run, started,
or kept in a persistent request."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from meshd.script import marks
from meshd.script.engine import engine
from meshd.script.matching import MAX_INBOX_BYTES
from meshd.script.mpi.constants import PROC_NULL
from meshd.script.mpi.context import Context
from meshd.script.mpi.errors import MPIError, error
from meshd.script.mpi.foreign import region_of
from meshd.script.mpi.memory import BUFFER_AUTOMATIC, buffer
from meshd.script.mpi.parts import Part, part_of
from meshd.script.mpi.pickling import pickle
from meshd.script.mpi.requests import SUCCEEDED, Operation, Request
from meshd.script.mpi.status import Outcome
from meshd.script.places import warn_once
from meshd.script.requests import Bytes, Letter, Receive, Task, Work

FROM_NOBODY = Outcome(PROC_NULL)
PICKLED = object()  # in place of a buffer to receive into


class Mode(Enum):
    STANDARD = auto()
    SYNCHRONOUS = auto()
    BUFFERED = auto()


def sending(
    context: Context, content: Callable[[], tuple[Bytes, int]], dest: int, tag: int, mode: Mode
) -> Work[None]:
    to, tag = context.peer(dest), context.tag(tag)
    data, marked = (b"", 0) if to == PROC_NULL else content()
    yield ()  # its arguments are sound, and it has done nothing yet
    if to == PROC_NULL:
        return
    if mode is Mode.BUFFERED:
        attached = len(context.attached or _Buffering.attached or b"")  # type: ignore[arg-type]
        if engine.unsent_bytes + len(data) <= max(attached, MAX_INBOX_BYTES):
            engine.send(to, context.id, tag, marked, bytes(data))
            return
    if mode is Mode.SYNCHRONOUS or engine.sync_sends:
        yield engine.send_synchronously(to, context.id, tag, marked, data)
    else:
        yield (engine.send(to, context.id, tag, marked, data),)


def of_buffer(spec: object, *, copies: bool = False) -> Callable[[], tuple[Bytes, int]]:
    def content() -> tuple[Bytes, int]:
        part = part_of(spec, writable=False)
        return bytes(part.outgoing()) if copies else part.outgoing(), part.marks

    return content


def of_object(obj: object, dest: int) -> Callable[[], tuple[Bytes, int]]:
    data = b"" if dest == PROC_NULL else pickle.encode(obj)
    return lambda: (data if type(data) is bytes else memoryview(buffer(data)), marks.PICKLED)


def receiving(
    context: Context, spec: object, source: int, tag: int,
    operation: "Operation | Deferred | None" = None, letter: Letter | None = None,
) -> Work[Outcome]:  # fmt: skip
    """With a `letter`, which a probe has matched, it receives that one."""
    source, tag = context.peer(source, may_be_any=True), context.tag(tag, may_be_any=True)
    part = None if spec is PICKLED or source == PROC_NULL else part_of(spec, writable=True)
    landing = part.landing(may_shrink=True) if part else None
    receive = Receive(source, context.id, tag, landing)
    yield ()  # as in `sending`
    if source == PROC_NULL:
        return FROM_NOBODY
    if letter:
        engine.inbox.deliver(letter, receive)
    else:
        engine.inbox.post(receive)
    if operation:
        operation.receive = receive
    yield (receive,)
    if not receive.is_matched:
        return Outcome(cancelled=True)
    letter = receive.letter
    sender = context.peers.index(letter.source)
    if not part or landing is None:
        return Outcome(sender, letter.tag, letter.size, pickled=letter.data)
    part.landed(landing[: letter.size])
    size = min(letter.size, part.size)
    return Outcome(sender, letter.tag, size, error=_misfit(letter, part, sender))


class Deferred(Task[Outcome | None]):
    """A receive that a shortcut has taken on. The engine takes it over at its next call."""

    receive: Receive | None = None
    size = -1  # until a shortcut has completed it

    def __init__(self, context: Context, spec: object, source: int, tag: int) -> None:
        self.context, self.source, self.tag = context, source, tag
        self.spec = tuple(spec) if type(spec) is list else spec  # the script may use its list again

    def take_over(self) -> None:
        super().__init__(receiving(self.context, self.spec, self.source, self.tag, self))
        self.done = self.resume()

    def outcome(self) -> Outcome | None:
        return super().outcome() if self.size < 0 else Outcome(self.source, self.tag, self.size)


def _misfit(letter: Letter, part: Part, sender: int) -> MPIError | None:
    is_other_struct = (
        letter.marks ^ part.marks
    ) & marks.MIXTURE and letter.size >= part.typemap.size
    is_typed = letter.size and letter.marks & marks.DTYPE and part.marks & marks.DTYPE
    if is_typed and (marks.dtypes_differ(letter.marks, part.marks) or is_other_struct):
        sent, expected = marks.name_dtype(letter.marks), marks.name_dtype(part.marks)
        return error(
            "TYPE",
            f"rank {sender} sent {sent}, and this receive expects {expected}; make the two agree, "
            "or use MPI.BYTE to reread the bytes",
        )
    if letter.size > part.size:
        sizes = f"{letter.size:,} bytes, and this receive has room for {part.size:,}"
        return error("TRUNCATE", f"rank {sender} sent {sizes}")
    if letter.marks & marks.PICKLED and part.marks & 0xFF > 1:
        warn_once(
            "this buffer has received a pickle; `send` goes with `recv`, and `Send` with `Recv`"
        )
    marks.check_order(letter.marks, part.marks)
    return None


def swapping(send: Work[None], receive: Work[Outcome]) -> Work[Outcome]:
    next(send), next(receive)  # so that neither begins if the other is refused
    yield (incoming := engine.spawn(receive), outgoing := engine.spawn(send))
    outgoing.outcome()
    return incoming.outcome()


def from_nobody() -> Work[Outcome]:
    yield ()
    return FROM_NOBODY


NOBODY_HAS_SENT: Task[Any] = engine.spawn(from_nobody())


class _Buffering:
    """Buffered sends use memory of ours. An attached buffer only raises the limit on that."""

    attached: object = None


def attach(holder: Any, buf: object) -> None:
    is_automatic = buf is None or buf is BUFFER_AUTOMATIC
    holder.attached = (
        BUFFER_AUTOMATIC if is_automatic else buffer._of(region_of(buf, writable=True), buf)
    )


def detach(holder: Any) -> object:
    attached, holder.attached = holder.attached, None
    return attached.obj if isinstance(attached, buffer) else attached


def Attach_buffer(buf: object) -> None:
    attach(_Buffering, buf)


def Detach_buffer() -> object:
    return detach(_Buffering)


def Flush_buffer() -> None:
    """The script's buffer is never in use."""


def Iflush_buffer() -> Request:
    return Request._of(Operation(None, SUCCEEDED))
