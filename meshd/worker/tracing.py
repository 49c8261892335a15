"""A session under `--trace`. It records each ticket, each step in it, and each call in that."""

from typing import Any

from meshd import native
from meshd.debugging.spans import Spans
from meshd.mailbox.tickets import TicketKind, kind_of
from meshd.relay.communicator import OF_COLLECTIVES, Collective
from meshd.relay.exchange import Exchange
from meshd.worker import messages
from meshd.worker.session import Owner, WorkerSession
from meshd.worker.stepper import Ring

_TICKET, _STEP, _CALL = range(3)
_ROUNDS = {native.GATHER: "allgather", native.BROADCAST: "broadcast", native.BARRIER: "barrier"}


def make_session(owner: Owner, assignment: messages.Assignment, fds: list[int]) -> WorkerSession:
    spec = assignment.spec
    if not (folder := spec.options.trace_folder):
        return WorkerSession(owner, assignment, fds)
    (spans := Spans(folder, assignment.rank, spec.size)).begin(_TICKET, "launch")

    class TracedSession(WorkerSession):
        def _attach(self, node: native.Node) -> Ring:
            return _TracedRing(node, spans)

        def _join(self, exchange: native.Exchange) -> Exchange:
            traced: Any = _TracedExchange(exchange, spans)
            return traced  # type: ignore[no-any-return]

    return TracedSession(owner, assignment, fds)


class _TracedRing:
    def __init__(self, node: native.Node, spans: Spans) -> None:
        self.node = node
        self.closed = node.closed
        self._spans = spans

    def _taken(self, ticket: tuple[int, int, int, int] | None) -> tuple[int, int, int, int] | None:
        if ticket:
            kind = kind_of(ticket[1], ticket[3])
            self._spans.begin(
                _TICKET, kind.name.lower(), ticket[1] if kind is TicketKind.TASK else ""
            )
        return ticket

    def take(self) -> tuple[int, int, int, int] | None:
        self._spans.end(_TICKET)
        return self._taken(self.node.take())

    def claim(self) -> tuple[int, int, int, int] | None:
        return self._taken(self.node.claim())

    def begin_step(self, step: int, /) -> int:
        permit = self.node.begin_step(step)
        self._spans.begin(_STEP, "step" if permit == native.MAY_STEP else "", step)
        return permit

    def complete(self, ticket: int, result: int, status: int, /) -> None:
        self._spans.end(_TICKET)
        self.node.complete(ticket, result, status)


class _TracedExchange:
    def __init__(self, exchange: native.Exchange, spans: Spans) -> None:
        self._exchange = exchange
        self._spans = spans

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exchange, name)

    def _ended(self, outcome: int) -> int:
        if outcome in (native.DONE, native.UNFIT):
            self._spans.end(_CALL)
        return outcome

    def run(self, operation: int, root: int, step: int, x: Any, out: object, /) -> int:
        self._spans.begin(_CALL, _ROUNDS.get(operation, "allreduce"), f"{x.nbytes} bytes")
        return self._ended(self._exchange.run(operation, root, step, x, out))

    def transfer(
        self, step: int, context: int, tag: int, x: object, to: int, source: int, out: object, /
    ) -> int:
        name = "recv" if to < 0 else "send" if source < 0 else "sendrecv"
        peers = [f"to {to}"] * (to >= 0) + [f"from {source}"] * (source >= 0)
        self._spans.begin(_CALL, _collective_of(context, tag) or name, ", ".join(peers))
        return self._ended(self._exchange.transfer(step, context, tag, x, to, source, out))

    def trade(self, step: int, context: int, tag: int, xs: list[Any], outs: list[Any], /) -> int:
        self._spans.begin(_CALL, _collective_of(context, tag) or "messages")
        return self._ended(self._exchange.trade(step, context, tag, xs, outs))

    def resume(self) -> int:
        return self._ended(self._exchange.resume())

    def await_ticket(self, ring: _TracedRing, bounded: bool, /) -> int:
        self._spans.end(_TICKET)
        return self._exchange.await_ticket(ring.node, bounded)

    def await_hold_end(self, ring: _TracedRing, /) -> int:
        return self._exchange.await_hold_end(ring.node)


def _collective_of(context: int, tag: int) -> str | None:
    return Collective.of_tag(tag).name.lower() if context & OF_COLLECTIVES else None
