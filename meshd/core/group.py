"""A group's lifecycle: launches, losses and recoveries, and who is waiting for what.

Its state is never stored, only derived, by the first rule that applies:

    failed       an error was final
    starting     init has not run yet
    recovering   a worker is being replaced
    done         the last step is committed
    stopped      it was told to stop, and nothing is in flight
    running      otherwise
"""

import math
from collections.abc import Iterable, Mapping
from itertools import product

from meshd.core import events
from meshd.core.actions import Action, Keep, Kill, Release, Reply, Respawn, WriteLog
from meshd.core.commits import Commit
from meshd.core.durability import Durability
from meshd.core.events import Call, Milestone, Place, Sample
from meshd.core.faults import BackOff, Fault, fault_of
from meshd.core.kinds import first_kind, kind_for
from meshd.core.kinds.base import Kind, KindDependencies, Verdict, still_starting
from meshd.core.milestones import answer_waiters
from meshd.core.origin import Origin, Persistence
from meshd.core.pacing import SAMPLE_S
from meshd.core.pipes.ends import PipeEnds
from meshd.core.status import GroupStatus, State
from meshd.core.tally import Tally
from meshd.core.watchdog import Watchdog, deadline_s
from meshd.errors import Code, Error, InputError, OutOfStep, Reshaped, has_failed
from meshd.mailbox.tickets import TicketStatus
from meshd.program.spec import Spec


class Group:
    def __init__(self, spec: Spec, origin: Origin, persistence: Persistence) -> None:
        self.spec = spec
        self.running = origin.running  # as its user wants it
        self.error: Error | None = None
        self.has_program_failed = False  # so the error came from its workers
        self._saves_after_failure = False
        self._paused = origin.paused
        self._origin = origin
        self._in_cluster = persistence.is_spread or persistence.replicated
        self._actions: list[Action] = []
        self._durability = Durability(origin, persistence, self._actions)
        self.pipes = PipeEnds(spec, origin, persistence, self._durability, self._actions)
        self._dependencies = KindDependencies(
            spec, origin, persistence, self._durability, self.pipes, self._actions
        )
        self.kind: Kind = first_kind(self._dependencies)
        self._waiters: dict[Call, Milestone] = {}
        self._loaded = False

        self._places = set(product(range(spec.size), range(spec.manifest.nodes)))
        self._epoch = -1
        self._launch_due = True
        self._joining = set(self._places)
        self._condemned: dict[Place, str] = {}  # each with our reason to kill it
        self._view_bytes = 0

        self._watchdog = Watchdog()
        self._back_off = BackOff()
        self._tally = Tally(spec.size)
        self.setbacks = self._tally.setbacks

    def handle(
        self, batch: Iterable[events.Event], now_s: float, *, decides: bool = True
    ) -> list[Action]:
        """Call this with no events to begin with, and whenever `wake_at_s` comes: with `Sampled`,
        if `sample_at_s` has come too. A call that does not decide must soon be followed by one
        that does."""
        for event in batch:
            try:
                self._dispatch(event, now_s)
            except Error as error:
                if isinstance(event, events.Command):
                    self._actions.append(Reply(event.call, error))
                elif not self.error:
                    self.has_program_failed = isinstance(event, events.NewsOfWorkers)
                    self._saves_after_failure |= self.has_program_failed
                    self._fail(error)
        if decides:
            self._decide(now_s)
        if self.pipes.is_used:
            self.pipes.send()
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def give_up(self, error: Error) -> list[Action]:
        """`handle` has raised, so its turn is void. The daemon answers whoever was waiting."""
        self.error = self.error or error
        self._waiters.clear()
        kept = [action for action in self._actions if isinstance(action, Keep)]  # for `get`
        self._actions.clear()
        return [*kept, Release()]

    # What the daemon reads.

    @property
    def state(self) -> State:
        if self.error:
            return State.FAILED
        if not self._loaded:
            return State.STARTING
        if self._joining or self._condemned:
            return State.RECOVERING
        if self.kind.done:
            return State.DONE
        return State.STOPPED if not self.going and self.kind.settled else State.RUNNING

    @property
    def going(self) -> bool:
        return self.running and not self._paused

    @property
    def commit(self) -> Commit | None:
        return self.kind.commit

    @property
    def stuck_behind(self) -> list[str]:
        return [] if self.error else self.kind.stuck_behind

    @property
    def is_rewriting_files(self) -> bool:
        return self._durability.is_rewriting

    @property
    def tasks_done(self) -> float:
        return self.kind.tasks_done(self._tally.samples)

    @property
    def wake_at_s(self) -> float:
        """Infinite for a group at rest: nothing polls."""
        if self.error:
            return self.pipes.wake_at_s
        times = [self.kind.wake_at_s, self.pipes.wake_at_s, *self._back_off.due_s.values()]
        if self._joining or self.kind.tickets.open:
            times.append(self.sample_at_s)
        return min(times, default=math.inf)

    @property
    def sample_at_s(self) -> float:
        return (self._watchdog.sampled_s or 0.0) + SAMPLE_S

    def status(
        self, pids: Mapping[int, int], fields: dict[str, float], hosts: Mapping[int, str]
    ) -> GroupStatus:
        late = self._watchdog.late if self.kind.members_wait and not self.error else []
        lateness = late, self._watchdog.waited_s
        return self._tally.status(self.kind, self.state, self.error, lateness, pids, fields, hosts)

    # Events.

    def _dispatch(self, event: events.Event, now_s: float) -> None:
        if isinstance(event, events.NewsOfWorkers):
            if not self.error:
                self._hear_workers(event, now_s)
        elif isinstance(event, events.PipeEvent):
            self.pipes.heard(event)
        elif isinstance(event, events.ScriptEvent):
            if not self.error and self.kind.heard(event, now_s):
                self._go_back("a snapshot was lost")
        elif isinstance(event, events.DiskEvent):
            self._hear_disk(event, now_s)
        elif isinstance(event, events.Abort):
            if not self.error:
                self._saves_after_failure = event.saves_commit
                raise event.error
        else:
            self._hear_client(event)

    def _hear_client(self, event: events.Command | events.Forget | events.Resume) -> None:
        match event:
            case events.RunTask() | events.RunSteps() | events.RunExport():
                self._check_usable(needs_running=not events.is_passive(event))
                self.kind.submit(event)
            case events.Await(call, Milestone.FRESH) if self._loaded and not self.error:
                self.kind.await_fresh(call)
            case events.Await(call, milestone):
                self._waiters[call] = milestone
            case events.Forget(call):
                self._waiters.pop(call, None)
            case events.SetRunning(call, running):
                self._check_usable(needs_running=False)
                if not running:
                    self._stop(call)
                self.running = self._durability.running = running
                if running:
                    self._acknowledge(call)
            case events.Pause(call):
                self._check_usable(needs_running=False)
                self._stop(call)
                self._paused = True
            case events.Resume():
                self._paused = self.pipes.is_frozen = False
                self._durability.resume()
            case events.RunTrial(call):
                self._check_usable(needs_running=False)
                self._paused = False
                if self.running:
                    self.kind.run_trial(event)
                else:
                    self._actions.append(Reply(call))
            case events.Confirm(call):
                self._durability.confirm(Reply(call), self.kind.furthest_step, self._deed())

    def _hear_disk(self, event: events.DiskEvent, now_s: float) -> None:
        match event:
            case events.Appended():
                self._durability.appended(event)
            case events.Replicated():
                self._durability.replicated(event)
            case events.Saved():
                self.kind.saved(event, now_s)
            case events.FilesLost():
                self.pipes.files_lost()
                self._durability.files_lost(checkpoint_follows=self.kind.files_lost())
        if self.pipes.is_used:
            self._durability.decide()  # it may release records, which the kind then sees

    def _hear_workers(self, event: events.NewsOfWorkers, now_s: float) -> None:
        match event:
            case events.Exited():
                self._exited(event, now_s)
            case _ if self._launch_due:
                pass  # news of an epoch that is over
            case events.Pushed():
                self.kind.pushed(event)
            case events.Completed():
                self._completed(event, now_s)
            case events.Sampled(members):
                self._sampled(members, now_s)
            case events.Held():
                self.kind.held(event)
            case events.Stuck():
                self.kind.stuck(event)
                self._check_for_deadlock()
            case events.Ready():
                self._ready(event)
            case events.LaunchFailed():
                self._launch_failed(event)
            case events.LineBroke(rank, other) if not self.kind.is_ending:
                lost = f"lost its connection to rank {other}"
                self._recover(Fault(rank, self._step_of(rank), False, lost))
            case events.Moved():
                self._actions.append(WriteLog("its ranks move, so that each host has its share"))
                self._end_epoch(is_recovery=False)
            case events.ProtocolViolation(place, text):
                self._condemn(place, f"corrupted its mailbox ({text}) and was killed")

    def _check_usable(self, *, needs_running: bool) -> None:
        name = self.spec.name
        if self.error:
            raise has_failed(name)
        if not self._loaded:
            raise still_starting(name)
        if needs_running and self.state is State.DONE:
            raise InputError(f"{name} is not running: it is done", Code.WRONG_STATE)
        if needs_running and not self.going:
            raise InputError(f"{name} is not running; use `meshd start {name}`", Code.WRONG_STATE)

    def _stop(self, call: Call) -> None:
        self.kind.stop()
        self._waiters[call] = Milestone.SETTLED

    def _acknowledge(self, call: Call) -> None:
        self._durability.acknowledge(Reply(call), self.kind.furthest_step, self._deed())

    def _deed(self) -> str:
        return f"{self.spec.name} is {self.state} at step {self.kind.furthest_step}"

    def _ready(self, event: events.Ready) -> None:
        if event.place not in self._joining:
            return
        if self.kind.name is None:
            self._learn_kind(event)
            if self._in_cluster and not self.kind.spans_hosts and self.spec.size > 1:
                self._end_epoch()  # its ranks were spread before anybody knew
                return
        self._joining.remove(event.place)
        self.kind.joined(event.place)
        self._view_bytes = max(self._view_bytes, event.view_bytes)
        if not self._joining and not self.kind.live:
            self.kind.begin(self._view_bytes)

    def _learn_kind(self, ready: events.Ready) -> None:
        self.kind = kind_for(ready, self._dependencies)
        if self._origin.unattended and self.kind.needs_clients:
            self.running = False

    def _launch_failed(self, event: events.LaunchFailed) -> None:
        if event.status is TicketStatus.RESHAPED:
            raise Reshaped(event.text)
        if event.status is TicketStatus.REFUSED:
            raise InputError(event.text)
        if self._keeps_mailboxes:
            self._condemn(event.place, f"could not start again:\n{event.text}")
        else:
            step = self.commit.step if self.commit else None
            self._recover(Fault(event.place[0], step, True, "raised an exception", event.text))

    def _completed(self, completion: events.Completed, now_s: float) -> None:
        rank = completion.rank
        if completion.status is TicketStatus.MISMATCH:
            self._mismatch(rank, completion.text)
            return
        verdict = self.kind.completed(completion, now_s)
        if verdict is Verdict.FAULT:
            step = self._step_of(rank)
            self._recover(Fault(rank, step, True, "raised an exception", completion.text))
        elif verdict is Verdict.ROLL_BACK:
            self._go_back("only some ranks refused a task, or an export left a message")

    def _mismatch(self, rank: int, text: str) -> None:
        """A mismatch fails the group. During an export it fails only that export."""
        if not self.kind.blame_export(rank, Error(text)):
            raise OutOfStep(text)
        self._end_epoch()

    def _sampled(self, members: tuple[Sample, ...], now_s: float) -> None:
        owed, task_ms = self.kind.tickets.owed, self.spec.manifest.task_ms
        self._watchdog.observe(members, owed, self._joining, now_s)
        for place, busy_s in self._watchdog.busy_s().items():
            limit_s = deadline_s(task_ms, self._view_bytes, is_joining=place in self._joining)
            if busy_s > limit_s and place not in self._back_off.due_s:
                doing = "did not start in time" if place in self._joining else "passed its deadline"
                self._condemn(place, f"{doing} (`task_ms` is {task_ms}) and was killed")
        if not self.kind.live:
            return
        self._tally.sampled(members)
        self.kind.retries.progressed(members)
        for place, reason in self.kind.sampled(members, now_s).items():
            self._condemn(place, reason)
        self._check_for_deadlock(members)

    def _check_for_deadlock(self, samples: tuple[Sample, ...] = ()) -> None:
        if deadlock := self.kind.find_deadlock(samples):
            self._mismatch(*deadlock)

    # Losses.

    @property
    def _keeps_mailboxes(self) -> bool:
        return self._loaded and self.kind.outlives_workers and self.kind.initialised

    def _step_of(self, rank: int) -> int | None:
        if not self._loaded or not self.commit or not self.kind.has_steps:
            return None
        if self._joining:
            return self.commit.step
        return self._tally.samples[rank].step if self._tally.samples else 0

    def _condemn(self, place: Place, reason: str) -> None:
        """Its exit is handled like any other, and so comes with its last output."""
        if place not in self._condemned:
            self._condemned[place] = reason
            self._actions.append(Kill(place))

    def _exited(self, event: events.Exited, now_s: float) -> None:
        place = event.place
        fault = fault_of(event, self._step_of(place[0]), self._condemned.pop(place, None))
        if self.kind.takes_exit(event, now_s):
            return
        self._tally.restarts[fault.rank] += 1
        if self._keeps_mailboxes and not event.lost_host:
            self._joining.add(place)
            self._tally.last_fault = str(fault)
            self._tally.note_setback(fault.headline)
            delay_s = self._back_off.schedule(place, now_s, at_once=self.kind.lost(place, fault))
            when = f" in {delay_s:g} s" if delay_s else ""
            self._actions.append(WriteLog(f"restarting{when}, because {fault}"))
        else:
            self._recover(fault)

    def _recover(self, fault: Fault) -> None:
        if fault.own and not self._loaded:
            raise Error(str(fault))
        is_a_clients = fault.own and self.kind.blame_caller(fault)
        if not is_a_clients:
            self.kind.retries.spend(fault, ends_epoch=not self._launch_due)
        self._tally.last_fault = str(fault)
        self._go_back(fault.headline)

    def _go_back(self, reason: str) -> None:
        self._tally.note_setback(reason)
        self._actions.append(WriteLog(f"{reason}; going back to {self.kind.restart_point}"))
        self._end_epoch()

    def _end_epoch(self, *, is_recovery: bool = True) -> None:
        if is_recovery and not self._joining:
            self._tally.recoveries += 1
        self._launch_due, self._joining = True, set(self._places)
        self._tally.end_epoch()
        self._back_off = BackOff()
        self.kind.suspend()

    def _fail(self, error: Error) -> None:
        self.error = error
        self._actions.append(Release())
        self._actions += (Reply(call, error) for call in self.kind.abandon_calls())

    # Deciding.

    def _decide(self, now_s: float) -> None:
        if self.pipes.is_used:
            self.pipes.catch_up(now_s)
        if not self.error:
            self._launch_if_due(now_s)
            self._loaded |= self.kind.initialised and self.kind.live
            try:
                self.kind.decide(now_s, self.going)
            except Error as error:
                self._fail(error)
            if self.kind.settled:
                self.kind.retries.rested()
        is_saving = self._saves_after_failure and self.kind.save_after_failure(now_s)
        if self._waiters and not (is_saving and self._origin.unattended):
            self._answer_waiters()
        if self._durability.awaited_checkpoint is not None:
            if self.error:
                self._durability.cannot_checkpoint("its files were deleted, and it has failed")
            else:
                self.kind.decide(now_s, self.going)  # a reply that was just held waits for it
        self._durability.decide()

    def _launch_if_due(self, now_s: float) -> None:
        if self._launch_due and not self._condemned:
            self._launch_due = False
            self._epoch += 1
            self._watchdog = Watchdog()
            self._actions.append(self.kind.launch(self._epoch))
        if self._watchdog.sampled_s is None or self._launch_due:
            self._watchdog.sampled_s = now_s
        if self._back_off.due_s:
            for place in self._back_off.take_due(now_s):
                self._watchdog.forget(place)
                self._actions.append(Respawn(place))

    def _answer_waiters(self) -> None:
        state, unattended = self.state, self._origin.unattended
        reached = {
            Milestone.LOADED: self._loaded,
            Milestone.FRESH: self._loaded,
            Milestone.SETTLED: self.going or self.kind.settled,
            Milestone.ENDED: state is State.DONE or (unattended and state is State.STOPPED),
        }
        answer_waiters(self._waiters, reached, self.error, self._actions, self._acknowledge)
