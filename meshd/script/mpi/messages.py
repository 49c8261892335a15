"""A communicator's sends, receives and probes.

The blocking ones first try a shortcut in C. The rest is *work* for the engine, which is the same
whether it is then run, started, or kept in a persistent request.
"""

import warnings
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Self

from meshd.native import DONE, RELEASED
from meshd.script import marks
from meshd.script.engine import engine
from meshd.script.matching import MAX_INBOX_BYTES
from meshd.script.mpi.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from meshd.script.mpi.context import Context
from meshd.script.mpi.errors import MPIError, error
from meshd.script.mpi.foreign import region_of
from meshd.script.mpi.handles import Handle, NamedHandle, State
from meshd.script.mpi.memory import BUFFER_AUTOMATIC, buffer
from meshd.script.mpi.parts import Part, part_of
from meshd.script.mpi.pickling import pickle
from meshd.script.mpi.requests import SUCCEEDED, Operation, Prequest, Request, conclude
from meshd.script.mpi.status import Outcome, Status
from meshd.script.requests import Bytes, Letter, Receive, Task, Work

_swap, _defer = engine.endpoint.swap, engine.endpoint.defer
_send_bytes, _receive_bytes = engine.endpoint.send_bytes, engine.endpoint.receive_bytes

_FROM_NOBODY = Outcome(PROC_NULL)
_PICKLED = object()  # in place of a buffer to receive into


class _Mode(Enum):
    STANDARD = auto()
    SYNCHRONOUS = auto()
    BUFFERED = auto()


def _send(
    context: Context, content: Callable[[], tuple[Bytes, int]], dest: int, tag: int, mode: _Mode
) -> Work[None]:
    to, tag = context.peer(dest), context.tag(tag)
    data, marked = (b"", 0) if to == PROC_NULL else content()
    yield ()  # its arguments are sound, and it has done nothing yet
    if to == PROC_NULL:
        return
    if mode is _Mode.BUFFERED:
        attached = len(context.attached or _Buffering.attached or b"")  # type: ignore[arg-type]
        if engine.unsent_bytes + len(data) <= max(attached, MAX_INBOX_BYTES):
            engine.send(to, context.id, tag, marked, bytes(data))
            return
    if mode is _Mode.SYNCHRONOUS or engine.sync_sends:
        yield engine.send_synchronously(to, context.id, tag, marked, data)
    else:
        yield (engine.send(to, context.id, tag, marked, data),)


def _buffer(spec: object, *, copies: bool = False) -> Callable[[], tuple[Bytes, int]]:
    def content() -> tuple[Bytes, int]:
        part = part_of(spec, writable=False)
        return bytes(part.outgoing()) if copies else part.outgoing(), part.marks

    return content


def _pickled(obj: object, dest: int) -> Callable[[], tuple[Bytes, int]]:
    data = b"" if dest == PROC_NULL else pickle.encode(obj)
    return lambda: (data if type(data) is bytes else memoryview(buffer(data)), 0)


def _receive(
    context: Context, spec: object, source: int, tag: int, operation: "Operation | _Deferred | None" = None,
    letter: Letter | None = None,
) -> Work[Outcome]:  # fmt: skip
    """With a `letter`, which a probe has matched, it receives that one."""
    source, tag = context.peer(source, may_be_any=True), context.tag(tag, may_be_any=True)
    part = None if spec is _PICKLED or source == PROC_NULL else part_of(spec, writable=True)
    receive = Receive(source, context.id, tag, landing := part and part.landing(may_shrink=True))
    yield ()  # as in `_send`
    if source == PROC_NULL:
        return _FROM_NOBODY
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


class _Deferred(Task[Outcome | None]):
    """A receive that a shortcut has taken on. The engine takes it over at its next call."""

    receive: Receive | None = None
    size = -1  # until a shortcut has completed it

    def __init__(self, context: Context, spec: object, source: int, tag: int) -> None:
        self.context, self.source, self.tag = context, source, tag
        self.spec = tuple(spec) if type(spec) is list else spec  # the script may use its list again

    def take_over(self) -> None:
        super().__init__(_receive(self.context, self.spec, self.source, self.tag, self))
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
    marks.check_order(letter.marks, part.marks)
    return None


def _both(send: Work[None], receive: Work[Outcome]) -> Work[Outcome]:
    next(send), next(receive)  # so that neither begins if the other is refused
    yield (receiving := engine.spawn(receive), sending := engine.spawn(send))
    sending.outcome()
    return receiving.outcome()


def _probe(
    context: Context, source: int, tag: int, status: Status | None, *, blocks: bool,
    matches: bool = False,
) -> "Message | None":  # fmt: skip
    source, tag = context.peer(source, may_be_any=True), context.tag(tag, may_be_any=True)
    if source == PROC_NULL:
        conclude(_FROM_NOBODY, status, context)
        return Message(MESSAGE_NO_PROC)
    wanted, find = Receive(source, context.id, tag, None), engine.inbox.oldest_of_each_source
    with engine.atomically():
        is_any = source == ANY_SOURCE
        found = engine.choose(lambda: list(find(wanted)), blocks=blocks, has_rivals=is_any)
        if found is None:
            return None
        letter = find(wanted)[found]
        if matches:
            engine.inbox.withdraw(letter)
    conclude(Outcome(context.peers.index(found), letter.tag, letter.size), status, context)
    return Message._of(_Matched(context, letter))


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


class Messages(NamedHandle[Context]):
    def _start(self, work: Work[Any]) -> Request:
        return Request._of(Operation(self._mpi).start(work))

    def _run(self, work: Work[Outcome], status: Status | None) -> Any:
        conclude(outcome := engine.run(work), status, self._mpi)
        return pickle.decode(outcome.pickled) if outcome.pickled else None

    def _start_receive(self, spec: object, source: int, tag: int) -> Request:
        operation = Operation(self._live)
        return Request._of(operation.start(_receive(self._mpi, spec, source, tag, operation)))

    def _persistent_send(self, buf: object, dest: int, tag: int, mode: _Mode) -> Prequest:
        context = self._live
        return Prequest._for(context, lambda _: _send(context, _buffer(buf), dest, tag, mode))

    # Buffers.

    def Send(self, buf: object, dest: int, tag: int = 0) -> None:
        context = self._mpi
        if _swap(context.peers, context.id, buf, dest, tag, None, ..., 0, 0) != DONE:
            engine.run(_send(self._live, _buffer(buf), dest, tag, _Mode.STANDARD))

    def Recv(
        self,
        buf: object,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        context = self._mpi
        if status is not None or _swap(
            context.peers, context.id, None, ..., 0, buf, source, tag, 0
        ):
            self._run(_receive(self._live, buf, source, tag), status)

    def Sendrecv(
        self, sendbuf: object, dest: int, sendtag: int = 0, recvbuf: object = None,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> None:  # fmt: skip
        context = self._mpi
        if status is None:
            got = _swap(
                context.peers, context.id, sendbuf, dest, sendtag, recvbuf, source, recvtag, 0
            )
            if got == DONE:
                return
            if got == RELEASED:
                self._run(_receive(context, recvbuf, source, recvtag), status)
                return
        send = _send(self._live, _buffer(sendbuf), dest, sendtag, _Mode.STANDARD)
        self._run(_both(send, _receive(context, recvbuf, source, recvtag)), status)

    def _replacing(
        self, buf: object, dest: int, sendtag: int, source: int, tag: int
    ) -> Work[Outcome]:
        send = _send(self._live, _buffer(buf, copies=True), dest, sendtag, _Mode.STANDARD)
        return _both(send, _receive(self._mpi, buf, source, tag))

    def Sendrecv_replace(
        self, buf: object, dest: int, sendtag: int = 0, source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> None:  # fmt: skip
        self._run(self._replacing(buf, dest, sendtag, source, recvtag), status)

    def Isendrecv(
        self, sendbuf: object, dest: int, sendtag: int = 0, recvbuf: object = None,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG,
    ) -> Request:  # fmt: skip
        send = _send(self._live, _buffer(sendbuf), dest, sendtag, _Mode.STANDARD)
        return self._start(_both(send, _receive(self._mpi, recvbuf, source, recvtag)))

    def Isendrecv_replace(
        self,
        buf: object,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return self._start(self._replacing(buf, dest, sendtag, source, recvtag))

    def Ssend(self, buf: object, dest: int, tag: int = 0) -> None:
        engine.run(_send(self._live, _buffer(buf), dest, tag, _Mode.SYNCHRONOUS))

    def Bsend(self, buf: object, dest: int, tag: int = 0) -> None:
        engine.run(_send(self._live, _buffer(buf), dest, tag, _Mode.BUFFERED))

    def Isend(self, buf: object, dest: int, tag: int = 0) -> Request:
        context = self._mpi
        if _swap(context.peers, context.id, buf, dest, tag, None, ..., 0, 0) == DONE:
            return Request._of(Operation(context, SUCCEEDED))
        return self._start(_send(self._live, _buffer(buf), dest, tag, _Mode.STANDARD))

    def Issend(self, buf: object, dest: int, tag: int = 0) -> Request:
        return self._start(_send(self._live, _buffer(buf), dest, tag, _Mode.SYNCHRONOUS))

    def Ibsend(self, buf: object, dest: int, tag: int = 0) -> Request:
        return self._start(_send(self._live, _buffer(buf), dest, tag, _Mode.BUFFERED))

    def Irecv(self, buf: object, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        context = self._mpi
        if source == PROC_NULL and self:
            return Request._of(Operation(context, _NOBODY_HAS_SENT))
        operation = Operation(context, task := _Deferred(context, buf, source, tag))
        if not _defer(context.peers, context.id, buf, source, tag, task):
            return self._start_receive(buf, source, tag)
        return Request._of(operation)

    def Send_init(self, buf: object, dest: int, tag: int = 0) -> Prequest:
        return self._persistent_send(buf, dest, tag, _Mode.STANDARD)

    def Ssend_init(self, buf: object, dest: int, tag: int = 0) -> Prequest:
        return self._persistent_send(buf, dest, tag, _Mode.SYNCHRONOUS)

    def Bsend_init(self, buf: object, dest: int, tag: int = 0) -> Prequest:
        return self._persistent_send(buf, dest, tag, _Mode.BUFFERED)

    def Recv_init(self, buf: object, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        context = self._live
        return Prequest._for(context, lambda it: _receive(context, buf, source, tag, it))

    Rsend, Irsend, Rsend_init = Send, Isend, Send_init

    # Objects.

    def send(self, obj: object, dest: int, tag: int = 0) -> None:
        context, content = self._live, _pickled(obj, dest)
        if not _send_bytes(context.peers, dest, context.id, tag, 0, content()[0]):
            engine.run(_send(context, content, dest, tag, _Mode.STANDARD))

    def recv(
        self, buf: object = None, source: int = ANY_SOURCE, tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:  # fmt: skip
        context = self._live
        if buf is not None:
            warnings.warn("recv needs no buffer, and ignores this one", stacklevel=2)
        if status is None:
            data = _receive_bytes(context.peers, source, context.id, tag, 0)
            if data is not None:
                return pickle.decode(data) if data else None
        return self._run(_receive(context, _PICKLED, source, tag), status)

    def sendrecv(
        self, sendobj: object, dest: int, sendtag: int = 0, recvbuf: object = None,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> Any:  # fmt: skip
        send = _send(self._live, _pickled(sendobj, dest), dest, sendtag, _Mode.STANDARD)
        return self._run(_both(send, _receive(self._mpi, _PICKLED, source, recvtag)), status)

    def ssend(self, obj: object, dest: int, tag: int = 0) -> None:
        engine.run(_send(self._live, _pickled(obj, dest), dest, tag, _Mode.SYNCHRONOUS))

    def bsend(self, obj: object, dest: int, tag: int = 0) -> None:
        engine.run(_send(self._live, _pickled(obj, dest), dest, tag, _Mode.BUFFERED))

    def isend(self, obj: object, dest: int, tag: int = 0) -> Request:
        context, content = self._live, _pickled(obj, dest)
        if _send_bytes(context.peers, dest, context.id, tag, 0, content()[0]):
            return Request._of(Operation(context, SUCCEEDED))
        return self._start(_send(context, content, dest, tag, _Mode.STANDARD))

    def issend(self, obj: object, dest: int, tag: int = 0) -> Request:
        return self._start(_send(self._live, _pickled(obj, dest), dest, tag, _Mode.SYNCHRONOUS))

    def ibsend(self, obj: object, dest: int, tag: int = 0) -> Request:
        return self._start(_send(self._live, _pickled(obj, dest), dest, tag, _Mode.BUFFERED))

    def irecv(self, buf: object = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return self._start_receive(_PICKLED, source, tag)

    # Probes.

    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return _probe(self._live, source, tag, status, blocks=True) is not None

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return _probe(self._live, source, tag, status, blocks=False) is not None

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return _probe(self._live, source, tag, status, blocks=True, matches=True)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return _probe(self._live, source, tag, status, blocks=False, matches=True)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe

    def Attach_buffer(self, buf: object) -> None:
        attach(self._live, buf)

    def Detach_buffer(self) -> object:
        return detach(self._live)

    Flush_buffer, Iflush_buffer = staticmethod(Flush_buffer), staticmethod(Iflush_buffer)


class _Matched(State):
    def __init__(self, context: Context | None = None, letter: Letter | None = None) -> None:
        self.context, self.letter = context, letter


def _from_nobody() -> Work[Outcome]:
    yield ()
    return _FROM_NOBODY


_NOBODY_HAS_SENT: Task[Any] = engine.spawn(_from_nobody())


class Message(Handle[_Matched]):
    _error = "REQUEST"

    @classmethod
    def Probe(
        cls,
        comm: Messages,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self:
        return cls._of(Messages.Mprobe(comm, source, tag, status)._mpi)

    @classmethod
    def Iprobe(
        cls,
        comm: Messages,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self | None:
        found = Messages.Improbe(comm, source, tag, status)
        return found and cls._of(found._mpi)

    probe, iprobe = Probe, Iprobe

    def Irecv(self, buf: object) -> Request:
        context, letter = self._live.context, self._mpi.letter
        work = (
            _receive(context, buf, ANY_SOURCE, ANY_TAG, None, letter) if context else _from_nobody()
        )
        request = Request._of(Operation(context).start(work))
        self._release()
        return request

    def Recv(self, buf: object, status: Status | None = None) -> None:
        Message.Irecv(self, buf).wait(status)

    def irecv(self) -> Request:
        return Message.Irecv(self, _PICKLED)

    def recv(self, status: Status | None = None) -> Any:
        return Message.Irecv(self, _PICKLED).wait(status)


Message._define_null("MESSAGE_NULL", _Matched())
MESSAGE_NO_PROC = Message._define("MESSAGE_NO_PROC", _Matched())
