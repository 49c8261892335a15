"""What a seed stands for: a pace, and which faults strike when."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import StrEnum
from random import Random

from meshd.mailbox.tickets import OP_INPUT, OP_REQUEST
from meshd.relay.links import ROUND_BOUND_S, Link


class FaultKind(StrEnum):
    KILL = "kill"
    STALL = "stall"
    HANG = "hang"
    SLOW_LINK = "slow_link"
    DAEMON_KILL = "daemon_kill"
    TORN_WRITE = "torn_write"
    FAILED_WRITE = "failed_write"
    TASK = "task"
    STOP = "stop"
    UPGRADE = "upgrade"
    # Only with several hosts.
    HOST_KILL = "host_kill"
    PARTITION = "partition"
    LOST_CONNECTION = "lost_connection"
    ETCD_AWAY = "etcd_away"


class Point(StrEnum):
    """Where a fault can strike."""

    LAUNCH = "joins an epoch"
    TICKET = "takes a ticket"
    STEP = "starts a step or task"
    FILLED = "has filled a slot or a channel, and not released it"
    RELEASED = "has released a round or a message"
    FOLDED = "has folded a round or taken in a message"
    COMMIT = "is in the middle of a commit"
    COMPLETE = "is about to complete a ticket"
    # The daemon's own.
    BEFORE_WRITE = "is about to write to disk"
    AFTER_WRITE = "has written to disk"
    CHECKPOINT = "writes a checkpoint"
    JOURNAL = "appends to a journal"


_OF_MEMBERS = tuple(Point)[:8]
OF_HOSTS = (
    FaultKind.HOST_KILL,
    FaultKind.PARTITION,
    FaultKind.LOST_CONNECTION,
    FaultKind.ETCD_AWAY,
)
_OF_ONE_HOST = (FaultKind.HANG, FaultKind.SLOW_LINK, FaultKind.DAEMON_KILL, FaultKind.TORN_WRITE)
_OUTAGES_S = (0.3, 2.0, 7.0, 14.0)  # around a lease's time, and the silence that a leader bears
_DURABLE = {FaultKind.DAEMON_KILL, FaultKind.TORN_WRITE, FaultKind.FAILED_WRITE}

# How many of each a seed has at most, and where. A third hang at one step would rightly fail the
# group, and so would stalls that add up to a deadline.
_MIX: dict[FaultKind, tuple[int, tuple[Point, ...]]] = {
    FaultKind.KILL: (2, _OF_MEMBERS),
    FaultKind.STALL: (2, _OF_MEMBERS),
    FaultKind.HANG: (1, (Point.STEP,)),
    FaultKind.SLOW_LINK: (2, (Point.RELEASED,)),
    FaultKind.DAEMON_KILL: (2, (*_OF_MEMBERS, Point.BEFORE_WRITE, Point.AFTER_WRITE)),
    FaultKind.TORN_WRITE: (1, (Point.CHECKPOINT, Point.JOURNAL)),
    FaultKind.FAILED_WRITE: (2, (Point.CHECKPOINT,)),
    FaultKind.TASK: (3, _OF_MEMBERS),
    FaultKind.STOP: (2, _OF_MEMBERS),
    FaultKind.UPGRADE: (1, _OF_MEMBERS),
}
_SHARE_OF_SEEDS = {
    FaultKind.KILL: 0.4,
    FaultKind.STALL: 0.3,
    FaultKind.SLOW_LINK: 0.3,
    FaultKind.TASK: 0.25,
}
_USUAL_SHARE = 0.12
_CLOSE_ON_THE_LAST = 0.4  # bugs live where one fault meets the handling of another

_STORIES = {
    FaultKind.KILL: "it is killed",
    FaultKind.STALL: "it stalls for {ms} ms",
    FaultKind.HANG: "it hangs until its deadline",
    FaultKind.SLOW_LINK: "its link takes {ms} ms",
    FaultKind.DAEMON_KILL: "the daemon is killed",
    FaultKind.TORN_WRITE: "the power fails and tears the file",
    FaultKind.FAILED_WRITE: "the disk is full",
    FaultKind.TASK: "a client sends {task}",
    FaultKind.STOP: "a client stops the group for {ms} ms",
    FaultKind.UPGRADE: "a client upgrades the group to the same code",
    FaultKind.HOST_KILL: "its host is killed, for {ms} ms",
    FaultKind.PARTITION: "its host is cut off for {ms} ms",
    FaultKind.LOST_CONNECTION: "its host loses every connection",
    FaultKind.ETCD_AWAY: "etcd goes away for {ms} ms",
}


@dataclass(frozen=True)
class PlannedFault:
    """It strikes once: when `rank` next comes to `point`, after any member has reached `step`."""

    kind: FaultKind
    step: int
    point: Point
    rank: int | None  # None for the daemon
    lasts_s: float
    op: int
    arg: int

    def told(self, step: int) -> str:
        who = "the daemon" if self.rank is None else f"rank {self.rank}"
        data = {OP_REQUEST: "the request", OP_INPUT: "the input"}.get(self.op)
        task = f"{data} '{self.arg}\\n'" if data else f"op {self.op} with argument {self.arg}"
        what = _STORIES[self.kind].format(ms=round(self.lasts_s * 1000), task=task)
        return f"at step {step}, when {who} {self.point}, {what}"


@dataclass(frozen=True)
class Pace:
    step_s: float = 100e-6
    latency_s: float = 2e-6
    bytes_per_s: float = math.inf  # of each member's link, which sends to every other in turn
    jitter: float = 0.0  # each duration is stretched by up to this many times itself


@dataclass(frozen=True)
class Plan:
    seed: int
    pace: Pace
    faults: tuple[PlannedFault, ...] = ()
    link: Link = Link.RELAY
    durable: bool = False
    # These decide what a program gets if it reads the clock, or draws randomness without a seed.
    clock: int = 0
    entropy: int = 0


@dataclass(frozen=True)
class Bounds:
    """What seeds may choose from."""

    size: int
    steps: int
    rounds_per_step: float
    kinds: Collection[FaultKind]
    ops: tuple[int, ...]  # for tasks
    pace: dict[str, float]  # the fields of `Pace` that the user has fixed


def kinds_for(hosts: int) -> list[FaultKind]:
    return [kind for kind in FaultKind if kind not in (_OF_ONE_HOST if hosts > 1 else OF_HOSTS)]


def draw(seed: int, bounds: Bounds) -> Plan:
    random = Random(seed)
    step_s = min(0.1, _log_uniform(random, 0.08, 0.8) / max(1, bounds.steps))
    latency_s = step_s * _log_uniform(random, 0.01, 1.0) / max(1.0, bounds.rounds_per_step)
    pace = Pace(step_s, latency_s, jitter=random.choice((0.0, 0.1, 2.0)))
    direct = random.random() < 0.2 and bounds.size <= 8 and not bounds.pace

    kinds = []
    for kind, (most, _) in _MIX.items():
        if random.random() < _SHARE_OF_SEEDS.get(kind, _USUAL_SHARE):
            kinds += [kind] * random.randint(1, most)
    random.shuffle(kinds)
    faults: list[PlannedFault] = []

    def add(kind: FaultKind, step: int, point: Point) -> None:
        rank = random.randrange(bounds.size) if point in _OF_MEMBERS else None
        seconds, op = ROUND_BOUND_S * random.uniform(1.05, 2.2), random.choice(bounds.ops)
        seconds = random.choice(_OUTAGES_S) if kind in OF_HOSTS else seconds
        faults.append(PlannedFault(kind, step, point, rank, seconds, op, len(faults) + 1))

    for kind in kinds:
        step = random.randrange(max(1, bounds.steps))
        if faults and random.random() < _CLOSE_ON_THE_LAST:
            step = faults[-1].step + random.choice((0, 0, 1, bounds.steps // 10))
        add(kind, step // 2 if kind is FaultKind.TASK else step, random.choice(_MIX[kind][1]))
    if FaultKind.TASK in kinds:  # what a task has done is put to the test only by a later recovery
        add(FaultKind.KILL, bounds.steps - 1 - random.randrange(1 + bounds.steps // 8), Point.STEP)

    for kind in (*OF_HOSTS, FaultKind.LOST_CONNECTION):
        if kind in bounds.kinds and random.random() < 0.4:
            near = random.choice(faults).step if faults and random.random() < 0.5 else None
            step = random.randrange(max(1, bounds.steps)) if near is None else near
            add(kind, step, random.choice(_OF_MEMBERS))

    linkless = direct or bounds.size == 1
    kept = [f for f in faults if f.kind in bounds.kinds]
    kept = [f for f in kept if not (linkless and f.kind is FaultKind.SLOW_LINK)]
    return Plan(
        seed=seed,
        pace=replace(Pace(), **bounds.pace) if bounds.pace else pace,
        faults=tuple(sorted(kept, key=lambda fault: fault.step)),
        link=Link.DIRECT if direct else Link.RELAY,
        durable=any(fault.kind in _DURABLE for fault in kept),
        clock=seed + 1,
        entropy=seed + 1,
    )


def _log_uniform(random: Random, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))
