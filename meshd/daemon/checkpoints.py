"""Commits on disk. docs/recovery.md describes the format."""

import json
import os
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from meshd.core.commits import Commit
from meshd.core.events import Saved
from meshd.daemon import disk
from meshd.daemon.buffers import Buffers
from meshd.daemon.machine import Machine
from meshd.errors import Code, Error, InputError
from meshd.mailbox.region import write_from
from meshd.mailbox.view import Array
from meshd.program.catalog import SHIPPED
from meshd.program.settings import flatten
from meshd.program.spec import Spec
from meshd.worker.messages import Snapshot

VERSION = 1
KEPT = 3
_NAME = re.compile(r"step-(\d+)(?:-tasks-(\d+))?\.npz")
_CONTENTS = "meshd:contents"  # no array's name has a colon


class _Contents(Struct, frozen=True):
    program: str
    files: dict[str, str]
    settings: dict[str, Any]
    inputs: dict[str, str]
    steps: int | None
    tasks: int
    members: tuple[Snapshot, ...]


def _entry_name(array: Array, rank: int) -> str:
    return f"rank{rank}:{array.name}" if array.local else array.name


class Checkpoints:
    """One group's folder of checkpoints, locked against a second writer."""

    def __init__(self, folder: Path, spec: Spec, machine: Machine) -> None:
        self._machine = machine
        self._folder = folder
        self._spec = spec
        try:
            complaint = f"another meshd is using {folder}; wait for it, or choose another folder"
            self._lock_fd = disk.claim_folder(folder, complaint, 0o777)
        except OSError as error:
            raise InputError(f"cannot keep checkpoints in {folder}: {error.strerror}") from None
        found = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
        # Oldest first, each with the number of client tasks that it holds.
        in_order = sorted((int(m[1]), int(m[2] or 0), path) for m, path in found if m)
        self._kept = {path: tasks for _, tasks, path in in_order}

    def close(self) -> None:
        os.close(self._lock_fd)

    def save(self, commit: Commit, buffers: Buffers) -> Saved:
        tasks = f"-tasks-{commit.tasks}" if commit.tasks else ""
        path = self._folder / f"step-{commit.step:012d}{tasks}.npz"
        try:
            self._write(path, commit, buffers)
        except OSError as error:
            return Saved(
                f"cannot write the checkpoint {path}: {error.strerror}; the run goes on, and older "
                "checkpoints are kept"
            )
        self._kept[path] = commit.tasks
        for old in list(self._kept)[:-KEPT]:
            del self._kept[old]
            with suppress(OSError):
                old.unlink()
        return Saved(None, min(self._kept.values()))

    def _write(self, path: Path, commit: Commit, buffers: Buffers) -> None:
        import numpy as np

        from meshd.worker.export import write_npz

        spec = self._spec
        contents = _Contents(
            spec.manifest.name, spec.files, spec.settings, spec.inputs, spec.steps, commit.tasks,
            commit.snapshots,
        )  # fmt: skip
        body = json.dumps(msgspec.to_builtins(contents))
        head = json.dumps({"version": VERSION, "checksum": _checksum(body.encode())})
        entries = [(_CONTENTS, np.frombuffer(f"{head}\n{body}".encode(), np.uint8))]
        for rank, snapshot in enumerate(commit.snapshots):
            memory = buffers.get(commit.buffer, rank).map() if snapshot.view_bytes else b""
            for array in snapshot.arrays:
                if array.local or rank == 0:
                    data = np.frombuffer(memory, np.uint8, array.size_bytes, array.offset)
                    entries.append(
                        (_entry_name(array, rank), data.view(array.dtype).reshape(array.shape))
                    )
        with self._machine.replacing(path, self._folder / disk.PARTIAL) as file:
            write_npz(file, entries)

    def load(self, buffers: Buffers, warn: Callable[[str], None]) -> Commit | None:
        """Read the newest sound checkpoint into buffer 0."""
        for path in reversed(list(self._kept)):
            try:
                return self._read(path, buffers, warn)
            except (Error, MemoryError):
                raise
            except Exception as error:  # zipfile and numpy raise a dozen kinds for a damaged file
                reason = str(error) or type(error).__name__
                warn(f"passing over the damaged checkpoint {path}: {reason}")
                del self._kept[path]
                buffers.close()
        return None

    def _read(self, path: Path, buffers: Buffers, warn: Callable[[str], None]) -> Commit:
        import numpy as np

        with zipfile.ZipFile(path) as archive:

            def read(name: str) -> memoryview:
                with archive.open(f"{name}.npy") as entry:
                    array = np.lib.format.read_array(entry, allow_pickle=False)
                return array.reshape(-1).view(np.uint8).data

            contents = _parse(bytes(read(_CONTENTS)), path)
            snapshots = self._fit(self._modernised(contents, warn), path)
            regions = [buffers.make(0, rank, s.view_bytes) for rank, s in enumerate(snapshots)]
            for rank, snapshot in enumerate(snapshots):
                for array in snapshot.arrays:
                    data = read(_entry_name(array, rank))
                    if _checksum(data) != snapshot.digests[array.name]:
                        raise ValueError(f"array {array.name!r} does not match its checksum")
                    write_from(regions[rank].fd, data, array.offset)
        return Commit(0, contents.tasks, snapshots)

    def _modernised(self, old: _Contents, warn: Callable[[str], None]) -> _Contents:
        """A shipped program changes with meshd, and its user cannot put the old one back."""
        spec = self._spec
        if Path(spec.source).parent != SHIPPED or old.files == spec.files:
            return old
        if old.program == spec.manifest.name:
            warn(f"another meshd's {old.program} wrote the checkpoint, so later bits may differ")
        new = {k: v for k, v in flatten(spec.settings).items() if k not in spec.given}
        return replace(old, files=spec.files, settings=new | flatten(old.settings))

    def _fit(self, old: _Contents, path: Path) -> tuple[Snapshot, ...]:
        """The snapshots for our members, unless the checkpoint belongs to another run."""
        spec, first = self._spec, old.members[0]
        if old.program != spec.manifest.name:
            differences = [f"the program was {old.program!r} and is {spec.manifest.name!r}"]
        else:
            was, now = flatten(old.settings), flatten(spec.settings)
            moved = old.inputs.keys() & spec.inputs.keys()  # only their contents matter
            differences = [
                *(f"{name} has changed" for name in _differing(old.files, spec.files)),
                *(f"{now.get(key)} has changed" for key in _differing(old.inputs, spec.inputs)),
                *(
                    f"{key} was {was.get(key)!r} and is {now.get(key)!r}"
                    for key in _differing(was, now)
                    if key not in moved
                ),
            ]
        if len(old.members) != spec.size and not spec.manifest.resizable:
            differences.append(f"-n was {len(old.members)} and is {spec.size}")
        if old.steps != spec.steps and any(member.reads_steps for member in old.members):
            differences.append(
                f"--steps, which the program reads, was {old.steps} and is {spec.steps}"
            )
        if spec.steps is not None and first.step > spec.steps:
            differences.append(f"it is at step {first.step}, past --steps {spec.steps}")
        if differences:
            raise InputError(
                f"{path} belongs to another run: {'; '.join(differences[:10])}\n"
                "Run as before, or give --checkpoints another folder.",
                Code.WRONG_STATE,
            )
        return old.members if len(old.members) == spec.size else (first,) * spec.size


def _parse(text: bytes, path: Path) -> _Contents:
    head_text, _, body = text.partition(b"\n")
    head = json.loads(head_text)
    if head["version"] != VERSION:
        raise InputError(
            f"{path} has format version {head['version']}, and this meshd reads {VERSION}; "
            "upgrade meshd"
        )
    if head["checksum"] != _checksum(body):
        raise ValueError("its contents do not match their checksum")
    return msgspec.convert(json.loads(body), _Contents)


def _checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """By spelling, so that 1 differs from 1.0 and NaN equals NaN."""
    return [key for key in sorted(old | new) if repr(old.get(key)) != repr(new.get(key))]
