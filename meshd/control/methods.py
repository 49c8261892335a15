"""The table of methods. The socket, both clients and the reference page all follow it."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

U32 = Annotated[int, Meta(ge=0, le=0xFFFFFFFF)]


class Params(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Load(Params, frozen=True):
    """Load a program as a group and start it. Returns its status once init has run."""

    program: str
    n: int = 1
    steps: int | None = None
    name: str | None = None
    link: str = "auto"
    config: str | dict[str, Any] | None = None
    set: list[str] | dict[str, Any] = []
    cwd: str | None = None
    start_from: str | None = None
    checkpoint_every: Annotated[int, Meta(ge=1)] | None = None
    keep: Annotated[int, Meta(ge=1)] = 3
    stop_on_nan: bool = False
    sanitize: bool = False


class Exec(Params, frozen=True):
    """Start a script, as `meshd exec --detach` does. Returns its status once its ranks are up."""

    interpreter: Annotated[list[bytes], Meta(min_length=1)]
    words: Annotated[list[bytes], Meta(min_length=1)]
    cwd: bytes
    environment: list[bytes] = []
    n: int = 1
    name: str | None = None
    link: str = "auto"
    snapshots: bool = True
    order: Annotated[int, Meta(ge=0)] | None = None
    sync_sends: bool = False


class Status(Params, frozen=True):
    """One group's status or, with no name, `{"groups": [...]}`."""

    name: str | None = None


class Wait(Params, frozen=True):
    """The group's status, once it is done or has failed."""

    name: str


class Task(Params, frozen=True):
    """Run a task on every member. Returns rank 0's `result`, and the `step` it took effect at."""

    name: str
    op: U32
    arg: U32 = 0


class Get(Params, frozen=True):
    """A named array from the last commit, whole: `step`, `dtype`, `shape` and `values`."""

    name: str
    array: str
    rank: int = 0


class Advance(Params, frozen=True):
    """Run steps of an `on_demand` step program. Returns its status afterwards."""

    name: str
    steps: Annotated[int, Meta(ge=0)]


class Export(Params, frozen=True):
    """Write what `run --out` does, but for the picture. Returns the absolute `dir`."""

    name: str
    dir: str
    cwd: str | None = None


class Start(Params, frozen=True):
    """Let a stopped group go on. Returns its status."""

    name: str


class Stop(Params, frozen=True):
    """Stop a group between two steps and commit. Returns its status."""

    name: str


class Reset(Params, frozen=True):
    """Start again on a zeroed view, keeping the counters. Returns the group's status."""

    name: str


class Upgrade(Params, frozen=True):
    """Switch all members to new code at one step. Returns the status, and `view`: kept or reset."""

    name: str
    program: str | None = None
    cwd: str | None = None


class Rollback(Params, frozen=True):
    """Swap with the image before the last upgrade. Returns what `upgrade` does."""

    name: str


class Resize(Params, frozen=True):
    """Change a `resizable` group's size to `n` between two steps. Returns its status."""

    name: str
    n: int


class Req(Params, frozen=True):
    """Send a request to every member. Returns rank 0's `response`, and the `step`."""

    name: str
    body: bytes = b""


class Input(Params, frozen=True):
    """Queue all of `text`, or none. Returns the count of `bytes`, and the `step`."""

    name: str
    text: bytes


class Peek(Params, frozen=True):
    """Live bytes of a view, which may be in the middle of a step: `data`."""

    name: str
    offset: Annotated[int, Meta(ge=0, multiple_of=4)]
    length: Annotated[int, Meta(ge=0)]
    rank: int = 0


class JobSubmit(Params, frozen=True):
    """Give a job program some items. Returns the job's status, whose `job` is its id."""

    name: str
    items: int | str | list[Any] | dict[Literal["lines"], bytes]
    attempts: Annotated[int, Meta(ge=1, le=100)] = 3
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    op: U32 = 254
    deadline: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    results: Literal["collect", "nonzero", "none"] = "collect"
    members: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    setup: Annotated[tuple[tuple[U32, U32], ...], Meta(max_length=16)] = ()
    cwd: str | None = None


class Jobs(Params, frozen=True):
    """`jobs`: the status of each."""


class JobStatus(Params, frozen=True):
    """A job's status."""

    job: str


class JobWait(Params, frozen=True):
    """The job's status, once it has ended."""

    job: str


class JobResults(Params, frozen=True):
    """A page of `results`, the `start` of the `next` page or nil, and the job's `state`."""

    job: str
    start: Annotated[int, Meta(ge=0)] = 0
    count: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    wait: bool = False
    skip: Annotated[int, Meta(ge=0)] = 0
    origins: bool = False


class JobCancel(Params, frozen=True):
    """End a job, keeping the results that it has. Returns its status."""

    job: str


class JobForget(Params, frozen=True):
    """Delete a job that has ended, with its results. Returns its id as `job`."""

    job: str


class Records(Params, frozen=True):
    """The pushed `records` after a number, once there are any, and their `source`."""

    name: str
    after: Annotated[int, Meta(ge=0)] = 0
    source: str | None = None


class Changes(Params, frozen=True):
    """The statuses of the `groups` that have changed, once any has, and the next `seen`."""

    name: str | None = None
    seen: dict[str, str] = {}


class Stacks(Params, frozen=True):
    """`stacks`: each with its `ranks`, what they are `doing`, and their `frames`."""

    name: str


class History(Params, frozen=True):
    """A rank's `curves` as of the last commit, and the group's `recoveries`."""

    name: str
    rank: int = 0


class Catalog(Params, frozen=True):
    """`programs`: each one's `name`, `description`, `settings`, `folder` and any `error`."""


class Hosts(Params, frozen=True):
    """`hosts`: each one's `name`, `address`, `members`, `numpy`, and how its build `differs`."""


class Logs(Params, frozen=True):
    """The last `lines` of the log, and `next`. With that as `after`, it waits for newer ones."""

    name: str | None = None
    lines: Annotated[int, Meta(ge=0)] = 50
    after: int | None = None


class Unload(Params, frozen=True):
    """End a group's workers and forget it. Returns its `name`."""

    name: str


class Shutdown(Params, frozen=True):
    """End the daemon. Returns `{}` once its workers are gone and its socket is free."""


def name_of(params: type[Params]) -> str:
    return re.sub(r"\B(?=[A-Z])", "_", params.__name__).lower()


AboutAJob = JobStatus | JobWait | JobResults | JobCancel | JobForget
JobCall = JobSubmit | Jobs | AboutAJob
Waiting = Wait | Logs | JobWait | JobResults | Records | Changes  # they end with their connection
METHODS: dict[str, type[Params]] = {name_of(params): params for params in Params.__subclasses__()}
