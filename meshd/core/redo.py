"""Steps that are run again must give the bits that they gave the first time.

A recovery can pass a place whose digests are known: a commit that only some members completed, the
last commit of a daemon that died, or the end of a trial. The group commits there, and compares.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from meshd.core.commits import Commit, Position, contents_of
from meshd.core.events import Completed
from meshd.core.journal import RecordedDigest
from meshd.errors import Error
from meshd.worker.snapshot import Snapshot

_MAX_ARRAYS_NAMED = 8
_LIKELY_CAUSE = (
    "Most likely the program keeps state outside its arrays, such as in an attribute, a global or "
    "a random generator of its own. It may also change an array in __init__, or depend on the "
    "clock or on unseeded random numbers. `meshd sim` looks for the cause."
)


@dataclass(frozen=True)
class _FirstTime:
    snapshots: dict[int, Snapshot]  # by rank, of those that are known
    digest: str | None = None  # of all members, which is all that a journal has


class RedoChecks:
    def __init__(self, commit: Commit | None, recorded: RecordedDigest | None) -> None:
        self.compared_steps = 0  # each counts once, however often it was run
        self._known: dict[Position, _FirstTime] = {}
        self._first_step = self._launch_step = commit.step if commit else 0
        if recorded and (not commit or commit.position < (recorded.step, recorded.tasks)):
            self._known[recorded.step, recorded.tasks] = _FirstTime({}, recorded.digest)

    def begin(self, step: int) -> None:
        """An epoch starts there."""
        self._launch_step = step

    def record(self, last: Commit | None, tasks: int, completions: Iterable[Completed]) -> None:
        """Of a commit that will not count. The group is about to go back to `last`."""
        if not last:
            return  # init runs again, and may draw other random numbers
        if not self._known:
            self._first_step = last.step
        for one in completions:
            if one.snapshot:
                first_time = self._known.setdefault((one.snapshot.step, tasks), _FirstTime({}))
                first_time.snapshots[one.rank] = one.snapshot

    def is_known(self, position: Position) -> bool:
        return position in self._known

    def bound(self, limit: int, target: int) -> int:
        """Where a grant that follows `limit` must end, so that it skips no comparison."""
        return min([target, *(step for step, _ in self._known if step > limit)])

    def compare(self, commit: Commit) -> None:
        """Raises if the program did something else the first time."""
        if not self._known:
            return
        if first_time := self._known.get(commit.position):
            self._complain(commit, _difference(first_time, commit))
        if commit.finished and (furthest := max(self._known)[0]) > commit.step:
            self._complain(commit, f"finished there, though it had run on to step {furthest}")

    def committed(self, commit: Commit) -> None:
        """Nothing will go back to before this commit."""
        if self._known:
            self._known = {at: it for at, it in self._known.items() if at > commit.position}
            if not self._known:
                self.compared_steps += commit.step - self._first_step

    def _complain(self, commit: Commit, difference: str | None) -> None:
        if difference:
            raise Error(
                f"a restart changes the result: run again from step {self._launch_step}, the "
                f"program came to step {commit.step} and {difference}.\n{_LIKELY_CAUSE}"
            )


def _difference(first_time: _FirstTime, commit: Commit) -> str | None:
    differing: dict[str, None] = {}
    for rank, old in sorted(first_time.snapshots.items()):
        before, now = contents_of(old), contents_of(commit.snapshots[rank])
        differing |= {name: None for name in before | now if before.get(name) != now.get(name)}
    if differing:
        name, *others = list(differing)[:_MAX_ARRAYS_NAMED]
        also = f" (also: {', '.join(others)})" if others else ""
        return f"had other bits in array {name!r}{also}"
    if any(old.finished != commit.finished for old in first_time.snapshots.values()):
        return "finished there in only one of the two runs"
    if first_time.digest not in (None, commit.digest):
        return f"had the digest {commit.digest}, where it had had {first_time.digest}"
    return None
