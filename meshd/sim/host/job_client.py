"""The user of a job program, who submits one job and keeps looking at its results."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from meshd.control import methods
from meshd.sim.record import Sign
from meshd.sim.world.world import World
from meshd.values import from_wire

_LOOK_S = 0.02
_LONGEST_GAP_S = 1.0

CallMethod = Callable[[methods.Params], Awaitable[dict[str, Any] | None]]


async def see_job_through(world: World, call: CallMethod) -> None:
    """`call` gives None for a call that was refused or lost. After a crash, run it again."""
    record, items = world.record, world.subject.items
    submit = methods.JobSubmit(world.subject.spec.name, {"lines": b"\n".join(items)})
    while record.job is None:
        if taken := await call(submit):
            record.job = taken["job"]
        else:
            await trio.sleep(_LOOK_S)
    gap_s, told = _LOOK_S, 0
    while not await _look(world, call, record.job):
        is_idle, told = told == len(record.told_outcomes), len(record.told_outcomes)
        await trio.sleep(gap_s := min(2 * gap_s, _LONGEST_GAP_S) if is_idle else _LOOK_S)


async def _look(world: World, call: CallMethod, job: str) -> bool:
    """Returns whether the job has ended."""
    rows, start, states = list[dict[str, Any]](), 0, []
    while start is not None:
        if not (page := await call(methods.JobResults(job, start, origins=True))):
            return False
        rows, start = rows + page["results"], page["next"]
        states.append(page["state"])
    # Each outcome is told with the lease that gave it, so one that is replaced cannot hide.
    told = [repr(row) for row in rows]
    if gone := world.record.told_outcomes - set(told):
        world.end(Sign.BROKEN, f"an outcome was lost after a client had seen it: {min(gone)[:200]}")
    world.record.told_outcomes |= set(told)
    if states[0] == "running":
        return False
    due = [repr(json.loads(line)) for line in world.subject.items]
    if [repr(from_wire(row["item"])) for row in rows] != due:
        world.end(Sign.BROKEN, f"{len(due)} items ended with {len(rows)} outcomes, or out of order")
    world.record.outcomes = [
        f"the error {row['error'].splitlines()[-1]!r}" if "error" in row else repr(row["result"])
        for row in rows
    ]
    return True
