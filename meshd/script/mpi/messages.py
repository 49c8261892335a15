"""A communicator's sends, receives and probes. The commonest first try a shortcut in C."""

import warnings
from typing import Any, Self

from meshd.native import DONE, RELEASED
from meshd.script import marks
from meshd.script.engine import engine
from meshd.script.mpi.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from meshd.script.mpi.context import Context
from meshd.script.mpi.handles import Handle, NamedHandle, State
from meshd.script.mpi.pickling import pickle
from meshd.script.mpi.requests import SUCCEEDED, Operation, Prequest, Request, conclude
from meshd.script.mpi.status import Outcome, Status
from meshd.script.mpi.transfers import (
    FROM_NOBODY,
    NOBODY_HAS_SENT,
    PICKLED,
    Deferred,
    Flush_buffer,
    Iflush_buffer,
    Mode,
    attach,
    detach,
    from_nobody,
    of_buffer,
    of_object,
    receiving,
    sending,
    swapping,
)
from meshd.script.requests import Letter, Receive, Work

_swap, _defer = engine.endpoint.swap, engine.endpoint.defer
_send_bytes, _receive_bytes = engine.endpoint.send_bytes, engine.endpoint.receive_bytes


def _probe(
    context: Context, source: int, tag: int, status: Status | None, *, blocks: bool,
    matches: bool = False,
) -> "Message | None":  # fmt: skip
    source, tag = context.peer(source, may_be_any=True), context.tag(tag, may_be_any=True)
    if source == PROC_NULL:
        conclude(FROM_NOBODY, status, context)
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


class Messages(NamedHandle[Context]):
    def _start(self, work: Work[Any]) -> Request:
        return Request._of(Operation(self._mpi).start(work))

    def _run(self, work: Work[Outcome], status: Status | None) -> Any:
        conclude(outcome := engine.run(work), status, self._mpi)
        return pickle.decode(outcome.pickled) if outcome.pickled else None

    def _start_receive(self, spec: object, source: int, tag: int) -> Request:
        operation = Operation(self._live)
        return Request._of(operation.start(receiving(self._mpi, spec, source, tag, operation)))

    def _persistent_send(self, buf: object, dest: int, tag: int, mode: Mode) -> Prequest:
        context = self._live
        return Prequest._for(context, lambda _: sending(context, of_buffer(buf), dest, tag, mode))

    # Buffers.

    def Send(self, buf: object, dest: int, tag: int = 0) -> None:
        context = self._mpi
        if _swap(context.peers, context.id, buf, dest, tag, None, ..., 0, 0) != DONE:
            engine.run(sending(self._live, of_buffer(buf), dest, tag, Mode.STANDARD))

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
            self._run(receiving(self._live, buf, source, tag), status)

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
                self._run(receiving(context, recvbuf, source, recvtag), status)
                return
        send = sending(self._live, of_buffer(sendbuf), dest, sendtag, Mode.STANDARD)
        self._run(swapping(send, receiving(context, recvbuf, source, recvtag)), status)

    def _replacing(
        self, buf: object, dest: int, sendtag: int, source: int, tag: int
    ) -> Work[Outcome]:
        send = sending(self._live, of_buffer(buf, copies=True), dest, sendtag, Mode.STANDARD)
        return swapping(send, receiving(self._mpi, buf, source, tag))

    def Sendrecv_replace(
        self, buf: object, dest: int, sendtag: int = 0, source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> None:  # fmt: skip
        self._run(self._replacing(buf, dest, sendtag, source, recvtag), status)

    def Isendrecv(
        self, sendbuf: object, dest: int, sendtag: int = 0, recvbuf: object = None,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG,
    ) -> Request:  # fmt: skip
        send = sending(self._live, of_buffer(sendbuf), dest, sendtag, Mode.STANDARD)
        return self._start(swapping(send, receiving(self._mpi, recvbuf, source, recvtag)))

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
        engine.run(sending(self._live, of_buffer(buf), dest, tag, Mode.SYNCHRONOUS))

    def Bsend(self, buf: object, dest: int, tag: int = 0) -> None:
        engine.run(sending(self._live, of_buffer(buf), dest, tag, Mode.BUFFERED))

    def Isend(self, buf: object, dest: int, tag: int = 0) -> Request:
        context = self._mpi
        if _swap(context.peers, context.id, buf, dest, tag, None, ..., 0, 0) == DONE:
            return Request._of(Operation(context, SUCCEEDED))
        return self._start(sending(self._live, of_buffer(buf), dest, tag, Mode.STANDARD))

    def Issend(self, buf: object, dest: int, tag: int = 0) -> Request:
        return self._start(sending(self._live, of_buffer(buf), dest, tag, Mode.SYNCHRONOUS))

    def Ibsend(self, buf: object, dest: int, tag: int = 0) -> Request:
        return self._start(sending(self._live, of_buffer(buf), dest, tag, Mode.BUFFERED))

    def Irecv(self, buf: object, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        context = self._mpi
        if source == PROC_NULL and self:
            return Request._of(Operation(context, NOBODY_HAS_SENT))
        operation = Operation(context, task := Deferred(context, buf, source, tag))
        if not _defer(context.peers, context.id, buf, source, tag, task):
            return self._start_receive(buf, source, tag)
        return Request._of(operation)

    def Send_init(self, buf: object, dest: int, tag: int = 0) -> Prequest:
        return self._persistent_send(buf, dest, tag, Mode.STANDARD)

    def Ssend_init(self, buf: object, dest: int, tag: int = 0) -> Prequest:
        return self._persistent_send(buf, dest, tag, Mode.SYNCHRONOUS)

    def Bsend_init(self, buf: object, dest: int, tag: int = 0) -> Prequest:
        return self._persistent_send(buf, dest, tag, Mode.BUFFERED)

    def Recv_init(self, buf: object, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        context = self._live
        return Prequest._for(context, lambda it: receiving(context, buf, source, tag, it))

    Rsend, Irsend, Rsend_init = Send, Isend, Send_init

    # Objects.

    def send(self, obj: object, dest: int, tag: int = 0) -> None:
        context, content = self._live, of_object(obj, dest)
        if not _send_bytes(context.peers, dest, context.id, tag, marks.PICKLED, content()[0]):
            engine.run(sending(context, content, dest, tag, Mode.STANDARD))

    def recv(
        self, buf: object = None, source: int = ANY_SOURCE, tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:  # fmt: skip
        context = self._live
        if buf is not None:
            warnings.warn("recv needs no buffer, and ignores this one", stacklevel=2)
        if status is None:
            data = _receive_bytes(context.peers, source, context.id, tag, marks.PICKLED)
            if data is not None:
                return pickle.decode(data) if data else None
        return self._run(receiving(context, PICKLED, source, tag), status)

    def sendrecv(
        self, sendobj: object, dest: int, sendtag: int = 0, recvbuf: object = None,
        source: int = ANY_SOURCE, recvtag: int = ANY_TAG, status: Status | None = None,
    ) -> Any:  # fmt: skip
        send = sending(self._live, of_object(sendobj, dest), dest, sendtag, Mode.STANDARD)
        return self._run(swapping(send, receiving(self._mpi, PICKLED, source, recvtag)), status)

    def ssend(self, obj: object, dest: int, tag: int = 0) -> None:
        engine.run(sending(self._live, of_object(obj, dest), dest, tag, Mode.SYNCHRONOUS))

    def bsend(self, obj: object, dest: int, tag: int = 0) -> None:
        engine.run(sending(self._live, of_object(obj, dest), dest, tag, Mode.BUFFERED))

    def isend(self, obj: object, dest: int, tag: int = 0) -> Request:
        context, content = self._live, of_object(obj, dest)
        if _send_bytes(context.peers, dest, context.id, tag, marks.PICKLED, content()[0]):
            return Request._of(Operation(context, SUCCEEDED))
        return self._start(sending(context, content, dest, tag, Mode.STANDARD))

    def issend(self, obj: object, dest: int, tag: int = 0) -> Request:
        return self._start(sending(self._live, of_object(obj, dest), dest, tag, Mode.SYNCHRONOUS))

    def ibsend(self, obj: object, dest: int, tag: int = 0) -> Request:
        return self._start(sending(self._live, of_object(obj, dest), dest, tag, Mode.BUFFERED))

    def irecv(self, buf: object = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return self._start_receive(PICKLED, source, tag)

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
            receiving(context, buf, ANY_SOURCE, ANY_TAG, None, letter) if context else from_nobody()
        )
        request = Request._of(Operation(context).start(work))
        self._release()
        return request

    def Recv(self, buf: object, status: Status | None = None) -> None:
        Message.Irecv(self, buf).wait(status)

    def irecv(self) -> Request:
        return Message.Irecv(self, PICKLED)

    def recv(self, status: Status | None = None) -> Any:
        return Message.Irecv(self, PICKLED).wait(status)


Message._define_null("MESSAGE_NULL", _Matched())
MESSAGE_NO_PROC = Message._define("MESSAGE_NO_PROC", _Matched())
