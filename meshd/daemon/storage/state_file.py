"""`serve --state FILE`: the list of groups, and the folder that has their files."""

import json
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from meshd import limits
from meshd.core.journal import Batch, Progress
from meshd.daemon.storage.disk import PARTIAL, ClaimedFolder, Disk, Folder
from meshd.daemon.storage.journal import Journal
from meshd.errors import Error, InputError
from meshd.program.spec import Spec

VERSION = 2
_UNLOADED = ".unloaded"  # marks a group that was unloaded while the file could not be rewritten


class Listed(Struct, frozen=True):
    spec: Spec
    previous: Spec | None = None  # for `rollback`
    needs_checkpoint: bool = False  # it took its view over from other code, so init cannot make it


class _Contents(Struct, frozen=True):
    version: int
    groups: list[Listed]


class _ListedInVersion1(Struct, frozen=True):
    """It had each group's journal in the list."""

    spec: Spec
    running: bool
    progress: Progress
    previous: Spec | None = None


class StateFile:
    """FILE lists the groups. FILE.d has their images, checkpoints and journals."""

    def __init__(self, file: Path, disk: Disk, home: Folder | None = None) -> None:
        self.groups: Callable[[], list[Listed]] = list  # what the file should say now
        self.on_deleted: Callable[[], None] = lambda: None
        self.imported: list[tuple[str, str, bool]] = []  # name, program and whether it was running
        self._disk = disk
        self._file = file = file.absolute()
        folder = file.with_name(f"{file.name}.d")
        self.path = folder / "images"  # to others, this is the folder of images
        self._checkpoints, self._journals = folder / "checkpoints", folder / "journals"
        self._writing = trio.Lock()
        self._asked = self._written = 0
        self._exists = self._was_deleted = False
        try:
            complaint = f"another meshd is using {file}; stop it, or choose another --state"
            self._folder = ClaimedFolder(folder, disk, complaint, home=home)
            self.mend()
        except OSError as error:
            raise Error(f"cannot keep state in {folder}: {limits.explain(error)}") from None

    def close(self) -> None:
        self._folder.close()

    def checkpoints_of(self, spec: Spec) -> Path:
        return self._checkpoints / Path(spec.image).name

    def journal_of(self, spec: Spec) -> Path:
        return self._journals / Path(spec.image).name

    def jobs_of(self, name: str) -> Path:
        return self._journals / f"{name}.jobs"

    def _mark_of(self, spec: Spec) -> Path:
        return self._journals / f"{Path(spec.image).name}{_UNLOADED}"

    # Reading.

    def read(self) -> list[Listed]:
        """Also clears away what a load or an unload that was cut short has left."""
        remedy = "meshd left it as it is; restore it, or choose another --state"
        try:
            if not self._file.exists() or not (text := self._file.read_text("utf-8-sig")).strip():
                return []
            if not text.lstrip().startswith(("{", "[")):
                self.imported = _read_original(text)
                return []
            document = json.loads(text)
            if (version := document["version"]) == 1:
                listed = self._migrate(msgspec.convert(document["groups"], list[_ListedInVersion1]))
            elif version == VERSION:
                listed = msgspec.convert(document, _Contents).groups
            else:
                raise ValueError(
                    f"it has format version {version}, and this meshd reads up to {VERSION}"
                )
        except (OSError, ValueError, LookupError, TypeError, RecursionError, InputError) as error:
            raise Error(f"cannot read the state file {self._file}: {error}\n{remedy}") from None
        self._exists = True
        groups = [group for group in listed if not self._mark_of(group.spec).exists()]
        wanted = {spec.image for group in groups for spec in (group.spec, group.previous) if spec}
        wanted |= {self._mark_of(group.spec).name for group in listed}
        wanted |= {self.jobs_of(group.spec.name).name for group in groups}
        for inner in (self.path, self._checkpoints, self._journals):
            for folder in inner.iterdir():
                if folder.name not in wanted:
                    shutil.rmtree(folder, ignore_errors=True)
        return [_rebased(group, self.path) for group in groups]

    def _migrate(self, old: list[_ListedInVersion1]) -> list[Listed]:
        """The file is replaced last, so the next daemon repeats a migration that is cut short."""
        for group in old:
            progress, folder = group.progress, self.journal_of(group.spec)
            shutil.rmtree(folder, ignore_errors=True)
            batch = Batch(progress.trimmed, progress.entries, progress.step, group.running)
            Journal(folder, self._disk).append(batch)
        listed = [Listed(group.spec, group.previous) for group in old]
        self._write(listed)
        return listed

    # Writing.

    @property
    def is_behind(self) -> bool:
        """A write is open or has failed, so nobody knows which groups the file names."""
        return self._written < self._asked

    @property
    def intact(self) -> bool:
        there = self._folder.intact and (self._file.exists() or not self._exists)
        return there and not self._was_deleted

    def mend(self) -> bool:
        """Only the folders. The next `write` sees to the rest."""
        was_deleted = self._folder.mend()
        self._was_deleted |= was_deleted
        for inner in (self.path, self._checkpoints, self._journals):
            self._disk.make_folder(inner)
        return was_deleted

    async def write(self) -> None:
        """Return once the file is at least as new as this call. Concurrent calls share a write."""
        self._asked += 1
        await self.catch_up()

    async def catch_up(self) -> None:
        asked = self._asked
        async with self._writing:
            if self._written >= asked or self.imported:  # theirs stays until all of it is loaded
                return
            covered, groups = self._asked, [_rebased(group, Path()) for group in self.groups()]
            try:
                await self._disk.offload(lambda: self._write(groups))
            except OSError as error:
                reason = limits.explain(error)
                raise Error(f"cannot write the state file {self._file}: {reason}") from None
            self._written = covered
            if self._was_deleted:
                self._was_deleted = False
                self.on_deleted()

    def _write(self, groups: list[Listed]) -> None:
        self.mend()
        with self._disk.replacing(self._file, self._folder.path / PARTIAL) as file:
            file.write(json.dumps(msgspec.to_builtins(_Contents(VERSION, groups))).encode())
        self._exists = True

    async def unlist(self, specs: list[Spec]) -> None:
        """`groups` no longer has the group that the file may name by any of these. On a full disk,
        a rename that needs no space says so."""
        try:
            await self.write()
        except Error:
            if not await self._disk.offload(lambda: all(map(self._mark_unloaded, specs))):
                raise

    def _mark_unloaded(self, spec: Spec) -> bool:
        mark = self._mark_of(spec)
        with suppress(OSError):
            if self.journal_of(spec).exists():
                self.journal_of(spec).rename(mark)
            mark.mkdir(exist_ok=True)
            self._disk.sync(self._journals)
            for segment in mark.iterdir():
                segment.unlink()
            return True
        return False

    def discard_progress(self, spec: Spec) -> None:
        for folder in (self.checkpoints_of(spec), self.journal_of(spec)):
            shutil.rmtree(folder, ignore_errors=True)


def _read_original(text: str) -> list[tuple[str, str, bool]]:
    """The original meshd's form: lines of `NAME DIR 0|1`, and comments."""
    groups = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            if not (parts := re.fullmatch(r"\s*(\S+)\s+(\S.*?)\s+([01])\s*(#.*)?", line)):
                raise ValueError(f"it is not JSON, and line {number} is not `NAME DIR 0|1`")
            groups.append((parts[1], parts[2], parts[3] == "1"))
    return groups


def _rebased(group: Listed, images: Path) -> Listed:
    """The file names an image without its folder, so FILE and FILE.d can be moved together."""

    def rebase(spec: Spec) -> Spec:
        return replace(spec, image=str(images / Path(spec.image).name))

    return replace(
        group, spec=rebase(group.spec), previous=group.previous and rebase(group.previous)
    )
