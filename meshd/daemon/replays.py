"""The folder that replays a failed group: its program, its last commit and the tasks since."""

import json
import os
import shutil
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from meshd import limits
from meshd.core.commits import Commit
from meshd.core.journal import Entry
from meshd.daemon.commit_store import Pin, pieces_of
from meshd.daemon.driver import Driver
from meshd.daemon.exports import write_whole
from meshd.daemon.storage.checkpoints import Checkpoints
from meshd.daemon.storage.disk import Disk
from meshd.errors import Error, InputError
from meshd.program.scratch import cache_folder
from meshd.program.spec import RunOptions, Spec

VERSION = 1
REPLAY, REPLAY_FILE = "replay", "replay.json"
_CACHED_REPLAYS = 3


class Replay(Struct, frozen=True):
    """`replay.json`, beside the folders `program` and `checkpoints`. It is a stored format."""

    version: int
    spec: Spec
    error: str
    tasks: tuple[Entry, ...]  # after the checkpoint
    last_step: int  # the group had been granted no more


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
        write_whole(folder / REPLAY_FILE, json.dumps(msgspec.to_builtins(replay)))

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
