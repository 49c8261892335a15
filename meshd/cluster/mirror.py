"""Keeping a group's state folder on a second host."""

import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from meshd.cluster import files, messages
from meshd.daemon import disk
from meshd.daemon.machine import Machine
from meshd.errors import Error

STATE = "state"
_NOT_COPIED = (disk.PARTIAL, disk.LOCK, files.ARRIVING)


def _paths(folder: Path) -> list[Path]:
    """The state file is last, so it never names what is not there yet."""
    inner = (folder / f"{STATE}.d").rglob("*")
    paths = sorted(path for path in inner if path.name not in _NOT_COPIED and path.is_file())
    return [*paths, *filter(Path.exists, [folder / STATE])]


class Mirror:
    """The leader's end, for one deputy."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        self._folder = folder
        self._machine = machine
        self._sent: dict[str, object] = {}  # by name: which version of the file

    async def update(self, send: Callable[[list[str], messages.Files], Awaitable[bool]]) -> None:
        while True:
            if not (found := await self._machine.offload(self._changes)):
                continue
            versions, changed = found
            if versions == self._sent:
                return
            self._sent = {}  # until we know that it has arrived
            if await send(list(versions), changed):
                self._sent = versions
                return

    def _changes(self) -> tuple[dict[str, object], messages.Files] | None:
        """None if a file was replaced or removed meanwhile."""
        folder = self._folder
        try:
            before = self._versions()
            names = [name for name in before if before[name] != self._sent.get(name)]
            changed = {name: (folder / name).read_bytes() for name in names}
            if before.get(STATE) == self._versions().get(STATE):
                return before, changed
        except FileNotFoundError:
            pass
        except OSError as error:
            raise Error(f"cannot read {folder}: {error.strerror}") from None
        return None

    def _versions(self) -> dict[str, object]:
        stats = ((path, path.stat()) for path in _paths(self._folder))
        return {
            str(p.relative_to(self._folder)): (s.st_ino, s.st_ctime_ns, s.st_size) for p, s in stats
        }


async def receive(folder: Path, order: messages.Copy, machine: Machine) -> bool:
    """The deputy's end. False, with nothing changed, if it lacks a file that it was not sent."""
    return await machine.offload(partial(_receive, folder, order, machine))


def _receive(folder: Path, order: messages.Copy, machine: Machine) -> bool:
    try:
        have = {str(path.relative_to(folder)) for path in _paths(folder)}
        if not set(order.names) <= have | order.changed.keys():
            return False
        files.unpack(folder, order.changed, machine)
        for name in have - set(order.names):
            (folder / name).unlink()
            with suppress(OSError):  # unless others are left
                os.removedirs((folder / name).parent)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None
    return True


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
