"""The runtime's invariants, judged from outside: by what members did, and what cores were told."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from meshd.core import actions, events
from meshd.core.commits import Commit
from meshd.core.group import Group
from meshd.sim.record import Digests, History, Moment, Record
from meshd.worker import messages

# Each snapshot is given one more counter, which no manifest has. It goes wherever the commit does,
# to disk and to a successor too, and so tells which moment a member was restored to.
MARK = "meshd.sim"


@dataclass
class _Books:
    """Of one group."""

    calls: set[events.Call] = field(default_factory=set)
    published: int = 0  # in this epoch, as is the next
    ended: set[tuple[int, int]] = field(default_factory=set)  # ranks and tickets
    commit: Commit | None = None


class Checks:
    def __init__(self, broken: Callable[[str], None]) -> None:
        self._broken = broken
        self._marks: list[tuple[Moment, Digests]] = []
        self._books: dict[Group, _Books] = defaultdict(_Books)
        self._origins: dict[object, Moment] = {}  # by epoch, for which its links stand
        self._taken: set[tuple[object, int, int]] = set()

    # What members do.

    def mark(self, moment: Moment, digests: Digests) -> int:
        self._marks.append((moment, digests))
        return len(self._marks) - 1

    def restored(self, epoch: object, launch: messages.Launch, digests: Digests) -> History:
        moment, committed = self._marks[launch.restore.counters[MARK] if launch.restore else 0]
        first = self._origins.setdefault(epoch, moment)
        if digests != committed:
            self._broken(
                f"rank {launch.rank} went back to step {moment.step}, but was given another view "
                "than it had committed there"
            )
        elif first[:2] != moment[:2]:
            self._broken(
                f"rank {first.rank} went back to after {first.cause}, and rank {moment.rank} to "
                f"after {moment.cause}"
            )
        return moment.history

    def taken(self, epoch: object, rank: int, ticket: int) -> None:
        if (epoch, rank, ticket) in self._taken:
            self._broken(f"rank {rank} took ticket {ticket} twice")
        self._taken.add((epoch, rank, ticket))

    # What a core hears and decides.

    def witness(
        self, group: Group, heard: list[events.Event], decided: list[actions.Action]
    ) -> None:
        books = self._books[group]
        for event in heard:
            if isinstance(event, events.Completed):
                if event.ticket >= books.published or (event.rank, event.ticket) in books.ended:
                    self._broken(f"ticket {event.ticket} of rank {event.rank} ended twice")
                books.ended.add((event.rank, event.ticket))
            elif isinstance(event, events.Command):
                books.calls.add(event.call)
        for action in decided:
            if isinstance(action, actions.Publish):
                books.published += 1
            elif isinstance(action, actions.Launch):
                books.published, books.ended = 0, set()
            elif isinstance(action, actions.Reply):
                if action.call not in books.calls:
                    self._broken("a client's call was answered twice")
                books.calls.discard(action.call)
        if group.has_step and (commit := group.commit) and commit is not books.commit:
            books.commit = commit
            marks = [self._marks[snapshot.counters[MARK]] for snapshot in commit.snapshots]
            if len({(*moment[:2], digests.replicated) for moment, digests in marks}) > 1:
                self._broken(f"the commit of step {commit.step} counted, though members disagree")

    def history(self, commit: Commit) -> History:
        return self._marks[commit.snapshots[0].counters[MARK]][0].history

    def at_rest(self, group: Group, record: Record) -> None:
        books = self._books[group]
        if open := books.published * group.spec.size - len(books.ended):
            self._broken(f"the group has come to rest, but {open} tickets never ended")
        for task, answer in record.acknowledged:
            told = f"the task of op {task.op} and argument {task.arg}, acknowledged at step"
            if (count := record.history.count(task)) != 1:
                self._broken(f"{told} {task.step}, {'ran twice' if count else 'was lost'}")
            elif answer != record.answers.get(record.history[: record.history.index(task) + 1]):
                record.changed_answer = f"{told} {task.step}, had another result when replayed"
