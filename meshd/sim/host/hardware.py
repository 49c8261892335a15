"""A simulated member's ring and exchange: the native actions, with virtual waits between them."""

from typing import Any

from meshd import native
from meshd.mailbox.tickets import TicketKind, kind_of
from meshd.native import CLOSED, DONE, FILLED, MISMATCH, RELEASED, TIMED_OUT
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
        self.closed = node.closed
        self._node = node
        self._process = process
        self._links = links
        self._held: int | None = None

    def take(self) -> tuple[int, int, int, int] | None:
        process = self._process
        while not self.closed():
            if ticket := self._node.claim():
                number, op, arg, limit = ticket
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
            process.wait_for_daemon()
        return None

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


class SimulatedExchange:
    def __init__(
        self, exchange: native.Exchange, process: SimulatedProcess, links: SimulatedLinks
    ) -> None:
        self.round, self.stamp = exchange.round, exchange.stamp
        self._native = exchange
        self._process = process
        self._links = links
        self._timeline = process.world.timeline
        self._deadline_s: float | None = None  # while it sleeps
        self._timer_set = self._listening = False

    def run(self, *call: Any) -> int:
        if not self._native.begin(*call):
            return native.UNFIT
        if trace := self._process.world.trace:
            trace.begin(self._process, "round", round=self.round() + 1)
        return self.resume()

    def resume(self) -> int:
        process, links, act = self._process, self._links, self._native.act
        world, rank, traps = process.world, process.rank, process.traps
        while True:
            outcome = act()
            if outcome == TIMED_OUT:
                if links.closed:
                    return CLOSED
                if not self._sleep():
                    return TIMED_OUT
            elif outcome in _POINTS:
                if traps:
                    process.reach(_POINTS[outcome])
                links.notice(rank)
                if world.hesitant and (pause_s := world.hesitation_s()):
                    process.sleep(pause_s)
            elif outcome == MISMATCH:
                self._check_slots()
                return MISMATCH
            else:
                if world.trace:
                    world.trace.end(process, "round")
                    if outcome != DONE:
                        world.trace.begin(process, "round", round=self.round() + 1)
                if traps:
                    process.reach(Point.FOLDED)
                if outcome == DONE:
                    return DONE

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

    def _sleep(self) -> bool:
        """Until every slot has arrived or the links have closed. False if the bound ran out."""
        process = self._process
        self._deadline_s = self._timeline.now_s + ROUND_BOUND_S
        if not self._timer_set:
            self._set_timer(ROUND_BOUND_S)
        if not self._listening:
            self._listening = True
            self._links.sleepers[self._native.missing()].append(self._look)
        if trace := process.world.trace:
            trace.begin(process, "wait", rank=self._native.missing())
        process.wait()
        if trace:
            trace.end(process, "wait")
        return not self._listening

    def _look(self) -> None:
        if self._deadline_s is None:
            self._listening = False
        elif (missing := self._native.missing()) < 0 or self._links.closed:
            self._listening, self._deadline_s = False, None
            self._process.resume()
        else:
            self._links.sleepers[missing].append(self._look)

    # Nearly every wait ends in time, so one timer serves them all and is moved on when it rings.

    def _set_timer(self, delay_s: float) -> None:
        self._timer_set = True
        self._timeline.after(delay_s, self._ring_timer)

    def _ring_timer(self) -> None:
        self._timer_set = False
        if self._deadline_s is None:
            return
        if (left_s := self._deadline_s - self._timeline.now_s) > 1e-9:
            self._set_timer(left_s)
        else:
            self._deadline_s = None
            self._process.resume()
