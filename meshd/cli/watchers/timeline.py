"""`--trace`: the ranks' spans and the group's states, as Chrome trace JSON, for Perfetto."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from meshd import limits
from meshd.cli.output import complain
from meshd.daemon.service import Daemon
from meshd.debugging.spans import FULL
from meshd.errors import Error, InputError
from meshd.program.scratch import Scratch

_MAX_MARKS = 10_000
Event = dict[str, Any]


@contextmanager
def recording(path: Path) -> Iterator["Timeline"]:
    try:
        path.open("a").close()
    except OSError as error:
        raise InputError(f"cannot write the trace {path}: {limits.explain(error)}") from None
    with Scratch() as scratch:
        timeline = Timeline(str(scratch.path))
        try:
            yield timeline
        finally:
            try:
                if timeline.has_begun or not path.stat().st_size:
                    with path.open("w") as file:
                        timeline.write(file)
            except OSError as error:
                raise Error(f"cannot write the trace {path}: {limits.explain(error)}") from None


class Timeline:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._began_ns = time.monotonic_ns()
        self._states = [(self._began_ns, "starting")]
        self._marks: list[tuple[int, str]] = []

    @property
    def has_begun(self) -> bool:
        """Until then, the trace of an earlier run is worth more."""
        return len(self._states) > 1

    def mark(self, text: str) -> None:
        if len(self._marks) < _MAX_MARKS:
            self._marks.append((time.monotonic_ns(), text))

    async def follow(self, daemon: Daemon) -> None:
        while len(self._states) < _MAX_MARKS:
            await daemon.changed.wait()
            for entry in daemon.registry.entries.values():
                if (state := entry.driver.group.state.value) != self._states[-1][1]:
                    self._states.append((time.monotonic_ns(), state))

    def write(self, file: TextIO) -> None:
        file.write('{"traceEvents": [')
        for index, event in enumerate(self._events(time.monotonic_ns())):
            file.write(("," if index else "") + "\n" + json.dumps(event))
        file.write("\n]}\n")

    def _events(self, end_ns: int) -> Iterator[Event]:
        """Rank r is process r + 1, as in the simulator's traces."""
        yield from _names(0, 0, "daemon", "group")
        ends = [at_ns for at_ns, _ in self._states[1:]] + [end_ns]
        for (at_ns, state), until_ns in zip(self._states, ends, strict=True):
            yield self._span(0, 0, state, at_ns, until_ns, "")
        for at_ns, text in self._marks:
            mark = self._span(0, 0, text.partition("\n")[0], at_ns, at_ns, text)
            yield mark | {"ph": "i", "s": "g"}
        for path in sorted(Path(self.folder).glob("*.spans")):
            with path.open(encoding="utf-8", errors="replace", newline="\n") as lines:
                yield from self._spans_in(lines, int(path.stem), end_ns)

    def _spans_in(self, lines: TextIO, rank: int, end_ns: int) -> Iterator[Event]:
        stacks: dict[int, list[tuple[int, str, int, str]]] = defaultdict(list)  # by thread
        is_full = False
        for line in lines:
            *numbers, name, detail = line.rstrip("\n").split("\t", 5) + [""] * (line[-1] != "\n")
            if len(numbers) != 4 or not all(map(str.isdecimal, numbers)):
                continue  # the disk was full
            at_ns, pid, thread, depth = map(int, numbers)
            if thread not in stacks:
                yield from _names(rank + 1, thread, f"rank {rank}", f"worker {pid}")
            while (stack := stacks[thread]) and stack[-1][0] >= depth:
                _, its_name, began_ns, its_detail = stack.pop()
                yield self._span(rank + 1, thread, its_name, began_ns, at_ns, its_detail)
            if name:
                stack.append((depth, name, at_ns, detail))
            if name == FULL and not (is_full or rank):
                complain(
                    f"the trace has only the first {(at_ns - self._began_ns) / 1e9:.1f} s of calls"
                )
                is_full = True
        for thread, stack in stacks.items():  # its worker was killed, or the run has ended
            changes = (at_ns for at_ns, state in self._states if state in ("recovering", "failed"))
            until_ns = next((it for it in changes if stack and it > stack[-1][2]), end_ns)
            for _, name, began_ns, detail in stack:
                yield self._span(rank + 1, thread, name, began_ns, until_ns, detail)

    def _span(self, pid: int, tid: int, name: str, at_ns: int, until_ns: int, detail: str) -> Event:
        args = (
            {"step": int(detail)} if name == "step" and detail.isdecimal() else {"detail": detail}
        )
        times = {"ts": (at_ns - self._began_ns) / 1000, "dur": (until_ns - at_ns) / 1000}
        return {
            "name": name,
            "ph": "X",
            "pid": pid,
            "tid": tid,
            **times,
            "args": args if detail else {},
        }


def _names(pid: int, tid: int, process: str, thread: str) -> Iterator[Event]:
    for of, name in (("process", process), ("thread", thread)):
        yield {"name": f"{of}_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}
