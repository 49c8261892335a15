"""The runtime's invariants, judged from outside: by what members did, and what cores were told."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from meshd.core import actions, events
from meshd.core.commits import Commit
from meshd.core.group import Group
from meshd.mailbox.tickets import OP_RECORDS
from meshd.sim.record import Digests, History, Moment, Record
from meshd.worker import messages

# Each snapshot is given one more counter, which no manifest has. It goes wherever the commit does,
# to disk and to a successor too, and so tells which moment a member was restored to.
MOMENT_COUNTER = "meshd.sim"


@dataclass
class _Accounts:
    """Of one group."""

    calls: set[events.Call] = field(default_factory=set)
    open: set[tuple[int, int]] = field(default_factory=set)  # this epoch's ranks and tickets


class Checks:
    def __init__(self, broken: Callable[[str], None]) -> None:
        self._broken = broken
        self._marks: list[tuple[Moment, Digests]] = []
        self._accounts: dict[Group, _Accounts] = defaultdict(_Accounts)
        self._origins: dict[object, Moment] = {}  # by epoch, for which its links stand
        self._taken: set[tuple[object, int, int]] = set()

    # What members do.

    def mark(self, moment: Moment, digests: Digests) -> int:
        self._marks.append((moment, digests))
        return len(self._marks) - 1

    def restored(self, epoch: object, assignment: messages.Assignment, digests: Digests) -> History:
        saved = assignment.restore
        moment, committed = self._marks[saved.counters[MOMENT_COUNTER] if saved else 0]
        first = self._origins.setdefault(epoch, moment)
        if digests != committed:
            self._broken(
                f"rank {assignment.rank} went back to step {moment.step}, but was given another "
                "view than it had committed there"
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
        accounts = self._accounts[group]
        for event in heard:
            if isinstance(event, events.Completed):
                if (event.rank, event.ticket) not in accounts.open:
                    self._broken(f"ticket {event.ticket} of rank {event.rank} ended twice")
                accounts.open.discard((event.rank, event.ticket))
            elif isinstance(event, events.Command):
                accounts.calls.add(event.call)
        for action in decided:
            if isinstance(action, actions.Publish):
                accounts.open.update((rank, action.number) for rank in action.ranks)
            elif isinstance(action, actions.Launch):
                accounts.open.clear()
            elif isinstance(action, actions.Reply):
                if action.call not in accounts.calls:
                    self._broken("a client's call was answered twice")
                accounts.calls.discard(action.call)
            elif isinstance(action, actions.Keep) and action.commit:
                self._check_commit(action.commit)

    def _check_commit(self, commit: Commit) -> None:
        marks = [self._marks[snapshot.counters[MOMENT_COUNTER]] for snapshot in commit.snapshots]
        if len({(*moment[:2], digests.replicated) for moment, digests in marks}) > 1:
            self._broken(f"the commit of step {commit.step} counted, though members disagree")

    def history(self, commit: Commit) -> History:
        return self._marks[commit.snapshots[0].counters[MOMENT_COUNTER]][0].history

    def at_rest(self, group: Group, record: Record) -> None:
        accounts = self._accounts[group]
        if accounts.open:
            self._broken(
                f"the group has come to rest, but {len(accounts.open)} tickets never ended"
            )
        consumed = [task.arg for task in record.history if task.op == OP_RECORDS]
        for due, number in enumerate(consumed, 1):
            if number != due:
                self._broken(f"record {number} was consumed where record {due} was due")
        for task, answer in record.acknowledged:
            told = f"the task of op {task.op} and argument {task.arg}, acknowledged at step"
            if (count := record.history.count(task)) != 1:
                self._broken(f"{told} {task.step}, {'ran twice' if count else 'was lost'}")
            elif answer != record.answers.get(record.history[: record.history.index(task) + 1]):
                record.changed_answer = f"{told} {task.step}, had another result when replayed"
