"""One group, driven: the loop between its core, its workers and its files."""

import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

import trio

from meshd import limits
from meshd.core import actions, events
from meshd.core.group import Group
from meshd.core.origin import Origin, Persistence
from meshd.core.pacing import CHECKPOINT_GAP_S, REPLICATED_CHECKPOINT_GAP_S
from meshd.core.status import GroupStatus
from meshd.daemon.bell import Bell
from meshd.daemon.commit_store import CommitStore, Pin, pieces_of
from meshd.daemon.jobs import Jobs
from meshd.daemon.machine import Machine
from meshd.daemon.scripts.console import LogScreen, Streams
from meshd.daemon.storage.group_files import GroupFiles
from meshd.daemon.terminal import Terminal
from meshd.daemon.views import Views
from meshd.daemon.workers.interface import Spawner, Subreaper, WorkerSet
from meshd.daemon.workers.local import LocalWorkers, WorkerDependencies
from meshd.errors import Code, Error, InputError, InternalError, Reshaped
from meshd.mailbox.region import Budget
from meshd.mailbox.tickets import OP_LEASE, TicketKind
from meshd.mailbox.view import ViewCopy
from meshd.program.spec import Spec

if TYPE_CHECKING:
    from meshd.daemon.scripts.ranks import ScriptRanks

_LINGER_S = 0.0002
_GROUP_LINGER_S = 0.001  # several members must first come to a hold
_SKIPS_AFTER_A_MISS = 8


class Reporter(Protocol):
    """Where the daemon's words and its workers' go."""

    def log(self, group: str, text: str) -> None: ...
    def output(self, group: str, rank: int, lines: list[str]) -> None: ...
    def failed(self, group: str, error: Error) -> None: ...

    def internal_error(self, group: str) -> None:
        """This is called while the exception is being handled."""


class OtherHosts(Protocol):
    """What a group's leader in a cluster adds to its daemon."""

    is_replicated: bool  # a deputy has a copy of its files

    def spread(
        self,
        spec: Spec,
        local: LocalWorkers,
        ranks: "ScriptRanks | None",
        on_news: Callable[[], None],
    ) -> WorkerSet:
        """All of the group's workers. They call `on_news` when there is something to gather."""

    async def replicate(self) -> None:
        """Return once the deputy has the daemon's files as they are now, or raise Error."""

    def look_up(self, name: str) -> ViewCopy | None: ...

    @property
    def job_id_prefix(self) -> int:
        """The prefix of this group's job ids. Each group has a different one."""


class PipeCarrier(Protocol):
    def post(self, sender: "Driver", action: actions.PipeAction) -> None: ...
    def carry(self) -> None: ...


@dataclass(frozen=True)
class DriverDependencies:
    """What all of a daemon's groups share."""

    machine: Machine
    budget: Budget
    spawner: Spawner
    reporter: Reporter
    nursery: trio.Nursery
    look_up: Callable[[str], ViewCopy | None]  # a group's view, for those that read it
    other_hosts: OtherHosts | None
    plumbing: PipeCarrier
    changed: Bell  # it rings when any group may have
    streams: Streams | None = None  # for scripts; without them, they write to the log
    terminal: Terminal | None = None  # for breakpoints


@dataclass
class _Caller:
    answered: trio.Event
    outcome: actions.TaskResult | Error | None = None

    def answer(self, outcome: actions.TaskResult | Error | None) -> None:
        if not self.answered.is_set():
            self.outcome = outcome
            self.answered.set()


def unloaded(name: str) -> Error:
    return InputError(f"{name} was unloaded", Code.NOT_FOUND)


class Driver:
    def __init__(
        self,
        files: GroupFiles,
        find_origin: Callable[[Pin], Awaitable[Origin]],
        shared: DriverDependencies,
        jobs: Jobs,
        store: CommitStore | None = None,
    ) -> None:
        """`find_origin` pins the pieces of its commit. Until it returns, the group is starting."""
        self.spec = spec = files.image.spec
        self.opened_s = time.monotonic()
        self.group = Group(spec, Origin(), Persistence())
        self.files = files
        self.jobs = jobs
        self.changed = Bell()  # it rings when the group may have
        self.stranded = False  # it has files that could not be opened
        self._shared = shared
        self._kept = Pin(store or CommitStore(shared.budget))
        dependencies = WorkerDependencies(
            shared.spawner, shared.budget, shared.machine.make_links,
            partial(shared.reporter.output, spec.name), shared.look_up, shared.terminal,
        )  # fmt: skip
        self.local = LocalWorkers(spec, self._kept, dependencies)
        self._ranks = self._script_ranks() if spec.script else None
        self.workers: WorkerSet = self._ranks or self.local
        if shared.other_hosts:
            self.workers = shared.other_hosts.spread(spec, self.local, self._ranks, self._hear)
        self.views = Views(lambda: self.group, self.local, shared.machine.disk)

        self._calls = itertools.count()
        self._callers: dict[events.Call, _Caller] = {}
        self._lingers_to_skip = 0
        self._farewell = unloaded(spec.name)
        self._chores: trio.Nursery | None = None  # for as long as the core takes events
        self._life, self._nap = trio.CancelScope(), trio.CancelScope()
        self.opened, self._ended = trio.Event(), trio.Event()
        files.on_lost = self._save_everything
        shared.nursery.start_soon(self._live, find_origin, name=spec.name)

    def _script_ranks(self) -> "ScriptRanks":
        from meshd.daemon.scripts.ranks import ScriptDependencies, ScriptRanks  # few need it

        shared, name = self._shared, self.spec.name
        if not isinstance(shared.spawner, Subreaper):
            raise InputError("a script needs real processes")
        on_lines = partial(shared.reporter.output, name)
        dependencies = ScriptDependencies(
            shared.machine, shared.budget, shared.spawner,
            shared.streams or Streams(LogScreen(on_lines), LogScreen(on_lines)),
            self.files.has_journal, partial(shared.reporter.log, name), self._hear, shared.terminal,
        )  # fmt: skip
        return ScriptRanks(self.spec, dependencies)

    # For clients.

    async def ask(
        self, command: Callable[[events.Call], events.Command], *, brief: bool = False
    ) -> actions.TaskResult | None:
        """Give the core a command, and wait for its reply, which may be `brief` in coming."""
        if not self.opened.is_set():
            await self.opened.wait()
        if self.closed:
            raise self._farewell.copy()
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
            raise caller.outcome.copy()
        return caller.outcome

    def _linger(self) -> None:
        """Two trips round trio's loop take longer than a quick task does, so wait for one here.
        After a miss we leave it for a while, so slow tasks hold up nobody."""
        self._lingers_to_skip -= 1
        if self._lingers_to_skip < 0 and len(self._callers) == 1:
            self._hear(_LINGER_S if self.spec.size == 1 else _GROUP_LINGER_S)

    async def reach(self, milestone: events.Milestone) -> None:
        await self.ask(lambda call: events.Await(call, milestone))

    def status(self) -> GroupStatus:
        self.poll()
        return self.group.status(self.pids(), self.views.fields(), self.workers.hosts())

    @property
    def can_be_replayed(self) -> bool:
        """Whether its program has failed, and not something around it."""
        return self.group.has_program_failed and self.group.commit is not None

    def pids(self) -> dict[int, int]:
        return self.workers.pids()

    def own_pids(self) -> dict[int, int]:
        """Of the ranks on this host."""
        return (self._ranks or self.local).pids()

    @property
    def closed(self) -> bool:
        return self._life.cancel_called

    async def close(self, reason: Error | None = None) -> None:
        """`reason` is for the clients that are still waiting."""
        if not self.closed:
            self._farewell = reason or self._farewell
            self._life.cancel()
            self._answer_all(self._farewell)
            self.changed.ring()
            self._shared.changed.ring()
            self.feed([events.Abort(self._farewell)])
        with trio.CancelScope(shield=True):
            await self._ended.wait()

    def _answer_all(self, error: Error) -> None:
        for caller in self._callers.values():
            caller.answer(error)

    # The loop.

    async def _live(self, find_origin: Callable[[Pin], Awaitable[Origin]]) -> None:
        try:
            with self._life:
                first = await self._open(find_origin)
                async with trio.open_nursery() as self._chores:
                    try:
                        self.opened.set()
                        self.feed(first)
                        if self._ranks:
                            self._start(self._ranks.serve)
                        await self._serve()
                    finally:
                        self._chores = None
        finally:
            self._life.cancel()
            self.opened.set()
            self._answer_all(self._farewell)
            try:
                with closing(self.files), self._kept:
                    await self.workers.aclose()
                    if self.spec.script:
                        await self.local.aclose()
            except Exception:
                self._shared.reporter.internal_error(self.spec.name)
            finally:
                self._ended.set()

    async def _open(self, find_origin: Callable[[Pin], Awaitable[Origin]]) -> list[events.Event]:
        """Returns the core's first events."""
        files, others = self.files, self._shared.other_hosts
        replicated = others is not None and others.is_replicated
        gap_s = REPLICATED_CHECKPOINT_GAP_S if replicated else CHECKPOINT_GAP_S
        persistence = Persistence(
            files.has_checkpoints,
            files.has_journal,
            replicated,
            gap_s,
            is_spread=others is not None,
        )
        try:
            await files.open()
            origin = replace(await find_origin(self._kept), jobs=self.jobs.queue)
            self.group = Group(self.spec, origin, persistence)
        except Exception as error:
            self.stranded = True
            self.group = Group(self.spec, Origin(files.was_running), Persistence())
            return [events.Abort(self._explain(error))]
        return []

    async def _serve(self) -> None:
        while True:
            with trio.CancelScope(deadline=self.group.wake_at_s) as self._nap:
                await trio.lowlevel.wait_readable(self.local)
            if self._nap.cancel_called and trio.current_time() >= self.group.sample_at_s:
                self.poll()
            else:
                self._hear()

    def poll(self) -> None:
        self._hear()
        if self._chores:
            self.feed(self._sample())

    def _sample(self) -> list[events.Event]:
        try:
            samples = self.workers.samples()
        except OSError as error:
            return [events.Abort(self._explain(error))]
        if len(samples) < self.spec.size:
            return []
        return [events.Sampled(tuple(samples[rank] for rank in range(self.spec.size)))]

    def _hear(self, linger_s: float = 0.0) -> None:
        if not self._chores:
            return
        try:
            if linger_s and not self.local.await_task(linger_s):
                self._lingers_to_skip = _SKIPS_AFTER_A_MISS
            news = self.workers.gather()
        except Exception as error:
            news = [events.Abort(self._explain(error))]
        if any(map(_is_trouble, news)):
            news = self._sample() + news  # which tells the step that it happened in
        elif news and type(news[0]) is events.Pushed:
            self.feed([news.pop(0)], decides=False)  # so that its consumer hears of it first
        self.feed(news)

    def feed(self, batch: list[events.Event], *, decides: bool = True) -> None:
        if not self._chores:
            return
        was_sound = self.group.error is None
        try:
            decided = self.group.handle(batch, trio.current_time(), decides=decides)
        except Exception as error:
            failure = self._explain(error)
            decided = self.group.give_up(failure)
            self._answer_all(failure)
        self._shared.machine.witness(self.group, batch, decided)
        trouble = self._carry_out_all(decided)
        self._ring_bells(batch, decided)
        if (error_now := self.group.error) and was_sound:
            if not self.closed and not isinstance(error_now, Reshaped):
                self._shared.reporter.failed(self.spec.name, error_now)
        elif trouble and was_sound:
            self.feed([events.Abort(trouble)])
        elif self.local.has_news and decides:
            self._hear()
        self._shared.plumbing.carry()
        # Most feeds move nothing earlier, and moving a trio deadline is not free.
        if (wake_at_s := self.group.wake_at_s) < self._nap.deadline:
            self._nap.deadline = wake_at_s

    def _ring_bells(self, heard: list[events.Event], decided: list[actions.Action]) -> None:
        """Not for a mere look at a group that rests, or whoever looks would wake themselves."""
        is_busy = bool(self.group.kind.tickets.open)
        if is_busy or decided or any(type(event) is not events.Sampled for event in heard):
            self.changed.ring()
            self._shared.changed.ring()
            if not is_busy:
                self.jobs.changed.ring()  # the group may have stopped, finished or failed

    def _explain(self, error: Exception) -> Error:
        """Call this while the exception is being handled."""
        if isinstance(error, Error):
            return error
        if isinstance(error, OSError):
            return Error(f"the system refused what the group needs: {limits.explain(error)}")
        self._shared.reporter.internal_error(self.spec.name)
        return InternalError(f"internal error: {error!r}; the daemon's log has the traceback")

    # Actions.

    def _carry_out_all(self, decided: list[actions.Action]) -> Error | None:
        """After one that fails, workers get nothing more to do."""
        trouble = None
        for action in decided:
            if trouble and isinstance(action, actions.Publish | actions.Launch | actions.Respawn):
                continue
            try:
                self._carry_out(action)
            except Exception as error:
                trouble = trouble or self._explain(error)
        return trouble

    def _carry_out(self, action: actions.Action) -> None:
        match action:
            case actions.Publish(_, ticket):
                self.views.before_publishing()
                if ticket.attachment and ticket.kind is TicketKind.EXPORT:
                    self.files.image.restore()  # an export often imports more of the program
                elif ticket.attachment and ticket.op == OP_LEASE:
                    ticket.attachment = self.jobs.with_items(ticket.attachment)
                self.workers.carry_out(action)
            case actions.Reply(call, outcome):
                if caller := self._callers.get(call):
                    caller.answer(outcome)
            case actions.Deliver() | actions.SendReceipt() | actions.StuckBehindInboxes():
                self._shared.plumbing.post(self, action)
            case actions.Append(batch):
                self._start(self.files.append, batch)
            case actions.Replicate():
                self._start(self._replicate)
            case actions.Save(commit):
                self._start(self._save, action, Pin(self._kept.store, pieces_of(commit.snapshots)))
            case actions.WriteJobs():
                self.jobs.write()
            case actions.WriteLog(text):
                self._shared.reporter.log(self.spec.name, text)
            case actions.Launch() | actions.Respawn() | actions.LaunchScript():
                self.files.image.restore()
                self.workers.carry_out(action)
            case _:
                self.workers.carry_out(action)

    def _start(self, chore: Callable[..., Awaitable[events.Event | None]], *args: object) -> None:
        """Run a chore beside the loop, and tell the core how it ended."""

        async def run() -> None:
            try:
                if outcome := await chore(*args):
                    self.feed([outcome])
            except Exception as error:
                failure = self._explain(error)
                self.feed([events.Abort(failure)])
                self._answer_all(failure)  # some were waiting for this chore

        if self._chores:
            self._chores.start_soon(run)

    async def _save(self, order: actions.Save, pin: Pin) -> events.Saved:
        with pin:
            return await self.files.save(order, pin.store)

    async def _replicate(self) -> events.Replicated:
        try:
            if self._shared.other_hosts:
                await self._shared.other_hosts.replicate()
        except Error as error:
            return events.Replicated(str(error))
        return events.Replicated()

    def mend_files(self) -> None:
        self._start(self.files.mend)

    def _save_everything(self) -> None:
        """The core writes only what a reply waits for, so ask it for one."""
        self._shared.reporter.log(self.spec.name, "its files were deleted; writing them again")
        self.feed([events.FilesLost(), events.Await(next(self._calls), events.Milestone.LOADED)])


def _is_trouble(event: events.Event) -> bool:
    return isinstance(event, events.Exited) or (
        isinstance(event, events.Completed) and bool(event.text)
    )
