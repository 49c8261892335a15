"""Other hosts' parts of an export, as they arrive in the leader's folder."""

import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from meshd.cluster import files
from meshd.cluster.calls import Files
from meshd.daemon.storage.disk import Disk
from meshd.errors import Error


class Landing:
    """They land one at a time, after the leader's own ranks, so that a clash of names is seen."""

    def __init__(self, ticket: int, folder: Path, own_ranks: Iterable[int]) -> None:
        self._ticket = ticket
        self._folder = folder
        self._writing = set(own_ranks)
        self._is_our_turn = trio.Event()
        self._lock = trio.Lock()
        self._is_abandoned = False
        self._began_ns = 2**63
        with suppress(OSError), tempfile.NamedTemporaryFile(dir=folder) as probe:
            self._began_ns = Path(probe.name).stat().st_mtime_ns  # by the file system's clock

    def completed(self, ticket: int, rank: int) -> None:
        if ticket == self._ticket:
            self._writing.discard(rank)
            if not self._writing:
                self._is_our_turn.set()

    def abandon(self) -> None:
        self._is_abandoned = True
        self._is_our_turn.set()

    async def land(self, host: str, exported: Files, disk: Disk) -> None:
        await self._is_our_turn.wait()
        async with self._lock:
            if not self._is_abandoned:
                await disk.offload(partial(self._unpack, host, exported, disk))

    def _unpack(self, host: str, exported: Files, disk: Disk) -> None:
        for name, data in exported.items():
            with suppress(OSError):
                is_new = (path := self._folder / name).stat().st_mtime_ns >= self._began_ns
                if is_new and path.read_bytes() != data:
                    raise Error(
                        f"ranks on host {host} and on another host have both exported {name}. They "
                        "cannot share a file, so put the rank in its name, or gather the data first"
                    )
        files.unpack(self._folder, exported, disk)
