"""Virtual time. It is trio's clock too, and everything else happens while trio would sleep."""

import itertools
import math
from collections.abc import Callable
from heapq import heappop, heappush

import trio


class Timeline(trio.abc.Clock):
    def __init__(
        self, on_idle: Callable[[], None], on_error: Callable[[BaseException], None]
    ) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()  # breaks ties
        self._interrupted = False
        self._on_idle = on_idle
        self._on_error = on_error

    def after(self, delay_s: float, happen: Callable[[], None]) -> None:
        heappush(self._due, (self.now_s + delay_s, next(self._order), happen))

    def interrupt(self) -> None:
        """The daemon has something to do: give it a turn before the next event."""
        self._interrupted = True

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self.now_s

    def deadline_to_sleep_time(self, deadline: float) -> float:
        """trio asks this only when none of its tasks can run."""
        due, self._interrupted = self._due, False
        try:
            self._on_idle()
            while due and due[0][0] <= deadline and not self._interrupted:
                self.now_s, _, happen = heappop(due)
                happen()
        except BaseException as error:  # trio's loop would take it for a bug of its own
            self._on_error(error)
        if not self._interrupted and self.now_s < deadline < math.inf:
            self.now_s = deadline
        return 0.0
