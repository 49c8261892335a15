"""Folders as messages, and the images that this host has been sent."""

import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import trio

from meshd.cluster import messages
from meshd.cluster.network import SILENCE_S, Unreachable
from meshd.daemon.machine import Machine
from meshd.errors import Error, InputError, name_bytes
from meshd.program import image
from meshd.program.spec import Spec

if TYPE_CHECKING:
    from meshd.cluster.cluster import Cluster

MAX_BYTES = 1 << 30
KEPT_IMAGES = 16  # beside those in use


def pack(folder: Path, paths: Iterable[Path], limit_bytes: int = MAX_BYTES) -> messages.Files:
    try:
        paths = list(paths)
        if sum(path.stat().st_size for path in paths) > limit_bytes:
            raise InputError(
                f"{folder} is too large to send to another host: over {name_bytes(limit_bytes)}"
            )
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from None


def pack_program(folder: Path) -> messages.Files:
    return pack(folder, image.files_in(folder), image.MAX_IMAGE_BYTES)


def unpack(folder: Path, files: messages.Files, machine: Machine) -> None:
    """In their order, and each whole or not at all."""
    try:
        for name, data in files.items():
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise Error(f"another host sent a file outside its folder: {name[:200]!r}")
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with machine.replacing(path, path.with_name(".arriving")) as file:
                file.write(data)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None


class Images:
    def __init__(self, cluster: "Cluster", folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self._cluster = cluster
        self._folder = folder
        self._held: dict[str, None] = {}  # the least recently used first
        self._fetching = trio.Lock()

    async def get(self, spec: Spec, leader: str) -> Path:
        digest, cluster = spec.image_digest, self._cluster
        async with self._fetching:
            if digest not in self._held:
                files = await self._fetch(digest, leader)
                await cluster.machine.offload(
                    partial(unpack, self._folder / digest, files, cluster.machine)
                )
            self._held[digest] = self._held.pop(digest, None)
            in_use = {outpost.image for outpost in cluster.outposts.values()}
            for old in [held for held in self._held if held not in in_use][:-KEPT_IMAGES]:
                del self._held[old]
                shutil.rmtree(self._folder / old, ignore_errors=True)
        return self._folder / digest

    async def _fetch(self, digest: str, leader: str) -> messages.Files:
        deadline_s = trio.current_time() + 3 * SILENCE_S  # by then the leader has given us up
        while True:
            try:
                return dict(await self._cluster.peers.call(leader, messages.GetImage(digest)))
            except Unreachable:
                if trio.current_time() > deadline_s:
                    raise
                await trio.sleep(0.1)
