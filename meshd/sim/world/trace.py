"""A run as Chrome trace JSON, which Perfetto opens. Each rank is a process there."""

import json
from collections import defaultdict
from typing import Any, TextIO

from meshd.core.group import Group
from meshd.core.status import State
from meshd.sim.world.actor import Actor
from meshd.sim.world.timeline import Timeline

MAX_EVENTS = 1_000_000
_DAEMON = 0, 0
_LINK = 0  # a thread of each rank; its workers' are their pids

Track = tuple[int, int]


class Trace:
    timeline: Timeline

    def __init__(self) -> None:
        self.dropped = 0
        self._events: list[str] = []
        self._tracks: dict[Track, str] = {}
        self._open: dict[Track, list[tuple[str, float, dict[str, Any]]]] = defaultdict(list)
        self._state: State | None = None

    def _track(self, process: Actor | None) -> Track:
        track = (process.rank + 1, process.pid) if process else _DAEMON
        self._tracks.setdefault(track, f"worker {process.pid}" if process else "group")
        return track

    def _add(self, track: Track, name: str, at_s: float, **more: Any) -> None:
        if len(self._events) == MAX_EVENTS:
            self.dropped += 1
            return
        event = {"name": name, "pid": track[0], "tid": track[1], "ts": _us(at_s), **more}
        self._events.append(json.dumps(event))

    def _span(self, track: Track, name: str, began_s: float, end_s: float, args: object) -> None:
        self._add(track, name, began_s, ph="X", dur=round(_us(end_s) - _us(began_s), 3), args=args)

    def begin(self, process: Actor | None, name: str, **args: Any) -> None:
        self._open[self._track(process)].append((name, self.timeline.now_s, args))

    def end(self, process: Actor | None, name: str) -> None:
        """Ends a span if it is open, and all within it."""
        stack = self._open[track := self._track(process)]
        while any(name == open[0] for open in stack):
            inner, began_s, args = stack.pop()
            self._span(track, inner, began_s, self.timeline.now_s, args)

    def end_all(self, process: Actor | None) -> None:
        if (not process or process.rank >= 0) and (stack := self._open[self._track(process)]):
            self.end(process, stack[0][0])

    def mark(self, process: Actor | None, name: str, **args: Any) -> None:
        self._add(self._track(process), name, self.timeline.now_s, ph="i", s="t", args=args)

    def fault(self, process: Actor | None, kind: str, story: str) -> None:
        self.mark(process, f"fault: {kind}", story=story)

    def transfer(self, source: int, takes_s: float) -> None:
        self._tracks.setdefault(track := (source + 1, _LINK), "link")
        self._span(track, "send", self.timeline.now_s, self.timeline.now_s + takes_s, {})

    def witness(self, group: Group) -> None:
        if group.state is not self._state:
            self._state = group.state
            self.end_all(None)
            self.begin(None, group.state.value)

    def write(self, file: TextIO) -> None:
        self.end_all(None)
        ranks = sorted({pid for pid, _ in self._tracks})
        names = [("process", pid, 0, f"rank {pid - 1}" if pid else "daemon") for pid in ranks]
        names += [("thread", *track, name) for track, name in sorted(self._tracks.items())]
        heads = (
            json.dumps(
                {"name": f"{of}_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": n}}
            )
            for of, pid, tid, n in names
        )
        file.write('{"traceEvents": [\n' + ",\n".join((*heads, *self._events)) + "\n]}\n")


def _us(seconds: float) -> float:
    return round(seconds * 1e6, 3)
