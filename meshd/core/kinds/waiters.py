"""The clients that wait for a step program to reach a step, or to commit one."""

from dataclasses import dataclass

from meshd.core.commits import Commit
from meshd.core.events import Call


@dataclass(frozen=True)
class Waiter:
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
