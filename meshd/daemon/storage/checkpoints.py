"""One group's folder of checkpoints: saving commits, and choosing the one to resume from."""

import glob
import itertools
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from msgspec.structs import replace

from meshd import limits
from meshd.core.commits import Commit
from meshd.core.events import Saved
from meshd.core.finite import is_finite
from meshd.daemon.commit_store import CommitStore, Draft, Pin, pieces_of
from meshd.daemon.resizing import at_size
from meshd.daemon.storage.checkpoint_format import (
    CheckpointContents,
    CheckpointReader,
    StoredEntry,
    stored_entries,
    write_checkpoint,
)
from meshd.daemon.storage.disk import PARTIAL, ClaimedFolder, Disk
from meshd.errors import Code, Error, InputError
from meshd.program.catalog import SHIPPED
from meshd.program.image import digest_of
from meshd.program.resumed_settings import ResumedSettings
from meshd.program.settings import flatten
from meshd.program.spec import Spec

_JOURNALED = 3  # the journal has the tasks since the oldest of this many checkpoints
_ORIGIN = "meshd.from"  # says which `--from` the checkpoints beside it follow from
_EARLIER = "earlier-"
_NAME = re.compile(r"step-(\d+)(?:-tasks-(\d+))?\.npz")


def _found_in(folder: Path) -> dict[Path, int]:
    """Oldest first, each with the number of client tasks that it holds."""
    found = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    in_order = sorted((int(m[1]), int(m[2] or 0), path) for m, path in found if m)
    return {path: tasks for _, tasks, path in in_order}


def checkpoints_in(folder: Path) -> list[Path]:
    """The newest first. The folder may also be one that `--out` or a sweep has written."""
    for it in (folder, folder / "replay/checkpoints", folder / "checkpoints"):
        if it.is_dir() and (found := _found_in(it)):
            return list(reversed(found))
    return []


def _is_finite(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        return is_finite(CheckpointReader(archive).contents.members)
    return False


async def read_commit(
    path: Path, draft: Draft, disk: Disk, check: Callable[[CheckpointContents], None]
) -> Commit:
    with await disk.offload(partial(zipfile.ZipFile, path)) as archive:
        reader = await disk.offload(partial(CheckpointReader, archive))
        check(reader.contents)
        members = reader.contents.members
        stored = stored_entries(members)
        with Pin(draft.store) as room:
            room.reserve(sum(piece.size_bytes for piece in pieces_of(members)))
            for it in stored:
                for piece in it.pieces:
                    draft.allot(piece, varies=it.varies)
        await disk.offload(partial(_fill, draft, reader, stored))
    return Commit(reader.contents.tasks, members, reader.contents.pipes)


def resumed_settings(folder: Path) -> ResumedSettings | None:
    """Those of the newest checkpoint. Whatever is wrong with the folder, `Checkpoints` reports."""
    with suppress(OSError):
        for path in reversed(_found_in(folder)):
            with suppress(Exception), zipfile.ZipFile(path) as archive:
                contents = CheckpointReader(archive).contents
                return ResumedSettings(contents.program, flatten(contents.settings))
    return None


class Checkpoints:
    """Except for `load`, its methods wait for the disk."""

    def __init__(self, folder: Path, spec: Spec, disk: Disk) -> None:
        self._disk = disk
        self._spec = spec
        try:
            complaint = f"another meshd is using {folder}; wait for it, or choose another folder"
            self._folder = ClaimedFolder(folder, disk, complaint, 0o777)
        except OSError as error:
            reason = limits.explain(error)
            raise InputError(f"cannot keep checkpoints in {folder}: {reason}") from None
        self._kept = _found_in(folder)
        self._last_finite: Path | None = None  # it stays, however old

    def close(self) -> None:
        self._folder.close()

    @property
    def intact(self) -> bool:
        return not (kept := list(self._kept)) or kept[-1].exists() or kept != list(self._kept)

    def follows_from(self, start: Path) -> bool:
        """Whether the same command has begun here before, with that `--from`."""
        if not self._kept or not (origin := self._folder.path / _ORIGIN).exists():
            return False
        digest, _, fingerprint = origin.read_text().partition("\n")
        if fingerprint != self._fingerprint():
            return False
        if start.is_dir() and start.samefile(self._folder.path):
            return True
        candidates = [start, *start.parent.glob(f"{_EARLIER}*/{glob.escape(start.name)}")]
        if start.is_dir():
            candidates = checkpoints_in(start)[:1]
        return digest in map(digest_of, candidates)

    def begin_from(self, source: Path) -> Path | None:
        """Returns the folder to which it has moved another run's checkpoints, if it had some."""
        folder, earlier = self._folder.path, None
        origin = f"{digest_of(source)}\n{self._fingerprint()}"
        if found := _found_in(folder):
            names = (folder / f"{_EARLIER}{number}" for number in itertools.count(1))
            (earlier := next(it for it in names if not it.exists())).mkdir()
            for path in found:
                path.rename(earlier / path.name)
        self._kept = {}
        with self._disk.replacing(folder / _ORIGIN, folder / PARTIAL) as file:
            file.write(origin.encode())
        return earlier

    def _fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(
            ascii((self._spec.size, self._spec.fingerprint())).encode()
        )

    def forget_deleted(self) -> None:
        self._kept = {path: tasks for path, tasks in self._kept.items() if path.exists()}

    def save(self, commit: Commit, store: CommitStore, *, alone: bool) -> Saved:
        spec, folder = self._spec, self._folder.path
        tasks = f"-tasks-{commit.tasks}" if commit.tasks else ""
        path = folder / f"step-{commit.step:012d}{tasks}.npz"
        contents = CheckpointContents(
            spec.manifest.name, spec.files, spec.settings, spec.inputs, spec.steps, commit.tasks,
            commit.snapshots, commit.pipes,
        )  # fmt: skip
        try:
            self._folder.mend()
            with self._disk.replacing(path, folder / PARTIAL) as file:
                write_checkpoint(file, contents, store.chunks)
        except (OSError, Error) as error:
            reason = limits.explain(error) if isinstance(error, OSError) else error
            return Saved(
                f"cannot write the checkpoint {path}: {reason}; the run goes on, and older "
                "checkpoints are kept"
            )
        self._kept.pop(path, None)
        self._kept[path] = commit.tasks
        if is_finite(commit.snapshots):
            self._last_finite = path
        elif self._last_finite is None:
            self._last_finite = next(filter(_is_finite, reversed(self._kept)), path)
        count = 1 if alone else spec.options.keep
        for old in list(self._kept)[:-count]:
            if old != self._last_finite:
                del self._kept[old]
                with suppress(OSError):
                    old.unlink()
        return Saved(None, min(list(self._kept.values())[-min(count, _JOURNALED) :]))

    async def load(self, kept: Pin, warn: Callable[[str], None]) -> Commit | None:
        """Read the newest sound checkpoint into the commit store."""
        for path in reversed(list(self._kept)):
            draft = Draft(kept.store)
            try:
                commit = await read_commit(
                    path, draft, self._disk, partial(self._check, path, warn)
                )
            except (Error, MemoryError):
                raise
            except Exception as error:
                reason = str(error) or type(error).__name__
                warn(f"passing over the damaged checkpoint {path}: {reason}")
                del self._kept[path]
            else:
                draft.publish(kept, pieces_of(commit.snapshots))
                return await at_size(commit, self._spec.size, kept, self._disk.offload)
            finally:
                draft.discard()
        return None

    def _check(self, path: Path, warn: Callable[[str], None], old: CheckpointContents) -> None:
        self._check_fit(self._modernised(old, warn), path)

    def _modernised(
        self, old: CheckpointContents, warn: Callable[[str], None]
    ) -> CheckpointContents:
        """A shipped program changes with meshd, and its user cannot put the old one back."""
        spec = self._spec
        if Path(spec.source).parent != SHIPPED or old.files == spec.files:
            return old
        if old.program == spec.manifest.name:
            warn(f"another meshd's {old.program} wrote the checkpoint, so later bits may differ")
        return replace(old, files=spec.files)

    def _check_fit(self, old: CheckpointContents, path: Path) -> None:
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
                "Run as before, or give --checkpoints another folder. To go on from it all the "
                f"same, add --from {path}",
                Code.WRONG_STATE,
            )


def _fill(draft: Draft, reader: CheckpointReader, stored: list[StoredEntry]) -> None:
    for it in stored:
        for piece, at, chunk in reader.chunks(it):
            try:
                draft.write(piece, chunk, at)
            except OSError as error:  # which says nothing against the file
                raise Error(f"cannot write to the commit store: {limits.explain(error)}") from None


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """By spelling, so that 1 differs from 1.0 and NaN equals NaN."""
    return [key for key in sorted(old | new) if repr(old.get(key)) != repr(new.get(key))]
