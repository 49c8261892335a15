"""A script as `meshd exec` is given it. It runs in place, so its image holds only the command."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from meshd.errors import Error
from meshd.program.manifest import Manifest
from meshd.program.spec import AUTO_LINK, LoadRequest, RunOptions, ScriptOptions, Spec, check
from meshd.relay.links import Link

_COMMAND = "command.json"
_OUTCOME = "outcome.json"

_Stored = TypeVar("_Stored")


class Command(Struct, frozen=True):
    """In bytes, since none of it need be valid text."""

    interpreter: list[bytes]  # with its flags
    words: list[bytes]  # the script or `-m MODULE`, and its arguments
    cwd: bytes
    environment: dict[bytes, bytes]
    version: Literal[1] = 1

    @property
    def title(self) -> str:
        target = self.words[1] if self.words[0] == b"-m" else os.path.basename(self.words[0])
        return target.decode(errors="replace")


class Outcome(Struct, frozen=True):
    """How a script has ended. A daemon that comes back does not run it again."""

    exit_status: int
    error: str | None = None
    version: Literal[1] = 1


@dataclass(frozen=True)
class ScriptRequest:
    command: Command
    size: int
    options: ScriptOptions
    name: str | None = None
    link: str = AUTO_LINK
    trace_folder: str | None = None

    def check(self) -> None:
        check(LoadRequest("", Path(), self.size, None, self.name, self.link))

    @property
    def _program_name(self) -> str:
        stem = self.command.title.removesuffix(".py")
        return re.sub(r"[^A-Za-z0-9_.-]+", "-", stem).lstrip("_.-")[:64] or "script"

    @property
    def group_name(self) -> str:
        return self.name or self._program_name

    def prepare(self, images: Path) -> Spec:
        self.check()
        folder = tempfile.mkdtemp(prefix="script-", dir=images)  # private, as the environment is
        Path(folder, _COMMAND).write_bytes(msgspec.json.encode(self.command))
        return Spec(
            name=self.group_name,
            manifest=Manifest(self._program_name),
            size=self.size,
            steps=None,
            link=Link.DIRECT if self.link == AUTO_LINK else Link(self.link),
            settings={},
            given=(),
            source=self.command.title,
            image=folder,
            files={},
            inputs={},
            script=self.options,
            options=RunOptions(trace_folder=self.trace_folder),
        )


def read_command(spec: Spec) -> Command:
    return _read(Path(spec.image, _COMMAND), Command)


def outcome_path(spec: Spec) -> Path:
    return Path(spec.image, _OUTCOME)


def read_outcome(spec: Spec) -> Outcome | None:
    return _read(path, Outcome) if (path := outcome_path(spec)).exists() else None


def _read(path: Path, kind: type[_Stored]) -> _Stored:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise Error(f"cannot read {path}: {error}") from None
