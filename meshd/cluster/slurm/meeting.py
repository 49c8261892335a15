"""How the tasks of a job step find task 0, and what they say to it."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import trio
from msgspec import Struct

from meshd import limits
from meshd.cluster.network import certs
from meshd.core.cluster.state import HostRecord
from meshd.errors import Error, InputError
from meshd.slurm import JobStep

FOLDER_VARIABLE = "MESHD_SLURM_DIR"
MEETING_S = 120.0  # a shared file system may take a minute to show a new file
BEAT_S = 0.5
_SILENT_BEATS = 20
_GONE_BEATS = 4  # after a connection was closed, and has not been made again
_ADDRESSES = "addresses.json"


class NodeList(Struct, frozen=True, tag=True):
    """Task 0's answer to `JoinStep`, once all have joined."""

    hosts: dict[str, HostRecord]
    cpus: list[int]  # of all the tasks on the follower's node
    warms_up: bool  # whether the run will need a fork server


class Farewell(Struct, frozen=True, tag=True):
    """The run is over."""


class Beat(Struct, frozen=True, tag=True):
    """Task 0 sends one every `BEAT_S`, and the follower returns it."""


class Pulse:
    """Of another task. It counts beats and not seconds, since Slurm may suspend all at once."""

    def __init__(self) -> None:
        self.has_hung_up = False  # so its process has ended, unless it connects again
        self._missed = 0

    def beat(self) -> None:
        self._missed, self.has_hung_up = 0, False

    def miss_a_beat(self) -> str | None:
        """Call it every `BEAT_S`. Returns what has become of the task, once it is lost."""
        self._missed += 1
        if self._missed <= (_GONE_BEATS if self.has_hung_up else _SILENT_BEATS):
            return None
        return "is gone" if self.has_hung_up else "has fallen silent"


def folder_of(step: JobStep) -> Path:
    """Two clusters may share a home and a job id, so the port of the srun tells them apart."""
    parent = os.environ.get(FOLDER_VARIABLE) or Path.home() / ".meshd" / "slurm"
    port = os.environ.get("SLURM_SRUN_COMM_PORT", "0")
    return Path(parent, f"{step}.{step.restarts}.{port}").absolute()


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot use {folder}: {limits.explain(error)}; set ${FOLDER_VARIABLE} to a folder "
            "that all nodes share"
        ) from None


@contextmanager
def private_folder(folder: Path) -> Iterator[None]:
    """With the certificates of this job step."""
    shutil.rmtree(folder, ignore_errors=True)
    with _explained(folder):
        folder.mkdir(0o700, parents=True)
    try:
        certs.make(folder)
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish_addresses(folder: Path, step: JobStep, port: int) -> None:
    """No one address is right on every cluster, so the followers try each."""
    names = dict.fromkeys([*_address_towards_srun(), os.uname().nodename, step.node])
    (partial := folder / "partial").write_bytes(
        msgspec.json.encode([f"{name}:{port}" for name in names])
    )
    partial.rename(folder / _ADDRESSES)


def _address_towards_srun() -> list[str]:
    with suppress(OSError, KeyError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["SLURM_LAUNCH_NODE_IPADDR"], 9))  # this sends nothing
        return [probe.getsockname()[0]]
    return []


async def await_addresses(folder: Path) -> list[str]:
    with _explained(folder):  # if task 0 cannot make it, there is nothing to wait for
        folder.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder.parent).close()
    while True:
        for above in reversed([folder, *folder.parents][:4]):
            with suppress(OSError):
                os.scandir(above).close()  # so that NFS forgets that a name was missing
        with _explained(folder), suppress(FileNotFoundError):
            if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
                raise Error(f"{folder} is not private to you, so its keys are not trusted")
            return msgspec.json.decode((folder / _ADDRESSES).read_bytes(), type=list[str])
        await trio.sleep(0.05)


def signal_step(step: JobStep, name: str) -> None:
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["scancel", f"--signal={name}", str(step)]
        subprocess.run(command, capture_output=True, timeout=10, check=False)
