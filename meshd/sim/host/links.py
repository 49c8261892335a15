"""One epoch's links, with the relay's actions taken one by one in virtual time."""

from collections.abc import Callable, Sequence
from functools import partial

from meshd.mailbox.region import Budget
from meshd.program.spec import Spec
from meshd.relay.links import ROUND_BOUND_S, Links
from meshd.sim.world.world import World


class SimulatedLinks(Links):
    def __init__(
        self, world: World, spec: Spec, budget: Budget, last_round: int, here: Sequence[int]
    ) -> None:
        super().__init__(spec.size, spec.link, budget, last_round, here)
        ranks = range(spec.size)
        self.closed = False
        self.lag_s = [0.0 for _ in ranks]  # by source: how long its next round is held up
        self.sleepers: list[list[Callable[[], None]]] = [[] for _ in ranks]  # by awaited rank
        self.doorbells: dict[int, Callable[[], None]] = {}  # by rank: wakes it, if it is asleep
        # By rank: the seconds that it has slept, and when its present sleep began.
        self.slept: list[tuple[float, float | None]] = [(0.0, None) for _ in ranks]
        self._world = world
        self._busy = [False for _ in ranks]
        self._carrying: set[tuple[int, int]] = set()
        self._overtaken: set[tuple[int, int]] = set()  # changed again while being carried
        self._forwards = [partial(self._forward, rank) for rank in ranks]
        pace = world.plan.pace
        self._latency_s, self._s_per_byte = pace.latency_s, (spec.size - 1) / pace.bytes_per_s

    def start(self) -> None:
        """The relay gets no thread."""

    def _wire_fds(self, rank: int) -> list[int]:
        return []

    def notice(self, source: int) -> None:
        """A member has done something to its lane."""
        if not self.relayed:
            if self.sleepers[source]:
                self._world.timeline.after(0.0, partial(self._ring, source))
        elif not self._busy[source] and not self.closed and self.relay.due(source):
            self._busy[source] = True
            lag_s, self.lag_s[source] = self.lag_s[source], 0.0
            if lag_s := lag_s or self._world.hesitation_s():
                self._world.timeline.after(lag_s, partial(self._copy, source))
            else:
                self._copy(source)

    def _copy(self, source: int) -> None:
        world = self._world
        takes_s = world.stretch(self._latency_s + self.relay.copy(source) * self._s_per_byte)
        world.timeline.after(takes_s, self._forwards[source])
        if world.trace:
            world.trace.transfer(source, takes_s)

    def _forward(self, source: int) -> None:
        if not self.closed:
            self.relay.forward(source)
            self._busy[source] = False
            self.notice(source)
            self._ring(source)

    def notice_channels(self, source: int) -> None:
        """A member has done something to its channels."""
        if self.closed:
            return
        if not self.relayed:
            self._knock_everywhere()
        else:
            for target in self.relay.flows_due(source):
                self._carry(source, target)

    def _carry(self, source: int, target: int) -> None:
        if (source, target) in self._carrying:
            self._overtaken.add((source, target))
            return
        self._carrying.add((source, target))
        lag_s, self.lag_s[source] = self.lag_s[source], 0.0
        copy = partial(self._copy_flow, source, target)
        self._world.timeline.after(lag_s or self._world.hesitation_s(), copy)

    def _copy_flow(self, source: int, target: int) -> None:
        if self.closed:
            return
        world, pace = self._world, self._world.plan.pace
        size_bytes = self.relay.copy_flow(source, target)
        takes_s = world.stretch(self._latency_s + size_bytes / pace.bytes_per_s)
        world.timeline.after(takes_s, partial(self._forward_flow, source, target))
        if world.trace and size_bytes:
            world.trace.transfer(source, takes_s)

    def _forward_flow(self, source: int, target: int) -> None:
        if self.closed:
            return
        self.relay.forward_flow(source, target)
        self._carrying.remove((source, target))
        if (source, target) in self._overtaken:
            self._overtaken.remove((source, target))
            self._carry(source, target)
        if ring := self.doorbells.get(target):
            ring()

    def _knock_everywhere(self) -> None:
        for ring in self.doorbells.values():
            self._world.timeline.after(0.0, ring)

    def slept_s(self, rank: int) -> float:
        before_s, since_s = self.slept[rank]
        so_far_s = 0.0 if since_s is None else self._world.timeline.now_s - since_s
        return before_s + min(so_far_s, ROUND_BOUND_S)

    def _ring(self, source: int) -> None:
        sleepers, self.sleepers[source] = self.sleepers[source], []
        for look in sleepers:
            look()

    def close(self) -> None:
        super().close()
        self.closed = True
        self.ring_all()

    def ring_all(self) -> None:
        self._knock_everywhere()
        for source, sleepers in enumerate(self.sleepers):
            if sleepers:
                self._world.timeline.after(0.0, partial(self._ring, source))
