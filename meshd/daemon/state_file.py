"""`serve --state FILE`: what the next daemon needs. docs/recovery.md describes the format."""

import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from meshd.core.journal import Progress
from meshd.daemon import disk
from meshd.daemon.machine import Machine
from meshd.errors import Error, InputError
from meshd.program.spec import Spec

VERSION = 1


class Record(Struct, frozen=True):
    spec: Spec
    running: bool
    progress: Progress
    previous: Spec | None = None  # for `rollback`


class _Contents(Struct, frozen=True):
    version: int
    groups: list[Record]


class StateFile:
    """FILE lists the groups, and the folder FILE.d holds their images and checkpoints."""

    def __init__(self, path: Path, machine: Machine) -> None:
        self._machine = machine
        self._path = path = path.absolute()
        folder = path.with_name(f"{path.name}.d")
        self.images, self._checkpoints = folder / "images", folder / "checkpoints"
        self._partial = folder / disk.PARTIAL
        self._writing = trio.Lock()
        self.imported: list[tuple[str, str, bool]] = []  # name, program and whether it was running
        self._asked = self._written = 0
        try:
            complaint = f"another meshd is using {path}; stop it, or choose another --state"
            self._lock_fd = disk.claim_folder(folder, complaint)
            for inner in (self.images, self._checkpoints):
                inner.mkdir(exist_ok=True)
            machine.sync(folder)
        except OSError as error:
            raise Error(f"cannot keep state in {folder}: {error.strerror}") from None

    def close(self) -> None:
        os.close(self._lock_fd)

    def checkpoints_of(self, spec: Spec) -> Path:
        return self._checkpoints / Path(spec.image).name

    def read(self) -> list[Record]:
        """Also clears away what a load or an unload that was cut short has left."""
        remedy = "meshd left it as it is; restore it, or choose another --state"
        try:
            if not self._path.exists() or not (text := self._path.read_bytes()).strip():
                return []
            if not text.lstrip().startswith((b"{", b"[")):
                self.imported = _read_original(text.decode("utf-8-sig"))
                return []
            document = json.loads(text)
            if (version := document["version"]) != VERSION:
                raise ValueError(f"it has format version {version}, and this meshd reads {VERSION}")
            records = msgspec.convert(document, _Contents).groups
        except (OSError, ValueError, LookupError, TypeError, RecursionError, InputError) as error:
            raise Error(f"cannot read the state file {self._path}: {error}\n{remedy}") from None
        wanted = {spec.image for r in records for spec in (r.spec, r.previous) if spec}
        for folder in (*self.images.iterdir(), *self._checkpoints.iterdir()):
            if folder.name not in wanted:
                shutil.rmtree(folder, ignore_errors=True)
        return [_rebased(record, self.images) for record in records]

    def sync_image(self, spec: Spec) -> None:
        for path in (*Path(spec.image).rglob("*"), Path(spec.image), self.images):
            self._machine.sync(path)

    async def write(self, records: Callable[[], list[Record]]) -> None:
        """Return once the file is at least as new as this call. Concurrent calls share a write."""
        self._asked = asked = self._asked + 1
        async with self._writing:
            if self._written < asked:
                covered = self._asked
                groups = [_rebased(record, Path()) for record in records()]
                await self._machine.offload(lambda: self._write(_Contents(VERSION, groups)))
                self._written = covered

    def _write(self, contents: _Contents) -> None:
        try:
            with self._machine.replacing(self._path, self._partial) as file:
                file.write(json.dumps(msgspec.to_builtins(contents)).encode())
        except OSError as error:
            raise Error(f"cannot write the state file {self._path}: {error.strerror}") from None


def _read_original(text: str) -> list[tuple[str, str, bool]]:
    """The original meshd's form: lines of `NAME DIR 0|1`, and comments."""
    groups = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            if not (parts := re.fullmatch(r"\s*(\S+)\s+(\S.*?)\s+([01])\s*(#.*)?", line)):
                raise ValueError(f"it is not JSON, and line {number} is not `NAME DIR 0|1`")
            groups.append((parts[1], parts[2], parts[3] == "1"))
    return groups


def _rebased(record: Record, images: Path) -> Record:
    """The file names an image without its folder, so FILE and FILE.d can be moved together."""

    def rebase(spec: Spec) -> Spec:
        return replace(spec, image=str(images / Path(spec.image).name))

    return replace(
        record, spec=rebase(record.spec), previous=record.previous and rebase(record.previous)
    )
