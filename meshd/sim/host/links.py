"""One epoch's links, with the relay's actions taken one by one in virtual time."""

from collections.abc import Callable, Sequence
from functools import partial

from meshd.mailbox.region import Budget
from meshd.program.spec import Spec
from meshd.relay.links import Links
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
        self.on_release: Callable[[], None] | None = None  # a transport's, if it spans hosts
        self._world = world
        self._busy = [False for _ in ranks]
        self._forwards = [partial(self._forward, rank) for rank in ranks]
        pace = world.plan.pace
        self._latency_s, self._s_per_byte = pace.latency_s, (spec.size - 1) / pace.bytes_per_s

    def start(self) -> None:
        """The relay gets no thread."""

    def notice(self, source: int) -> None:
        """A member has done something to its lane."""
        if self.on_release:
            if not self.closed:
                self.on_release()
        elif not self.relayed:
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

    def _ring(self, source: int) -> None:
        sleepers, self.sleepers[source] = self.sleepers[source], []
        for look in sleepers:
            look()

    def close(self) -> None:
        super().close()
        self.closed = True
        self.ring_all()

    def ring_all(self) -> None:
        for source, sleepers in enumerate(self.sleepers):
            if sleepers:
                self._world.timeline.after(0.0, partial(self._ring, source))
