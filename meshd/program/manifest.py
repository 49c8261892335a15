"""`program.toml`."""

import re
import struct
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from meshd.errors import InputError
from meshd.mailbox.gauges import MAX_COUNTERS
from meshd.mailbox.view import MAX_VIEW_BYTES, PROGRESS_BYTES
from meshd.program.documents import read_document
from meshd.text import suggest

MAX_BODY_BYTES = 1 << 20  # of a request, a response or an input
RUNTIME_COUNTERS = ("steps", "timeouts", "inits")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")

_NUMBER = r"(0x[0-9a-fA-F]{1,16}|0|[1-9][0-9]{0,18})"
_FIELD_FORMATS = {"u32": "I", "i32": "i", "f32": "f", "u64": "Q", "u8": "B"}
_FIELD = rf"^[\w.-]+:({'|'.join(_FIELD_FORMATS)}):{_NUMBER}\Z"
_WINDOWS = rf"^{_NUMBER}:{_NUMBER}, ?{_NUMBER}:{_NUMBER}\Z"
_QUEUE = rf"^({_NUMBER}:)?{_NUMBER}\Z"
_SLOTS = rf"^{_NUMBER}:{_NUMBER}\Z"
_INBOX = rf"^({_NUMBER}:)?{_NUMBER}:{_NUMBER}\Z"
_TYPE = r"[a-z0-9_]{1,64}"
_FEED = rf"^{_NAME.pattern}:{_TYPE}(:{_NUMBER})?\Z"
_FORMS = {
    "arg": '"index" or "view_u32:OFFSET"',
    "fields": '"name:type:offset", with type u32, i32, f32, u64 or u8',
    "request": '"req_off:req_max,resp_off:resp_max"',
    "input": '"offset:length", or a length',
    "job_out": '"offset:bytes"',
    "job_payload": '"offset:bytes"',
    "inbox": '"records:bytes", such as "1024:16", or "offset:records:bytes"',
    "inbox_type": "of a name, in small letters, digits and '_'",
    "feeds": '"consumer:type", or "consumer:type:bytes"',
}
# Features of the original meshd that this one lacks, by the keys that ask for them.
_LACKING = {
    "placement": r"place.*|replicas|spread|prefer|avoid|arch|min_mem_mb|cpu|colocate_with|device",
    "the scheduler": r"sched.*|priority|migrate|background",
    "groups across a fleet": r"group|group_size|group_members",
}
_SLOT_BYTES = {"job_out": range(4, 257), "job_payload": range(1, MAX_BODY_BYTES + 1)}
_INBOX_RECORDS = [2**power for power in range(2, 17)]
_RECORD_BYTES = range(4, 4097, 4)
MAX_FEEDS = 64

Hertz = Annotated[float, Meta(ge=1, le=1000)]
Offset = Annotated[int, Meta(ge=0, le=MAX_VIEW_BYTES - PROGRESS_BYTES, multiple_of=4)]
UpTo32 = Annotated[int, Meta(ge=1, le=32)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]


class Field(NamedTuple):
    name: str
    kind: str
    offset: int

    @property
    def format(self) -> str:
        return _FIELD_FORMATS[self.kind]


class InboxShape(NamedTuple):
    capacity: int  # in records
    record_bytes: int
    type: str

    def takes_the_same(self, other: "InboxShape") -> bool:
        return (self.record_bytes, self.type) == (other.record_bytes, other.type)


class FeedShape(NamedTuple):
    consumer: str
    type: str
    record_bytes: int | None  # if the producer declares it


class Policy(StrEnum):
    ON_DEMAND = "on_demand"
    CONTINUOUS = "continuous"
    PERIODIC = "periodic"
    JOB = "job"


class Manifest(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str = ""
    abi: Literal[6] | None = None
    view_bytes: Annotated[int, Meta(ge=0)] = 0
    view_abi: int = 1
    nodes: UpTo32 = 1
    policy: Policy | None = None
    hz: Hertz | None = None
    fanout: UpTo32 = 1
    in_flight: Literal["batch", "free"] = "batch"
    arg: Annotated[str, Meta(pattern=rf"^(index|view_u32:{_NUMBER})\Z")] = "index"
    peer: Literal["none", "lockstep"] = "none"
    counters: tuple[str, ...] = ()
    autostart: bool = False
    float_mode: Literal["ftz", "ieee"] | None = msgspec.field(default=None, name="float")
    task_ms: Positive = 600_000
    mem_mb: Positive | None = None
    steps_per_task: Positive = 64
    progress: Offset | None = None
    sim_steps: Positive = 200
    resizable: bool = False
    paths: tuple[str, ...] = ()
    config: dict[str, Any] = {}
    fields: tuple[Annotated[str, Meta(pattern=_FIELD)], ...] = ()
    reads: tuple[str, ...] = ()
    request: Annotated[str, Meta(pattern=_WINDOWS)] | None = None
    input: Annotated[str, Meta(pattern=_QUEUE)] | Positive | None = None
    param: Annotated[int, Meta(ge=0, le=0xFFFFFFFF)] = 0
    nice: Annotated[int, Meta(ge=-20, le=19)] | None = None
    job_base: Annotated[int, Meta(ge=0, multiple_of=8)] | None = None
    job_out: Annotated[str, Meta(pattern=_SLOTS)] | None = None
    job_payload: Annotated[str, Meta(pattern=_SLOTS)] | None = None
    inbox: Annotated[str, Meta(pattern=_INBOX)] | None = None
    inbox_type: Annotated[str, Meta(pattern=rf"^{_TYPE}\Z")] | None = None
    feeds: tuple[Annotated[str, Meta(pattern=_FEED)], ...] = ()
    # These describe hardware, and change nothing.
    backends: tuple[str, ...] | str = ()
    warps: int = 1
    snap_bytes: int = 0
    shared_bytes: int = 0
    scratch_bytes: int = 0
    sms: int | str | tuple[int, ...] = 0

    def __post_init__(self) -> None:
        check_name(self.name, "`name`")
        if (self.policy is Policy.PERIODIC) != (self.hz is not None):
            raise ValueError('`hz` and `policy = "periodic"` need each other')
        if self.peer == "lockstep" and (self.nodes, self.fanout) != (1, 1):
            raise ValueError('`peer = "lockstep"` needs `nodes` = 1 and `fanout` = 1')
        if self.view_bytes > MAX_VIEW_BYTES:
            raise ValueError(
                f"`view_bytes` asks for {self.view_bytes} bytes of shared memory, and a view holds "
                f"at most {MAX_VIEW_BYTES}"
            )
        if self.arg_offset is not None and self.arg_offset + 4 > self.view_bytes:
            raise ValueError(f"`arg` reads past `view_bytes`, which is {self.view_bytes:#x}")
        if len(self.counter_names) > MAX_COUNTERS:
            raise ValueError(
                f"`counters` has room for {MAX_COUNTERS - len(RUNTIME_COUNTERS)} names"
            )
        self._check_job()
        self._check_pipes()
        self._check_windows()

    def _check_job(self) -> None:
        if self.policy is not Policy.JOB:
            if self.job_base is not None or self.job_slots:
                raise ValueError('`job_base`, `job_out` and `job_payload` need `policy = "job"`')
            return
        if self.peer == "lockstep" or self.arg != "index" or self.inbox:
            raise ValueError('`policy = "job"` cannot have `lockstep`, `view_u32` or an `inbox`')
        for name, (_, size) in self.job_slots.items():
            if size not in (sizes := _SLOT_BYTES[f"job_{name}"]):
                raise ValueError(f"`job_{name}` takes {sizes[0]} to {sizes[-1]} bytes, not {size}")

    def _check_pipes(self) -> None:
        if (self.inbox is None) != (self.inbox_type is None):
            raise ValueError("`inbox` and `inbox_type` need each other")
        if inbox := self.inbox_shape:
            if inbox.capacity not in _INBOX_RECORDS:
                raise ValueError(
                    f"`inbox` holds a power of two from 4 to 65536 records, not {inbox.capacity}"
                )
            if inbox.record_bytes not in _RECORD_BYTES:
                raise ValueError(
                    f"a record of `inbox` has 4 to 4096 bytes, in fours, not {inbox.record_bytes}"
                )
            if (self.nodes, self.fanout, self.arg) != (1, 1, "index"):
                raise ValueError("`inbox` needs `nodes` = 1, `fanout` = 1 and no `view_u32`")
            if (self._inbox_offset or 0) % 128:
                raise ValueError("the offset of `inbox` must be a multiple of 128")
        if len({feed.consumer for feed in self.feed_shapes}) < len(self.feeds):
            raise ValueError("`feeds` names a consumer twice")
        if len(self.feeds) > MAX_FEEDS:
            raise ValueError(f"`feeds` has room for {MAX_FEEDS} consumers")

    def _check_windows(self) -> None:
        spans = [("request", offset, size) for offset, size in self.windows or ()]
        spans += [("fields", f.offset, struct.calcsize(f.format)) for f in self.field_list]
        spans += [(f"job_{key}", at, 64 * size) for key, (at, size) in self.job_slots.items()]
        spans += [] if self.job_base is None else [("job_base", self.job_base, 8)]
        if (inbox := self.inbox_shape) and self._inbox_offset is not None:
            spans.append(("inbox", self._inbox_offset, inbox.capacity * inbox.record_bytes))
        if queue := self.input_queue:
            offset, size = queue
            if size.bit_count() != 1 or size > MAX_BODY_BYTES:
                raise ValueError(f"`input` needs a power of two up to {MAX_BODY_BYTES}, not {size}")
            if self.nodes != 1:
                raise ValueError("`input` needs `nodes` = 1, because a queue has one reader")
            spans += [] if offset is None else [("input", offset, size)]
        for key, offset, size in spans:
            if offset + size > self.view_bytes:
                raise ValueError(
                    f"`{key}` reaches past `view_bytes`, which is {self.view_bytes:#x}"
                )

    @property
    def defaults(self) -> dict[str, Any]:
        return {"seed": 0} | self.config

    @property
    def windows(self) -> list[tuple[int, int]] | None:
        """The offset and size of the request window, then of the response window."""
        if self.request is None:
            return None
        pairs = (window.split(":") for window in self.request.split(","))
        return [(int(offset, 0), int(size, 0)) for offset, size in pairs]

    @property
    def input_queue(self) -> tuple[int | None, int] | None:
        """Its offset, if that is fixed, and its size."""
        if self.input is None:
            return None
        offset, _, size = str(self.input).rpartition(":")
        return int(offset, 0) if offset else None, int(size, 0)

    @property
    def job_slots(self) -> dict[str, tuple[int, int]]:
        """Where a task leaves more of an item's result: the offset of 64 slots, and their size."""
        given = {"out": self.job_out, "payload": self.job_payload}
        numbers = {name: _numbers(text) for name, text in given.items() if text}
        return {name: (offset, size) for name, (offset, size) in numbers.items()}

    @property
    def has_pipes(self) -> bool:
        return bool(self.inbox or self.feeds)

    @property
    def inbox_shape(self) -> InboxShape | None:
        if self.inbox is None:
            return None
        *_, capacity, record_bytes = _numbers(self.inbox)
        return InboxShape(capacity, record_bytes, self.inbox_type or "")

    @property
    def _inbox_offset(self) -> int | None:
        return _numbers(self.inbox)[0] if self.inbox and self.inbox.count(":") == 2 else None

    @property
    def feed_shapes(self) -> list[FeedShape]:
        parts = (feed.split(":") for feed in self.feeds)
        return [FeedShape(to, kind, int(size[0], 0) if size else None) for to, kind, *size in parts]

    @property
    def field_list(self) -> list[Field]:
        parts = (field.split(":") for field in self.fields)
        return [Field(name, kind, int(offset, 0)) for name, kind, offset in parts]

    @property
    def flushes_subnormals(self) -> bool:
        return self.float_mode == "ftz" or (self.float_mode is None and self.abi is not None)

    @property
    def counter_names(self) -> tuple[str, ...]:
        return tuple(name for name in dict.fromkeys(RUNTIME_COUNTERS + self.counters) if name)

    @property
    def arg_offset(self) -> int | None:
        """Where the view has a u32 to add to each beat's argument."""
        return None if self.arg == "index" else int(self.arg.partition(":")[2], 0)


def _numbers(text: str) -> list[int]:
    return [int(number, 0) for number in text.split(":")]


def check_name(name: str, what: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{what} must be 1 to 64 letters, digits, '-', '_' or '.', starting with a letter or "
            f"digit, not {name[:80]!r}"
        )


def read_manifest(folder: Path) -> Manifest:
    path = folder / "program.toml"
    document = read_document(path)
    if document.get("nodes") == "fit":
        raise InputError(f'{path}: `nodes = "fit"` is for placement, which this meshd lacks')
    for key in document:
        for feature, keys in _LACKING.items():
            if re.fullmatch(keys, key):
                raise InputError(f"{path}: `{key[:80]}` is for {feature}, which this meshd lacks")
        if key not in (known := Manifest.__struct_encode_fields__):
            raise InputError(f"{path}: unknown key {key[:80]!r}; {suggest(key, known)}")
    try:
        return msgspec.convert(document, Manifest)
    except (msgspec.ValidationError, InputError) as error:
        message = str(error).replace("`$.", "`")
        if (
            "matching regex" in message
            and (key := re.findall(r"`(\w+)[^`]*`$", message)[0]) in _FORMS
        ):
            message = f"`{key}` must have the form {_FORMS[key]}"
        raise InputError(f"{path}: {message}") from None
