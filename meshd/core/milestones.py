"""Answering the clients that wait for a group to reach a milestone."""

from collections.abc import Callable, Mapping

from meshd.core.actions import Action, Reply
from meshd.core.events import Call, Milestone
from meshd.errors import Error


def answer_waiters(
    waiters: dict[Call, Milestone], reached: Mapping[Milestone, bool], error: Error | None,
    actions: list[Action], acknowledge: Callable[[Call], None],
) -> None:  # fmt: skip
    """`acknowledge` replies once the group's progress is durable, which a reader does not need."""
    for call, milestone in list(waiters.items()):
        if not error and not reached[milestone]:
            continue
        del waiters[call]
        if error:
            survives = milestone in (Milestone.ENDED, Milestone.FRESH)
            actions.append(Reply(call, None if survives else error))
        elif milestone is Milestone.FRESH:
            actions.append(Reply(call))
        else:
            acknowledge(call)
