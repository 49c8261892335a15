"""Keeping a group's state folder on a second host. Of a journal, only what is new travels."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from meshd import limits
from meshd.cluster import files
from meshd.cluster.calls import FolderChanges
from meshd.daemon.storage import journal
from meshd.daemon.storage.disk import LOCK, PARTIAL, Disk, Folder
from meshd.errors import Error

STATE = "state"


class _Version(NamedTuple):
    identity: tuple[int, int]  # another one means that the file has been replaced
    size_bytes: int


def _names(folder: Path) -> list[str]:
    """The state file is last, so it never names what is not there yet."""
    found = [
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, _, names in os.walk(folder / f"{STATE}.d")
        for name in names
        if name != LOCK and not name.endswith((PARTIAL, files.ARRIVING))
    ]
    return [*sorted(found), STATE] if (folder / STATE).exists() else sorted(found)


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
        """None if a file came, went or was replaced meanwhile: then they may not fit together."""
        try:
            before = self._versions()
            changes = FolderChanges(list(before), {}, {})
            for name, now in before.items():
                if (sent := self._sent.get(name)) == now:
                    continue
                at = sent.size_bytes if sent and sent.identity == now.identity else 0
                with (self._folder / name).open("rb") as file:
                    file.seek(at)
                    data = file.read(now.size_bytes - at)
                if at:
                    changes.appended[name] = at, data
                else:
                    changes.replaced[name] = data
            after = self._versions()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Error(f"cannot read {self._folder}: {limits.explain(error)}") from None
        identities = [{name: it.identity for name, it in one.items()} for one in (before, after)]
        return (changes, before) if identities[0] == identities[1] else None

    def _versions(self) -> dict[str, _Version]:
        versions = {}
        for name in _names(self._folder):
            found = os.stat(self._folder / name)
            only_grows = name.startswith(f"{STATE}.d/journals/") and name.endswith(journal.SUFFIX)
            changed_ns = 0 if only_grows else found.st_ctime_ns
            versions[name] = _Version((found.st_ino, changed_ns), found.st_size)
        return versions


def apply_changes(folder: Path, changes: FolderChanges, home: Folder, disk: Disk) -> bool:
    """The deputy's end. False, with nothing changed, if it lacks something that it was not sent."""
    try:
        home.mend()
        have = set(_names(folder))
        if not {*changes.names, *changes.appended} <= have | changes.replaced.keys() or any(
            (folder / name).stat().st_size != at for name, (at, _) in changes.appended.items()
        ):
            return False
        for name in changes.names:
            if name in changes.appended:
                at, data = changes.appended[name]
                disk.append(folder / name, data, at)
            elif name in changes.replaced:
                files.unpack(folder, {name: changes.replaced[name]}, disk)
        for name in sorted(have - set(changes.names), reverse=True):  # journals before checkpoints
            (folder / name).unlink()
            with suppress(OSError):  # unless others are left
                (folder / name).parent.rmdir()
    except OSError as error:
        raise Error(f"cannot write to {folder}: {limits.explain(error)}") from None
    return True
