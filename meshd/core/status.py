"""A group as its clients see it."""

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    RECOVERING = "recovering"
    STOPPED = "stopped"
    DONE = "done"
    FAILED = "failed"


@dataclass(frozen=True)
class MemberStatus:
    rank: int
    host: str | None
    pid: int | None
    restarts: int
    digest: str | None
    local_digest: str | None
    counters: dict[str, int]
    round_wait_s: float


@dataclass(frozen=True)
class ScriptStatus:
    exit_status: int | None
    snapshots: int
    snapshot_age_s: float | None
    snapshot_obstacle: str | None


@dataclass(frozen=True)
class PipeStatus:
    pushed: int
    consumed: int | None
    in_inbox: int | None
    fed_by: list[str]
    feeds: list[str]
    waits_for: dict[str, str]  # by consumer: why


@dataclass(frozen=True)
class GroupStatus:
    name: str
    program: str
    state: State
    step: int
    steps: int | None
    committed_step: int | None
    digest: str | None
    link: str
    recoveries: int
    error: str | None
    last_fault: str | None
    checkpoint_error: str | None
    waiting_for: list[int]
    waited_s: float
    published: int
    missed: int
    metrics: dict[str, float]
    fields: dict[str, float]
    members: list[MemberStatus]
    script: ScriptStatus | None = None
    compared_steps: int = 0
    warning: str | None = None
    pipes: PipeStatus | None = None
