"""`program.toml`."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from meshd.errors import InputError, suggest
from meshd.mailbox.gauges import MAX_COUNTERS
from meshd.mailbox.view import MAX_VIEW_BYTES, PROGRESS_BYTES
from meshd.program.documents import read_document

RUNTIME_COUNTERS = ("steps", "timeouts", "inits")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")

Hertz = Annotated[float, Meta(ge=1, le=1000)]
Offset = Annotated[int, Meta(ge=0, le=MAX_VIEW_BYTES - PROGRESS_BYTES, multiple_of=4)]
UpTo32 = Annotated[int, Meta(ge=1, le=32)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]


class Policy(StrEnum):
    ON_DEMAND = "on_demand"
    CONTINUOUS = "continuous"
    PERIODIC = "periodic"


class Manifest(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str = ""
    abi: Literal[6] | None = None
    view_bytes: Annotated[int, Meta(ge=0)] = 0
    nodes: UpTo32 = 1
    policy: Policy | None = None
    hz: Hertz | None = None
    fanout: UpTo32 = 1
    in_flight: Literal["batch", "free"] = "batch"
    arg: Annotated[str, Meta(pattern=r"^(index|view_u32:(0x[0-9a-fA-F]+|0|[1-9][0-9]*))\Z")] = (
        "index"
    )
    peer: Literal["none", "lockstep"] = "none"
    counters: tuple[str, ...] = ()
    autostart: bool = False
    float_mode: Literal["ftz", "ieee"] | None = msgspec.field(default=None, name="float")
    task_ms: Positive = 600_000
    mem_mb: Positive | None = None
    steps_per_task: Positive = 64
    progress: Offset | None = None
    resizable: bool = False
    paths: tuple[str, ...] = ()
    config: dict[str, Any] = {}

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


def check_name(name: str, what: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{what} must be 1 to 64 letters, digits, '-', '_' or '.', starting with a letter or "
            f"digit, not {name[:80]!r}"
        )


def read_manifest(folder: Path) -> Manifest:
    path = folder / "program.toml"
    document = read_document(path)
    for key in document:
        if key not in (known := Manifest.__struct_encode_fields__):
            raise InputError(f"{path}: unknown key {key[:80]!r}; {suggest(key, known)}")
    try:
        return msgspec.convert(document, Manifest)
    except (msgspec.ValidationError, InputError) as error:
        raise InputError(f"{path}: {str(error).replace('`$.', '`')}") from None
