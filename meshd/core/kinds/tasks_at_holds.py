"""The tasks of a program with commits. Each is logged with its step, for a recovery to repeat."""

from collections import deque

from meshd.core.actions import Action, Reply, TaskResult
from meshd.core.commits import Commit
from meshd.core.durability import Durability
from meshd.core.events import Call
from meshd.core.invariant import invariant
from meshd.core.journal import Entry, TaskLog
from meshd.core.origin import Origin
from meshd.errors import Error
from meshd.mailbox.tickets import OP_READINGS


class TasksAtHolds:
    def __init__(self, origin: Origin, durability: Durability, actions: list[Action]) -> None:
        self.log = TaskLog(origin.progress, origin.commit)
        self.replay: deque[Entry] = deque()  # those that this epoch has yet to publish
        self.published = self.closed = 0  # the last one's serial number, in this epoch
        self.abandoned: tuple[Entry, ...] = ()  # all that no commit held when the group failed
        # By serial number, those that have not ended in any epoch. Records have no caller.
        self._callers: dict[int, Call | None] = {}
        self._durability = durability
        self._actions = actions

    def begin(self, commit: Commit | None) -> None:
        """An epoch starts from there."""
        self.published = self.closed = commit.tasks if commit else 0
        self.replay = deque(self.log.uncommitted.values())

    def add(self, call: Call | None, step: int, op: int, arg: int, data: bytes | None) -> Entry:
        entry = self.log.add(step, op, arg, data)
        self._callers[entry.serial] = call
        return entry

    def publishing(self, entry: Entry) -> None:
        invariant(entry.serial > self.published, "an epoch runs each task once, in order")
        self.published = entry.serial

    def is_new(self, entry: Entry) -> bool:
        return entry.serial in self._callers

    def has_caller(self, entry: Entry) -> bool:
        return self._callers.get(entry.serial) is not None

    def ended(self) -> tuple[Entry, ...]:
        """Of those that no commit holds yet."""
        return tuple(entry for entry in self.log.uncommitted.values() if not self.is_new(entry))

    def end(self, entry: Entry) -> Call | None:
        """A task that every member refused stays in the log too: it may have changed something."""
        self.log.uncommitted[entry.serial] = entry
        self._durability.add_task(entry)
        return self._callers.pop(entry.serial)

    def answer(self, call: Call, entry: Entry, outcome: TaskResult | Error, step: int) -> None:
        reply = Reply(call, outcome)
        if entry.op == OP_READINGS and entry.data:  # no client has been promised anything
            self._actions.append(reply)
        else:
            self._durability.acknowledge(reply, step, "the task took effect")

    def withdraw(self, entry: Entry, error: Error) -> None:
        self.log.drop(entry.serial)
        if (call := self._callers.pop(entry.serial)) is not None:
            self._actions.append(Reply(call, error))

    def abandon_calls(self) -> list[Call]:
        callers, self._callers = self._callers, {}
        self.abandoned = tuple(self.log.uncommitted.values())
        for serial in callers:
            self.log.drop(serial)
        return [call for call in callers.values() if call is not None]
