"""The class that programs derive from."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshd.program.context import Context


class Program:
    """A resident program. All its state lives in arrays from `ctx.array`.

    Define any of these:

    - `__init__(self, ctx)`: at every launch and recovery. Binds state, and changes none.
    - `init(self)`: once for a fresh view. May be `async`.
    - `async step(self)`: for each step. Makes this a step program, which runs in lockstep.
    - `task(self, op, arg) -> int`: for ops 3 to 253, and for op 0 if there is no `step`.
    - `request(self, body: bytes) -> bytes`: for `meshd req`.
    - `item(self, item)`: with `policy = "job"`, for each of a job's items. Returns its result.
    - `consume(self, record: bytes)`: with an `inbox`, for each record, between steps.
    - `async export(self, folder)`: on all members, for `--out`. Changes no state.
    """

    def __init__(self, ctx: "Context") -> None:
        self.ctx = ctx
