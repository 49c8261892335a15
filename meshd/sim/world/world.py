"""One run's shared state: time, processes, and the faults that are yet to strike."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import trio

from meshd.core.group import Group
from meshd.program.kinds import ProgramKind
from meshd.program.spec import Spec
from meshd.sim.plan import OF_HOSTS, FaultKind, Plan, PlannedFault, Point
from meshd.sim.record import Probe, Record, Sign, Symptom
from meshd.sim.world.actor import Actor
from meshd.sim.world.checks import Checks
from meshd.sim.world.timeline import Timeline
from meshd.sim.world.trace import Trace

_DAEMON_WAKES_S = 100e-6
_HESITANT_SHARE = 0.2  # of actions, at the greatest jitter


@dataclass(frozen=True)
class Subject:
    """The program under test."""

    spec: Spec
    steps: int  # for a program without `step`, the number of its tasks, items or records
    kind: ProgramKind
    has_request: bool
    scratch: Path
    memory_bytes: int
    hosts: int
    items: tuple[bytes, ...] = ()  # of a job, as JSON

    @property
    def has_step(self) -> bool:
        return self.kind is ProgramKind.STEP

    @property
    def has_commits(self) -> bool:
        return self.kind in (ProgramKind.STEP, ProgramKind.CONSUMER)


@dataclass(frozen=True)
class Audience:
    """Who follows a run as it happens."""

    tell: Callable[[float, str], None] | None = None
    trace: Trace | None = None


@dataclass
class HostLife:
    """A host, from when it is switched on until it is killed."""

    host: str
    folder: Path  # its disk
    power: trio.CancelScope = field(default_factory=trio.CancelScope)
    on_power_off: Callable[[], None] = lambda: None

    @property
    def alive(self) -> bool:
        return not self.power.cancel_called


class World:
    upset_host: Callable[[PlannedFault, str], None]
    run_request: Callable[[PlannedFault], None]

    def __init__(self, subject: Subject, plan: Plan, probe: Probe | None, audience: Audience):
        self.subject = subject
        self.plan = plan
        self.probe = probe
        self.record = Record()
        self.timeline = Timeline(self._rouse_listeners, self._abort)
        self.checks = Checks(lambda text: self.end(Sign.BROKEN, text))
        self.trace = audience.trace
        if self.trace:
            self.trace.timeline = self.timeline
        self.step = 0  # the furthest that any member has come
        self.lives: dict[str, HostLife] = {}  # by host; a lone one has no name
        self.processes: list[Actor] = []
        self.listeners: list[Callable[[], None]] = []  # called when the daemon has had a turn
        self.traps: dict[int | None, dict[Point, list[PlannedFault]]] = defaultdict(dict)  # by rank
        for fault in plan.faults:
            self.traps[fault.rank].setdefault(fault.point, []).append(fault)
        self.over = self.unwinding = False
        self.escaped: BaseException | None = None
        self._tell = audience.tell
        self._random = Random(plan.seed).random
        self._jitter = plan.pace.jitter
        self.hesitant = plan.pace.jitter >= 1
        self._alerted = False
        self._link_free_s: dict[str, float] = defaultdict(float)  # by host
        self._deaths: Counter[str] = Counter()

    # Time.

    def stretch(self, seconds: float) -> float:
        return seconds * (1 + self._jitter * self._random()) if self._jitter else seconds

    def chance(self) -> float:
        return self._random()

    def hesitation_s(self) -> float:
        """Usually 0: how long the scheduler leaves somebody between two actions."""
        if not self.hesitant or self._random() > _HESITANT_SHARE:
            return 0.0
        return 3 * self._random() * self.plan.pace.latency_s

    def cross_hosts(self, sender: Actor, size_bytes: int) -> float:
        """How long until these bytes have left its host, whose members share one link."""
        now_s, takes_s = self.timeline.now_s, size_bytes / self.plan.pace.bytes_per_s
        free_s = self._link_free_s[sender.host] = (
            max(now_s, self._link_free_s[sender.host]) + takes_s
        )
        self.record.bytes_between_hosts += size_bytes
        return free_s - now_s

    def alert_daemon(self) -> None:
        """One of the descriptors that it waits on has become readable."""
        if not self._alerted:
            self._alerted = True
            self.timeline.after(self.stretch(_DAEMON_WAKES_S), self._wake_daemon)

    def _wake_daemon(self) -> None:
        self._alerted = False
        self.timeline.interrupt()

    def _rouse_listeners(self) -> None:
        listeners, self.listeners = self.listeners, []
        for listener in listeners:
            self.timeline.after(0.0, listener)

    # Faults.

    def spring(self, point: Point) -> PlannedFault | None:
        """The fault that waits for the daemon here, if its time has come."""
        due = self.traps[None].get(point)
        return due.pop(0) if due and due[0].step <= self.step else None

    def strike(self, fault: PlannedFault, process: Actor | None) -> None:
        """`process` is the one running, if any. It does not return from here if it dies."""
        self.record.fired.append((fault, self.step))
        if self._tell:
            self._tell(self.timeline.now_s, fault.told(self.step))
        if self.trace:
            self.trace.fault(process, fault.kind, fault.told(self.step))
        match fault.kind:
            case FaultKind.DAEMON_KILL | FaultKind.TORN_WRITE:
                self.kill_daemon()
            case FaultKind.TASK | FaultKind.STOP | FaultKind.UPGRADE:
                self.run_request(fault)
                self.timeline.interrupt()
            case kind if kind in OF_HOSTS and process:
                self.upset_host(fault, process.host)
            case FaultKind.KILL if process:
                process.kill()
            case FaultKind.STALL if process:
                process.sleep(fault.lasts_s)
            case FaultKind.HANG if process:
                process.wait()
            case FaultKind.SLOW_LINK if process:
                process.hold_up_link(fault.lasts_s)
        if process and process.has_exited():
            process.wait()

    def tell(self, who: str, text: str) -> None:
        if self._tell and not text.endswith("has joined"):  # every host says so of every other
            self._tell(self.timeline.now_s, f"{who} says: {text}")
        if self.trace:
            self.trace.mark(None, "log", who=who, text=text)

    # The daemon's lives.

    def power_on(self, host: str = "") -> HostLife:
        self.lives[host] = HostLife(host, self._disk(host))
        return self.lives[host]

    def _disk(self, host: str) -> Path:
        return self.subject.scratch / f"disk-{os.getpid()}-{host}-{self._deaths[host]}"

    def kill_daemon(self, host: str = "") -> None:
        """Its disk goes to the next one as it is, out of reach of this one's `finally` blocks."""
        if (life := self.lives[host]).alive:
            life.power.cancel()
            life.on_power_off()
            self._deaths[host] += 1
            if not self.over and life.folder.exists():
                life.folder.rename(self._disk(host))
            for process in self.processes:
                if process.host == host:
                    process.kill()
            self.timeline.interrupt()

    def _kill_all(self) -> None:
        for host in self.lives:
            self.kill_daemon(host)

    # Ending.

    def conclude(self, group: Group) -> None:
        if commit := group.commit:
            self.record.final, self.record.history = commit.snapshots, self.checks.history(commit)
            is_split = bool(commit.snapshots[0].row_sums)
            self.record.digest = (
                commit.digest if is_split else commit.member_digest(0, replicated=True)
            )
        self.record.pushed = [it for run in group.pipes.outbox.runs for it in run.records()][-1024:]
        self.checks.at_rest(group, self.record)
        self.over = True

    def end(self, sign: Sign, text: str) -> None:
        if not self.over:
            self.over, self.record.symptom = True, Symptom(sign, text)
            self._kill_all()

    def _abort(self, error: BaseException) -> None:
        self.over, self.escaped = True, self.escaped or error
        self._kill_all()
        self.timeline.interrupt()
