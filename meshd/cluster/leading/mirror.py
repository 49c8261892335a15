"""Keeping a group's state folder on a second host. Of a journal, only what is new travels."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from meshd import limits
from meshd.cluster import files
from meshd.cluster.calls import FolderChanges, Tail
from meshd.daemon.storage.disk import LOCK, Disk, Folder
from meshd.errors import Error

STATE = "state"
_PROGRESS = "checkpoints", "journals"


class _Version(NamedTuple):
    identity: tuple[int, int]  # another one means that the file has been replaced
    size_bytes: int


def _names(folder: Path, *parts: str) -> list[str]:
    """The files in these parts of a state folder, without meshd's temporary ones."""
    return sorted(
        os.path.relpath(os.path.join(parent, name), folder)
        for part in parts
        for parent, _, names in os.walk(folder / f"{STATE}.d" / part)
        for name in names
        if name != LOCK and not name.startswith(".")
    )


def _state_file(folder: Path) -> list[str]:
    return [STATE] if (folder / STATE).exists() else []


class Mirror:
    """The leader's end, for one deputy."""

    def __init__(self, folder: Path, disk: Disk) -> None:
        self._folder = folder
        self._disk = disk
        self._sent: dict[str, _Version] = {}

    async def update(self, send: Callable[[FolderChanges], Awaitable[bool]]) -> None:
        """The deputy is asked even if nothing has changed, since it may have taken over."""
        while True:
            if found := await self._disk.offload(self._changes):
                self._sent = {}  # until we know that it has arrived
                if await send(found[0]):
                    self._sent = found[1]
                    return

    def _changes(self) -> tuple[FolderChanges, dict[str, _Version]] | None:
        """None if the state file was replaced meanwhile. It is last in the list, so that it never
        names what is not there yet."""
        folder = self._folder
        try:
            state = self._versions(_state_file(folder))
            images = self._versions(_names(folder, "images"))
            data = self._read(images) | self._read(state)
            progress, progress_data = self._read_progress()
            if state != self._versions(_state_file(folder)):
                return None
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Error(f"cannot read {folder}: {limits.explain(error)}") from None
        versions = images | progress | state
        tails = {os.fsencode(name): tail for name, tail in (data | progress_data).items()}
        return FolderChanges(list(map(os.fsencode, versions)), tails), versions

    def _read_progress(self) -> tuple[dict[str, _Version], dict[str, Tail]]:
        """A journal and its checkpoints fit together only if no file came or went meanwhile."""
        while True:
            with suppress(FileNotFoundError):
                versions = self._versions(names := _names(self._folder, *_PROGRESS))
                data = self._read(versions)
                if names == _names(self._folder, *_PROGRESS):
                    return versions, data

    def _versions(self, names: list[str]) -> dict[str, _Version]:
        versions = {}
        for name in names:
            found = os.stat(self._folder / name)
            changed_ns = 0 if name.startswith(f"{STATE}.d/journals/") else found.st_ctime_ns
            versions[name] = _Version((found.st_ino, changed_ns), found.st_size)
        return versions

    def _read(self, versions: dict[str, _Version]) -> dict[str, Tail]:
        tails = {}
        for name, now in versions.items():
            if (sent := self._sent.get(name)) != now:
                at = sent.size_bytes if sent and sent.identity == now.identity else 0
                with (self._folder / name).open("rb") as file:
                    file.seek(at)
                    tails[name] = at, file.read(now.size_bytes - at)
        return tails


def apply_changes(folder: Path, changes: FolderChanges, home: Folder, disk: Disk) -> bool:
    """The deputy's end. False, with nothing changed, if it lacks something that it was not sent."""
    names = list(map(os.fsdecode, changes.names))
    tails = {os.fsdecode(name): tail for name, tail in changes.tails.items()}
    try:
        home.mend()
        have = {*_names(folder, "images", *_PROGRESS), *_state_file(folder)}
        for name in names:
            if name not in have and (name not in tails or tails[name][0]):
                return False
            if (
                name in tails
                and tails[name][0]
                and tails[name][0] != (folder / name).stat().st_size
            ):
                return False
        for name in filter(tails.__contains__, names):
            at, data = tails[name]
            if at:
                disk.append(folder / name, data, at)
            else:
                files.unpack(folder, {name: data}, disk)
        for name in sorted(have - set(names), reverse=True):  # journals before checkpoints
            (folder / name).unlink()
            with suppress(OSError):  # unless others are left
                (folder / name).parent.rmdir()
    except OSError as error:
        raise Error(f"cannot write to {folder}: {limits.explain(error)}") from None
    return True
