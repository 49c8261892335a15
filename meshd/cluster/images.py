"""The images that this host has been sent, for the ranks that it runs."""

import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from meshd.cluster import messages
from meshd.cluster.files import unpack
from meshd.cluster.network import ORPHANED_S, Unreachable
from meshd.program.spec import Spec

if TYPE_CHECKING:
    from meshd.cluster.cluster import Cluster

_KEPT = 16  # beside those in use
_RETRY_S = 0.1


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
            in_use = {outpost.image_digest for outpost in cluster.outposts.values()}
            for old in [held for held in self._held if held not in in_use][:-_KEPT]:
                del self._held[old]
                shutil.rmtree(self._folder / old, ignore_errors=True)
        return self._folder / digest

    async def _fetch(self, digest: str, leader: str) -> messages.Files:
        deadline_s = trio.current_time() + ORPHANED_S
        while True:
            try:
                return dict(await self._cluster.peers.call(leader, messages.GetImage(digest)))
            except Unreachable:
                if trio.current_time() > deadline_s:
                    raise
                await trio.sleep(_RETRY_S)
