"""The clients that wait for a step program to reach a step, or to commit one."""

from dataclasses import dataclass

from meshd.core.actions import Action, Reply, TaskResult
from meshd.core.commits import Commit, Position
from meshd.core.durability import Durability
from meshd.core.events import Call
from meshd.core.kinds.grants import Grants
from meshd.errors import Error


@dataclass(frozen=True)
class _Waiter:
    call: Call
    step: int
    tasks: int = 0
    committed: bool = False  # wait for a commit to hold the step and the tasks
    observes: bool = False  # it only reads, so its reply waits for no journal
    batch_from: int | None = None  # the call is a task of op 0, which began at this step

    def is_satisfied(self, reached: int, commit: Commit | None, end: int) -> bool:
        if self.committed:
            return holds(commit, min(self.step, end), self.tasks)
        return reached >= min(self.step, end)


def holds(commit: Commit | None, step: int, tasks: int) -> bool:
    return commit is not None and commit.step >= step and commit.tasks >= tasks


class Waiters:
    def __init__(
        self, grants: Grants, tasks: int, durability: Durability, actions: list[Action]
    ) -> None:
        self.promised: Position = grants.horizon, tasks  # what clients have been told of
        self._waiters: list[_Waiter] = []
        self._grants = grants
        self._durability = durability
        self._actions = actions

    def await_goal(self, call: Call, *, committed: bool, batch_from: int | None) -> None:
        goal = self._grants.goal
        self._waiters.append(_Waiter(call, goal, committed=committed, batch_from=batch_from))

    def await_fresh(self, call: Call) -> None:
        self._waiters.append(_Waiter(call, *self.promised, committed=True, observes=True))

    def awaited_commits(self) -> list[Position]:
        end = self._grants.end
        return [(min(it.step, end), it.tasks) for it in self._waiters if it.committed]

    def answer(self, commit: Commit | None) -> None:
        for waiter in list(self._waiters):
            if waiter.is_satisfied(self._grants.reached, commit, self._grants.end):
                self._waiters.remove(waiter)
                self._answer(waiter)

    def _answer(self, waiter: _Waiter) -> None:
        step, first = min(waiter.step, self._grants.end), waiter.batch_from
        self.promised = max(self.promised[0], step), self.promised[1]
        outcome = None if first is None else TaskResult(max(0, step - first), step)
        reply = Reply(waiter.call, outcome)
        if waiter.observes:
            self._actions.append(reply)
        else:
            self._durability.acknowledge(
                reply, self._grants.furthest, f"it has reached step {step}"
            )

    def refuse_past_goal(self, name: str) -> None:
        goal = self._grants.goal
        for waiter in [waiter for waiter in self._waiters if waiter.step > goal]:
            self._waiters.remove(waiter)
            message = f"{name} was stopped at step {goal}, before {waiter.step}"
            self._actions.append(Reply(waiter.call, Error(message)))

    def abandon_calls(self) -> list[Call]:
        calls, self._waiters = [waiter.call for waiter in self._waiters], []
        return calls
