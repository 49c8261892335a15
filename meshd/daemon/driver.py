"""One group, driven: the loop between its core and its crew."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import trio

from meshd.core import actions, events
from meshd.core.commits import Commit
from meshd.core.group import Group
from meshd.core.status import GroupStatus
from meshd.daemon.buffers import Buffers
from meshd.daemon.checkpoints import Checkpoints
from meshd.daemon.crew import Supplies
from meshd.daemon.machine import Machine
from meshd.daemon.spares import Spares
from meshd.daemon.views import Views
from meshd.errors import Code, Error, InputError, Reshaped
from meshd.mailbox.region import Budget
from meshd.mailbox.view import ViewCopy

_LINGER_S = 0.0002
_SKIPS_AFTER_A_MISS = 8


class Reporter(Protocol):
    """Where the daemon's words and its workers' go."""

    def log(self, group: str, text: str) -> None: ...
    def output(self, group: str, rank: int, lines: list[str]) -> None: ...
    def failed(self, group: str, error: Error) -> None: ...


@dataclass(frozen=True)
class Facilities:
    """What all groups share."""

    machine: Machine
    budget: Budget
    spares: Spares
    reporter: Reporter
    nursery: trio.Nursery
    look_up: Callable[[str], ViewCopy | None]  # a group's view, for those that read it


@dataclass
class _Caller:
    answered: trio.Event
    outcome: actions.TaskResult | Error | None = None


def unloaded(name: str) -> Error:
    return InputError(f"{name} was unloaded", Code.NOT_FOUND)


def _anew(error: Error) -> Error:
    """Each caller raises one of its own, or their tracebacks would pile up on one."""
    return type(error)(error, error.code)


class Driver:
    def __init__(
        self, group: Group, buffers: Buffers, checkpoints: Checkpoints | None, shared: Facilities
    ) -> None:
        name = group.spec.name
        self.opened_s = time.monotonic()
        self.group = group
        self.buffers = buffers
        supplies = Supplies(
            shared.machine, shared.budget, shared.spares, buffers,
            lambda rank, lines: shared.reporter.output(name, rank, lines), shared.look_up,
        )  # fmt: skip
        self.crew = shared.machine.make_crew(group.spec, supplies, self._hear)
        self.views = Views(group, self.crew, buffers)
        self._checkpoints = checkpoints
        self._shared = shared
        self._calls = itertools.count()
        self._callers: dict[events.Call, _Caller] = {}
        self._nap = trio.CancelScope()
        self._saving = trio.Lock()
        self._lingers_to_skip = 0
        self._closing = False
        self._farewell = unloaded(name)
        self._closed = trio.Event()
        shared.nursery.start_soon(self._serve, name=name)

    async def ask(
        self, command: Callable[[events.Call], events.Command], *, brief: bool = False
    ) -> actions.TaskResult | None:
        """Give the core a command, and wait for its reply, which may be `brief` in coming."""
        if self._closing:
            raise _anew(self._farewell)
        call = next(self._calls)
        caller = self._callers[call] = _Caller(trio.Event())
        try:
            self.feed([command(call)])
            if brief:
                self._linger()
            if not caller.answered.is_set():
                await caller.answered.wait()
        finally:
            del self._callers[call]
            if not caller.answered.is_set():
                self.feed([events.Forget(call)])
        if isinstance(caller.outcome, Error):
            raise _anew(caller.outcome)
        if self._closing:
            raise _anew(self._farewell)
        return caller.outcome

    def _linger(self) -> None:
        """Two trips round trio's loop take longer than a quick task does, so wait for one here.
        After a miss we leave it for a while, so slow tasks hold up nobody."""
        self._lingers_to_skip -= 1
        if self._lingers_to_skip < 0 and len(self._callers) == 1 and not self._closing:
            news = self.crew.await_newest(_LINGER_S)
            self._lingers_to_skip = 0 if news else _SKIPS_AFTER_A_MISS
            self.feed(news + self.crew.gather())  # or its eventfd would wake `_serve` in vain

    async def reach(self, milestone: events.Milestone) -> None:
        await self.ask(lambda call: events.Await(call, milestone))

    def status(self) -> GroupStatus:
        self.poll()
        return self.group.status(self.crew.pids(), self.views.fields(), self.crew.hosts())

    @property
    def closed(self) -> bool:
        return self._closing

    def _hear(self) -> None:
        if not self._closing:
            self.feed(self.crew.gather())

    def poll(self) -> None:
        if not self._closing:
            self.feed(self.crew.gather())
            self.feed(self.crew.sample())

    async def close(self, reason: Error | None = None) -> None:
        """`reason` is for the clients that are still waiting."""
        self._farewell = reason or self._farewell
        self.feed([events.Abort(self._farewell)], quietly=True)
        self._closing = True
        self._nap.cancel()
        with trio.CancelScope(shield=True):
            await self._closed.wait()

    async def _serve(self) -> None:
        try:
            self.feed([])
            while not self._closing:
                with trio.CancelScope(deadline=self.group.wake_at_s) as self._nap:
                    await trio.lowlevel.wait_readable(self.crew)
                if self._nap.cancel_called:
                    self.poll()
                else:
                    self.feed(self.crew.gather())
        finally:
            self._closing = True
            try:
                self.crew.close()
                with trio.CancelScope(shield=True):
                    async with self._saving:
                        self.buffers.close()
                if self._checkpoints:
                    self._checkpoints.close()
            finally:
                self._closed.set()

    def feed(self, batch: list[events.Event], *, quietly: bool = False) -> None:
        if self._closing:
            return
        healthy = self.group.error is None
        trouble: Error | None = None
        decided = self.group.handle(batch, trio.current_time())
        self._shared.machine.witness(self.group, batch, decided)
        for action in decided:
            try:
                if trouble is None or isinstance(action, actions.Reply | actions.Release):
                    self._carry_out(action)
            except InputError as error:
                trouble = error
            except OSError as error:
                trouble = Error(f"the system refused what the group needs: {error}")
        if trouble:
            self.feed([events.Abort(trouble)])
        elif (
            healthy
            and self.group.error
            and not quietly
            and not isinstance(self.group.error, Reshaped)
        ):
            self._shared.reporter.failed(self.group.spec.name, self.group.error)
        # Most feeds move nothing earlier, and moving a trio deadline is not free.
        if (wake_at_s := self.group.wake_at_s) < self._nap.deadline:
            self._nap.deadline = wake_at_s

    def _carry_out(self, action: actions.Action) -> None:
        match action:
            case actions.Publish():
                self.views.before_publishing()
                self.crew.publish(action)
            case actions.Reply(call, outcome):
                if caller := self._callers.get(call):
                    caller.outcome = outcome
                    caller.answered.set()
            case actions.Launch(epoch):
                self.crew.launch(action)
                if epoch:
                    self._shared.spares.refill()
            case actions.Respawn(place):
                self.crew.launch_one(place)
                self._shared.spares.refill()
            case actions.Kill(place):
                self.crew.kill(place)
            case actions.MakeBuffers(count):
                self.crew.make_buffers(count)
            case actions.Save(commit):
                self._shared.nursery.start_soon(self._save, commit)
            case actions.Release():
                self.crew.release()
            case actions.Log(text):
                self._shared.reporter.log(self.group.spec.name, text)

    async def _save(self, commit: Commit) -> None:
        async with self._saving:
            if self._checkpoints and not self._closing:
                save = partial(self._checkpoints.save, commit, self.buffers)
                try:
                    saved = await self._shared.machine.offload(save)
                except Error as error:  # in a cluster: no second host has taken it
                    saved = events.Saved(str(error))
                self.feed([saved])
