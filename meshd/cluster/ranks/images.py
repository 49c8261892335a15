"""The images that this host has been sent, for the ranks that it runs."""

import shutil
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from meshd.cluster.calls import Files, GetImage
from meshd.cluster.files import unpack
from meshd.cluster.network.interface import ORPHANED_S, Unreachable
from meshd.cluster.ranks.dependencies import HostDependencies

_KEPT = 16  # beside those in use
_RETRY_S = 0.1


class ImageCache:
    def __init__(self, host: HostDependencies, in_use: Callable[[], Container[str | None]]) -> None:
        self._host = host
        self._in_use = in_use
        self._folder = host.folder.path / "images"
        self._held: dict[str, list[str]] = {}  # each one's files, the least recently used first
        self._fetching: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()  # by digest
        shutil.rmtree(self._folder, ignore_errors=True)

    async def get(self, digest: str, leader: str) -> Path:
        folder, disk = self._folder / digest, self._host.machine.disk
        async with self._fetching.setdefault(digest, trio.Lock()):
            names = self._held.pop(digest, None)
            if names is None or not all((folder / name).exists() for name in names):
                names = list(files := await self._fetch(digest, leader))
                self._host.folder.mend()
                await disk.offload(partial(unpack, folder, files, disk))
            self._held[digest], in_use = names, self._in_use()
            for old in [held for held in self._held if held not in in_use][:-_KEPT]:
                self._held.pop(old, None)
                await disk.offload(partial(shutil.rmtree, self._folder / old, ignore_errors=True))
        return folder

    async def _fetch(self, digest: str, leader: str) -> Files:
        deadline_s = trio.current_time() + ORPHANED_S
        while True:
            try:
                return dict(await self._host.peers.call(leader, GetImage(digest)))
            except Unreachable:
                if trio.current_time() > deadline_s:
                    raise
                await trio.sleep(_RETRY_S)
