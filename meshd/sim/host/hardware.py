"""A simulated member's ring and exchange: the native actions, with virtual waits between them."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from meshd import native
from meshd.mailbox.tickets import TicketKind, kind_of
from meshd.native import CLOSED, DONE, FILLED, FOUND, MISMATCH, RELEASED, TIMED_OUT
from meshd.relay.links import ROUND_BOUND_S
from meshd.sim.host.links import SimulatedLinks
from meshd.sim.host.process import SimulatedProcess
from meshd.sim.plan import Point
from meshd.sim.record import Sign

_TICKET_S = 5e-6
_POINTS = {FILLED: Point.FILLED, RELEASED: Point.RELEASED}
_SHOWN_AS_TASKS = (TicketKind.REQUEST, TicketKind.INPUT)


class SimulatedRing:
    def __init__(self, node: native.Node, process: SimulatedProcess, links: SimulatedLinks) -> None:
        self.closed, self.begin_step = node.closed, node.begin_step
        self.has_news, self.is_holding = node.has_news, node.is_holding
        self._node = node
        self._process = process
        self._links = links
        self._held: int | None = None

    def take(self) -> tuple[int, int, int, int] | None:
        while not self.closed():
            if ticket := self.claim():
                return ticket
            self._process.wait_for_daemon()
        return None

    def claim(self) -> tuple[int, int, int, int] | None:
        if not (ticket := self._node.claim()):
            return None
        process, (number, op, arg, limit) = self._process, ticket
        process.world.checks.taken(self._links, process.rank, number)
        self._held = number
        if trace := process.world.trace:
            kind = kind_of(op, limit)
            name = "task" if kind in _SHOWN_AS_TASKS else kind.name.lower()
            details = {"op": op, "arg": arg} if kind is TicketKind.TASK else {}
            trace.begin(process, name, ticket=number, **details)
        process.sleep(_TICKET_S)
        process.reach(Point.TICKET)
        return ticket

    def complete(self, ticket: int, result: int, status: int, /) -> None:
        process, world = self._process, self._process.world
        if ticket != self._held:
            world.end(Sign.BROKEN, f"rank {process.rank} completed ticket {ticket} unasked")
        self._held = None
        process.reach(Point.COMPLETE)
        self._node.complete(ticket, result, status)
        world.alert_daemon()
        if world.trace:
            world.trace.end_all(process)


def _lendable(x: Any) -> Any:
    """A C program's memory may be on its stack, which is swapped out while another member runs."""
    owner = x
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return x.copy() if isinstance(getattr(owner, "obj", None), ctypes.Array) else x


class SimulatedExchange:
    def __init__(
        self, exchange: native.Exchange, process: SimulatedProcess, links: SimulatedLinks
    ) -> None:
        self.round, self.stamp, self.place = exchange.round, exchange.stamp, exchange.place
        self.found, self.accept, self.set_phase = (
            exchange.found,
            exchange.accept,
            exchange.set_phase,
        )
        self.stall, self.letters = exchange.stall, exchange.letters
        self.inbox_is_full, self.message_counts = exchange.inbox_is_full, exchange.message_counts
        self._native = exchange
        self._process = process
        self._links = links
        self._timeline = process.world.timeline
        self._in_round = False
        self._deadline_s: float | None = None  # while it sleeps
        self._is_over: Callable[[], bool] = bool  # the wait that it sleeps in
        self._timer_s = math.inf
        self._for_daemon = self._hears_daemon = self._hears_round = False
        links.doorbells[process.rank] = self._look

    def run(self, *call: Any) -> int:
        if not self._native.begin(*call):
            return native.UNFIT
        self._in_round = True
        if trace := self._process.world.trace:
            trace.begin(self._process, "round", round=self.round() + 1)
        return self.resume()

    def transfer(
        self, step: int, context: int, tag: int, x: object, to: int, source: int, out: object, /
    ) -> int:
        if not self._native.begin_transfer(step, context, tag, _lendable(x), to, source, out):
            return native.UNFIT
        return self._pass_messages(to=to, source=source)

    def trade(self, step: int, context: int, tag: int, xs: list[Any], outs: list[Any], /) -> int:
        if not self._native.begin_trade(step, context, tag, list(map(_lendable, xs)), outs):
            return native.UNFIT
        return self._pass_messages()

    def _pass_messages(self, **peers: int) -> int:
        self._in_round = False
        if trace := self._process.world.trace:
            trace.begin(self._process, "message", **peers)
        return self.resume()

    def resume(self) -> int:
        process, links, act = self._process, self._links, self._native.act
        world, rank, traps, in_round = process.world, process.rank, process.traps, self._in_round
        notice = links.notice if in_round else links.notice_channels
        while True:
            outcome = act()
            if outcome == TIMED_OUT:
                if (outcome := self._await(self._native.can_act, ROUND_BOUND_S)) != DONE:
                    return outcome
            elif outcome in _POINTS:
                if traps:
                    process.reach(_POINTS[outcome])
                notice(rank)
                if world.hesitant and (pause_s := world.hesitation_s()):
                    process.sleep(pause_s)
            elif outcome == MISMATCH:
                self._check_slots()
                return MISMATCH
            elif outcome == FOUND:
                return FOUND
            else:
                if not in_round:
                    notice(rank)
                if world.trace and (in_round or outcome == DONE):
                    world.trace.end(process, "round" if in_round else "message")
                    if outcome != DONE:
                        world.trace.begin(process, "round", round=self.round() + 1)
                if traps:
                    process.reach(Point.FOLDED)
                if outcome == DONE:
                    return DONE

    def drain(self) -> bool:
        if drained := self._native.drain():
            self._links.notice_channels(self._process.rank)  # which also tells of others' slots
        return drained

    def await_ticket(self, ring: SimulatedRing, bounded: bool, /) -> int:
        bound_s = ROUND_BOUND_S if bounded else math.inf
        return self._await(ring.has_news, bound_s, for_daemon=True, at_rest=True)

    def await_hold_end(self, ring: SimulatedRing, /) -> int:
        return self._await(lambda: not ring.is_holding(), ROUND_BOUND_S, for_daemon=True)

    def _check_slots(self) -> None:
        """A program can put the wrong call in a slot, but not the wrong round."""
        world, round = self._process.world, self.round()
        for source in range(world.subject.spec.size):
            if (held := self.stamp(source)[2]) != round:
                world.end(
                    Sign.BROKEN,
                    f"rank {self._process.rank} was told that round {round} of rank {source} had "
                    f"arrived, and its slot held round {held}",
                )

    def _await(
        self, is_over: Callable[[], bool], bound_s: float, *, for_daemon: bool = False,
        at_rest: bool = False,
    ) -> int:  # fmt: skip
        """As `member_await` does."""
        process, links, now_s = self._process, self._links, self._timeline.now_s
        if links.closed:
            return CLOSED
        if is_over() or self.drain():
            return DONE
        self._is_over, self._for_daemon, self._deadline_s = is_over, for_daemon, now_s + bound_s
        self._listen()
        self._set_timer(self._deadline_s)
        slept_s, trace = links.slept[process.rank][0], None if at_rest else process.world.trace
        if not at_rest:
            links.slept[process.rank] = slept_s, now_s
        if trace:
            awaited = {"rank": self._native.missing()} if self._in_round and not for_daemon else {}
            trace.begin(process, "wait", **awaited)
        process.wait()
        if trace:
            trace.end(process, "wait")
        if not at_rest:
            links.slept[process.rank] = slept_s + self._timeline.now_s - now_s, None
        return DONE if self._can_wake() else TIMED_OUT

    def _can_wake(self) -> bool:
        return self._is_over() or self._links.closed or self._native.can_drain()

    def _listen(self) -> None:
        if self._for_daemon and not self._hears_daemon:
            self._hears_daemon = True
            self._process.world.listeners.append(self._hear_daemon)
        elif not self._for_daemon and self._in_round and not self._hears_round:
            self._hears_round = True
            self._links.sleepers[self._native.missing()].append(self._hear_round)

    def _hear_daemon(self) -> None:
        self._hears_daemon = False
        self._look()

    def _hear_round(self) -> None:
        self._hears_round = False
        self._look()

    def _look(self) -> None:
        if self._deadline_s is None or self._process.has_exited():
            return
        if self._can_wake():
            self._deadline_s = None
            self._process.resume()
        else:
            self._listen()

    # Nearly every wait ends in time, so one timer serves them all and is moved on when it rings.

    def _set_timer(self, at_s: float) -> None:
        if self._timer_s == math.inf and at_s < math.inf:
            self._timer_s = at_s
            self._timeline.after(at_s - self._timeline.now_s, self._ring_timer)

    def _ring_timer(self) -> None:
        self._timer_s = math.inf
        if self._deadline_s is None:
            return
        if self._deadline_s - self._timeline.now_s > 1e-9:
            self._set_timer(self._deadline_s)
        else:
            self._deadline_s = None
            self._process.resume()
