"""The daemon's part of an export: `run.json`, every rank's history, and what replays a failure."""

import io
import json
import os
import platform
import shutil
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from meshd import limits
from meshd.core.commits import Commit
from meshd.core.journal import Entry
from meshd.daemon.commit_store import Pin, pieces_of
from meshd.daemon.driver import Driver
from meshd.daemon.storage.checkpoints import Checkpoints
from meshd.daemon.storage.disk import PARTIAL, Disk
from meshd.errors import Error, InputError
from meshd.program.history import write_history
from meshd.program.scratch import cache_folder
from meshd.program.spec import RunOptions, Spec

VERSION = 1  # of both JSON files
REPLAY, REPLAY_FILE, RUN_FILE = "replay", "replay.json", "run.json"
_CACHED_REPLAYS = 3
_MAX_SOURCES_BYTES = 1 << 20
_SOURCE_SUFFIXES = {".py", ".c", ".h", ".toml"}
_DISTRIBUTIONS = {"sklearn": "scikit-learn", "yaml": "PyYAML", "PIL": "pillow"}


class Replay(Struct, frozen=True):
    """`replay.json`, beside the folders `program` and `checkpoints`. It is a stored format."""

    version: int
    spec: Spec
    error: str
    tasks: tuple[Entry, ...]  # after the checkpoint
    last_step: int  # the group had been granted no more


async def write_record(driver: Driver, folder: Path, disk: Disk) -> None:
    status, commit = msgspec.to_builtins(driver.status()), driver.group.commit
    libraries, seconds = set(driver.local.libraries), round(time.monotonic() - driver.opened_s, 3)

    def write() -> None:
        if commit:
            text = io.StringIO(newline="")
            write_history(
                text, ({n: it.points() for n, it in one.curves.items()} for one in commit.snapshots)
            )
            _write(folder / "history.csv", text.getvalue())
        record = _record_of(driver.spec, status, libraries, seconds)
        _write(folder / RUN_FILE, msgspec.json.format(msgspec.json.encode(record)).decode() + "\n")

    try:
        await disk.offload(write)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {limits.explain(error)}") from None


def _write(path: Path, text: str) -> None:
    (partial := path.with_name(PARTIAL)).write_text(text, "utf-8", newline="")
    partial.replace(path)


def _record_of(spec: Spec, status: Any, libraries: set[str], seconds: float) -> dict[str, Any]:
    def spelled(timestamp: float) -> str:
        return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")

    now = time.time()
    return _encodable({
        "version": VERSION,
        "program": spec.manifest.name,
        "folder": spec.source,
        "settings": spec.settings,
        "size": spec.size,
        "steps": spec.steps,
        "versions": _versions(libraries),
        "times": {"began": spelled(now - seconds), "ended": spelled(now), "seconds": seconds},
        "status": status,
        "inputs": spec.inputs,
        "files": spec.files,
        "sources": _sources(spec),
    })  # fmt: skip


def _encodable(record: dict[str, Any]) -> dict[str, Any]:
    """A path need not be UTF-8."""
    return dict(json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace")))


def _versions(libraries: Iterable[str]) -> dict[str, str]:
    from importlib import metadata

    versions = {"python": platform.python_version(), "machine": platform.machine()}
    for module in sorted({"meshd", "numpy", *libraries}):
        with suppress(metadata.PackageNotFoundError, ValueError):
            name = _DISTRIBUTIONS.get(module, module)
            versions[name] = metadata.version(name)
    return versions


def _sources(spec: Spec) -> dict[str, str]:
    """So that `meshd diff` can show the lines that differ."""
    sources, room_bytes = {}, _MAX_SOURCES_BYTES
    for name in spec.files:
        with suppress(OSError):
            path = Path(spec.image, name)
            if path.suffix in _SOURCE_SUFFIXES and path.stat().st_size <= room_bytes:
                sources[name] = path.read_text("utf-8", "replace")
                room_bytes -= path.stat().st_size
    return sources


async def write_replay(driver: Driver, commit: Commit, folder: Path, disk: Disk) -> None:
    """Of a group that has failed, into `folder` itself."""
    spec, progress = driver.spec, driver.group.kind.leading_to_failure()
    options = RunOptions(stop_on_nan=spec.options.stop_on_nan, sanitize=spec.options.sanitize)
    tasks = tuple(entry for entry in progress.entries if entry.serial > commit.tasks)
    error = str(driver.group.error)
    replay = Replay(VERSION, replace(spec, image="", options=options), error, tasks, progress.step)

    def write(pin: Pin) -> None:
        driver.files.image.restore()
        shutil.copytree(spec.image, folder / "program")
        with closing(Checkpoints(folder / "checkpoints", spec, disk)) as checkpoints:
            if trouble := checkpoints.save(commit, pin.store, alone=True).error:
                raise Error(trouble.partition(";")[0])
        _write(folder / REPLAY_FILE, json.dumps(msgspec.to_builtins(replay)))

    try:
        with Pin(driver.local.kept.store, pieces_of(commit.snapshots)) as pin:
            await disk.offload(partial(remove_replay, folder))
            await disk.offload(partial(write, pin))
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {limits.explain(error)}") from None


async def keep_replay(driver: Driver) -> Path | None:
    """For a run without --out. The user's cache keeps the last few."""
    if not (cache := cache_folder()) or not (commit := driver.group.commit):
        return None
    folder = cache / "replays" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    await write_replay(driver, commit, folder, Disk())
    for old in sorted(folder.parent.iterdir())[:-_CACHED_REPLAYS]:
        remove_replay(old)
    return folder


def read_replay(folder: Path) -> Replay:
    """Its spec names the copy of the program that lies beside it."""
    try:
        fields = json.loads((path := folder / REPLAY_FILE).read_bytes())
        if (version := fields["version"]) != VERSION:
            raise InputError(f"{path} has format version {version}; upgrade meshd")
        replay = msgspec.convert(fields, Replay)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{folder} holds nothing to replay. A step program that fails leaves a `replay` in its "
            "--out, and so does `meshd export` of a failed group"
        ) from None
    except (OSError, ValueError, TypeError, LookupError) as error:
        raise InputError(f"cannot read {path}: {error!r}") from None
    program = str((folder / "program").absolute())
    return replace(replay, spec=replace(replay.spec, image=program, source=program))


def remove_replay(folder: Path) -> None:
    """Only one that meshd has written."""
    if (folder / REPLAY_FILE).exists() or (folder / "checkpoints/meshd.lock").exists():
        shutil.rmtree(folder, ignore_errors=True)
