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
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from meshd.core import events
from meshd.core.actions import Action, Kill, Launch, Log, Release, Reply, Respawn
from meshd.core.commits import Commit
from meshd.core.events import Call, Milestone, Place, Sample
from meshd.core.faults import BackOff, Fault, RetryBudget, fault_of
from meshd.core.journal import Progress
from meshd.core.lockstep import Lockstep
from meshd.core.origin import Origin
from meshd.core.pool import Pool
from meshd.core.status import GroupStatus, MemberStatus, State
from meshd.core.watchdog import SAMPLE_S, Watchdog
from meshd.core.work import Work
from meshd.errors import Code, Error, InputError, OutOfStep, Reshaped
from meshd.mailbox.tickets import OP_READINGS, Status
from meshd.program.manifest import Policy
from meshd.program.spec import Spec
from meshd.text import name_ranks

LAUNCH_DEADLINE_S = 60.0  # at least; imports and loading data are not held to a short `task_ms`
_REJOIN_GRACE_S = 1.0
_SLOWEST_COMMIT_BYTES_PER_S = 100e6


class Group:
    def __init__(self, spec: Spec, origin: Origin, *, running: bool, unattended: bool) -> None:
        """An `unattended` group has no clients, so it cannot wait for anybody's demand."""
        self.spec = spec
        self.running = running
        self.error: Error | None = None
        self._steps = spec.steps
        self._origin = origin
        self._unattended = unattended
        self._actions: list[Action] = []
        self._work: Work | None = None
        self._waiters: dict[Call, Milestone] = {}
        self._loaded = False

        self._places = set(product(range(spec.size), range(spec.manifest.nodes)))
        self._epoch = -1
        self._launch_due = True
        self._joining = set(self._places)
        self._veterans: set[Place] = set()  # their processes have been ready before
        self._attached: set[Place] = set()  # they have left the previous epoch behind
        self._condemned: dict[Place, str] = {}
        self._view_bytes = 0

        self._watchdog = Watchdog()
        self._retries = RetryBudget()
        self._back_off = BackOff()
        self._samples: tuple[Sample, ...] = ()
        self._restarts: Counter[int] = Counter()
        self._recoveries = 0
        self._last_fault: str | None = None

    def handle(self, batch: Iterable[events.Event], now_s: float) -> list[Action]:
        """Call this with no events to begin with, and with `Sampled` whenever `wake_at_s` comes."""
        for event in batch:
            try:
                self._dispatch(event, now_s)
            except Error as error:
                if isinstance(event, events.Switch | events.ClientRequest):
                    self._actions.append(Reply(event.call, error))
                else:
                    self._fail(error)
        if not self.error:
            self._decide(now_s)
        self._answer_waiters()
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    # What the daemon reads.

    @property
    def state(self) -> State:
        if self.error:
            return State.FAILED
        if not self._loaded or not self._work:
            return State.STARTING
        if self._joining or self._condemned:
            return State.RECOVERING
        if self._work.done:
            return State.DONE
        return State.STOPPED if not self.running and self._work.settled else State.RUNNING

    @property
    def has_step(self) -> bool:
        return isinstance(self._work, Lockstep)

    @property
    def commit(self) -> Commit | None:
        if isinstance(self._work, Lockstep):
            return self._work.ledger.last
        return None if self._loaded else self._origin.commit

    @property
    def progress(self) -> Progress:
        return self._work.progress() if isinstance(self._work, Lockstep) else self._origin.progress

    @property
    def wake_at_s(self) -> float:
        """Infinite for a group at rest: nothing polls."""
        if self.error:
            return math.inf
        times = [self._work.wake_at_s if self._work else math.inf, *self._back_off.due_s.values()]
        if self._joining or (self._work and self._work.tickets.open):
            times.append((self._watchdog.sampled_s or 0.0) + SAMPLE_S)
        return min(times)

    @property
    def policy(self) -> Policy | None:
        return self._work.policy if self._work else self.spec.manifest.policy

    def status(
        self, pids: Mapping[int, int], fields: dict[str, float], hosts: Sequence[str] = ()
    ) -> GroupStatus:
        commit, samples, work = self.commit, self._samples, self._work
        published, missed = work.beats if work else (0, 0)
        late = [] if self.error else self._watchdog.late
        return GroupStatus(
            name=self.spec.name,
            program=self.spec.manifest.name,
            state=self.state,
            step=min((sample.step for sample in samples), default=commit.step if commit else 0),
            steps=self._steps,
            committed_step=commit.step if commit else None,
            link=self.spec.link,
            recoveries=self._recoveries,
            error=str(self.error) if self.error else None,
            last_fault=self._last_fault,
            checkpoint_error=work.ledger.save_error if isinstance(work, Lockstep) else None,
            waiting_for=late,
            waited_s=round(self._watchdog.waited_s, 1) if late else 0.0,
            published=published,
            missed=missed,
            metrics=samples[0].metrics if samples else {},
            fields=fields,
            members=[
                MemberStatus(
                    rank=rank,
                    host=hosts[rank] if hosts else None,
                    pid=pids.get(rank),
                    restarts=self._restarts[rank],
                    digest=commit.digest(rank, local=False) if commit else None,
                    local_digest=commit.digest(rank, local=True) if commit else None,
                    counters=samples[rank].counters if samples else {},
                    round_wait_s=round(samples[rank].round_wait_s, 6) if samples else 0.0,
                )
                for rank in range(self.spec.size)
            ],
        )

    # Events.

    def _dispatch(self, event: events.Event, now_s: float) -> None:
        match event:
            case events.Await(call, Milestone.FRESH) if (
                isinstance(self._work, Lockstep) and not self.error
            ):
                self._work.await_fresh(call)
            case events.Await(call, milestone):
                self._waiters[call] = milestone
            case events.Forget(call):
                self._waiters.pop(call, None)
            case events.Switch():
                self._switch(event)
            case events.Task() | events.Advance() | events.Export():
                passive = isinstance(event, events.Export) or (
                    isinstance(event, events.Task) and event.op == OP_READINGS and bool(event.data)
                )
                self._usable(needs_running=not passive).submit(event)
            case events.Saved() if isinstance(self._work, Lockstep):
                self._work.saved(event, now_s)
            case _ if self.error:
                pass
            case events.Abort(error):
                raise error
            case events.Exited():
                self._exited(event, now_s)
            case events.ProtocolViolation(place, text):
                self._condemn(place, f"corrupted its mailbox ({text}) and was killed")
            case _ if self._launch_due:
                pass  # news of an epoch that is over
            case events.Sampled(members):
                self._sampled(members, now_s)
            case events.Ready():
                self._ready(event)
            case events.LaunchFailed():
                self._launch_failed(event)
            case events.Completed():
                self._completed(event, now_s)

    def _usable(self, *, needs_running: bool) -> Work:
        name, state = self.spec.name, self.state
        if self.error:
            raise Error(f"{name} has failed; see `meshd status {name}`, then reset or unload it")
        if self._work is None or state is State.STARTING:
            raise InputError(f"{name} is still starting; try again shortly", Code.WRONG_STATE)
        if needs_running and state is State.DONE:
            raise InputError(f"{name} is not running: it is done", Code.WRONG_STATE)
        if needs_running and not self.running:
            raise InputError(f"{name} is not running; use `meshd start {name}`", Code.WRONG_STATE)
        return self._work

    def _switch(self, event: events.Switch) -> None:
        work = self._usable(needs_running=False)
        self.running = event.running
        if event.running:
            self._actions.append(Reply(event.call))
            return
        if isinstance(work, Lockstep):
            work.stop()
        self._waiters[event.call] = Milestone.SETTLED

    def _ready(self, event: events.Ready) -> None:
        if event.place not in self._joining:
            return
        self._joining.remove(event.place)
        self._veterans.add(event.place)
        self._view_bytes = max(self._view_bytes, event.view_bytes)
        self._work = self._work or self._choose_work(event)
        if not self._joining and not self._work.live:
            self._work.begin(self._view_bytes)

    def _choose_work(self, ready: events.Ready) -> Work:
        policy = self.spec.manifest.policy
        if not ready.has_step:
            if self._unattended and policy in (None, Policy.ON_DEMAND):
                self.running = False
            return Pool(self.spec, policy or Policy.ON_DEMAND, self._origin, self._actions)
        if policy is None or (self._unattended and policy is Policy.ON_DEMAND):
            policy = Policy.CONTINUOUS
        if self._steps is None:
            self._steps = ready.default_steps
        return Lockstep(self.spec, policy, self._steps, self._origin, self._actions)

    def _launch_failed(self, event: events.LaunchFailed) -> None:
        if event.status in (Status.REFUSED, Status.RESHAPED):
            raise (InputError if event.status is Status.REFUSED else Reshaped)(event.text)
        if self._keeps_mailboxes:
            self._condemn(event.place, f"could not start again:\n{event.text}")
        else:
            step = self.commit.step if self.commit else None
            self._recover(Fault(event.place[0], step, True, "raised an exception", event.text))

    def _completed(self, completion: events.Completed, now_s: float) -> None:
        if self._work is None:
            return
        if self.has_step and completion.status in (Status.RAISED, Status.LOST):
            step = self._step_of(completion.rank)
            self._recover(
                Fault(completion.rank, step, True, "raised an exception", completion.text)
            )
        elif completion.status is Status.MISMATCH:
            self._mismatch(completion.rank, completion.text)
        elif completion.status is not Status.LOST or self._loaded:  # else `Exited` starts all over
            self._work.completed(completion, now_s)

    def _mismatch(self, rank: int, text: str) -> None:
        """Final, unless an export caused it, for that is a client's affair."""
        work = self._work
        if not isinstance(work, Lockstep) or not work.blame_export(rank, Error(text)):
            raise OutOfStep(text)
        self._end_epoch()

    def _sampled(self, members: tuple[Sample, ...], now_s: float) -> None:
        work = self._work
        owed = work.tickets.owed if work else [0] * self.spec.size
        self._watchdog.observe(members, owed, self._joining, now_s)
        self._attached = {(r, node) for r, node in self._places if members[r].pulses[node]}
        for place, busy_s in self._watchdog.busy_s().items():
            if busy_s > self._deadline_s(place) and place not in self._back_off.due_s:
                doing = "did not start in time" if place in self._joining else "passed its deadline"
                task_ms = self.spec.manifest.task_ms
                self._condemn(place, f"{doing} (`task_ms` is {task_ms}) and was killed")
        if work is None or not work.live:
            return
        self._samples = members
        self._retries.progressed(min(member.step for member in members))

        front = max(range(self.spec.size), key=lambda rank: members[rank].round)
        round = members[front].round
        if gone := [r for r, m in enumerate(members) if not owed[r] and m.round < round]:
            self._mismatch(
                front,
                f"collectives do not match: rank {front} waits in round {round} of step "
                f"{members[front].step}, which {name_ranks(gone)} finished without; all members "
                "must make the same calls, and call ctx.finish() in the same step",
            )

    def _straggles(self, place: Place) -> bool:
        """Whether it is still inside a step or task of an epoch that is over."""
        return place in self._joining & self._veterans and place not in self._attached

    def _deadline_s(self, place: Place) -> float:
        task_s = self.spec.manifest.task_ms / 1000
        if place not in self._joining:
            return task_s + self._view_bytes / _SLOWEST_COMMIT_BYTES_PER_S
        if self._straggles(place):
            return task_s + _REJOIN_GRACE_S
        return max(task_s, LAUNCH_DEADLINE_S)

    # Losses.

    @property
    def _keeps_mailboxes(self) -> bool:
        """A program without steps has no commit to go back to, so its view lives on."""
        return self._loaded and not self.has_step

    def _step_of(self, rank: int) -> int | None:
        if not self.has_step or not self._loaded:
            return None
        if self._joining and self.commit:
            return self.commit.step
        return self._samples[rank].step if self._samples else 0

    def _condemn(self, place: Place, verdict: str) -> None:
        """Its successor starts only once it has exited, so the two never write at the same time."""
        if place not in self._condemned:
            self._condemned[place] = verdict
            self._actions.append(Kill(place))

    def _exited(self, event: events.Exited, now_s: float) -> None:
        place = event.place
        fault = fault_of(event, self._step_of(place[0]), self._condemned.pop(place, None))
        straggler = self._straggles(place)
        self._veterans.discard(place)
        self._restarts[fault.rank] += 1
        if self._keeps_mailboxes:
            self._joining.add(place)
            self._last_fault = str(fault)
            delay_s = self._back_off.schedule(place, now_s)
            self._actions.append(Log(f"restarting in {delay_s:g} s, because {fault}"))
        else:
            self._recover(fault, straggler=straggler)

    def _recover(self, fault: Fault, *, straggler: bool = False) -> None:
        if fault.own and not self._loaded:
            raise Error(str(fault))
        work = self._work
        blamed = fault.own and isinstance(work, Lockstep) and work.blame_caller(fault)
        if not blamed and (
            reason := self._retries.reason_to_give_up(
                fault, new_epoch=not (self._launch_due or straggler)
            )
        ):
            raise Error(reason)
        if not straggler or not self._last_fault:
            self._last_fault = str(fault)
        step = self.commit.step if self.commit else 0
        self._actions.append(Log(f"{fault.headline}; going back to step {step}"))
        self._end_epoch()

    def _end_epoch(self) -> None:
        self._recoveries += not self._joining
        self._launch_due = True
        self._joining, self._attached = set(self._places), set()
        if self._work:
            self._work.suspend()

    def _fail(self, error: Error) -> None:
        self.error = error
        self._actions.append(Release())
        for call in self._work.abandon_calls() if self._work else ():
            self._actions.append(Reply(call, error))

    # Deciding.

    def _decide(self, now_s: float) -> None:
        if self._launch_due and not self._condemned:
            self._launch_due = False
            self._epoch += 1
            self._watchdog = Watchdog()
            self._actions.append(Launch(self._epoch, self.commit, self._origin.counters))
        if self._watchdog.sampled_s is None or self._launch_due:
            self._watchdog.sampled_s = now_s
        if self._back_off.due_s:
            self._actions += map(Respawn, self._back_off.take_due(now_s))
        if self._work:
            self._loaded |= self._work.initialised and self._work.live
            self._work.decide(now_s, self.running)
            if self._work.settled:
                self._retries.rested()

    def _answer_waiters(self) -> None:
        if not self._waiters:
            return
        state = self.state
        reached = {
            Milestone.LOADED: self._loaded,
            Milestone.FRESH: self._loaded,
            Milestone.SETTLED: self.running or bool(self._work and self._work.settled),
            Milestone.ENDED: state is State.DONE or (self._unattended and state is State.STOPPED),
        }
        for call, milestone in list(self._waiters.items()):
            if self.error or reached[milestone]:
                del self._waiters[call]
                survives = milestone in (Milestone.ENDED, Milestone.FRESH)
                self._actions.append(Reply(call, None if survives else self.error))
