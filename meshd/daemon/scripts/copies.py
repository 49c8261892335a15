"""The frozen copies of a script's ranks on this host, and their journals of changed files."""

import os
import shutil
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from meshd.core import events
from meshd.daemon.scripts.processes import Child, FrozenCopy
from meshd.daemon.workers.interface import Subreaper
from meshd.daemon.workers.poller import Poller
from meshd.program.scratch import Scratch
from meshd.script import messages
from meshd.script.snapshot.entries import journal_folder


class Copies:
    def __init__(
        self, poller: Poller, subreaper: Subreaper, dismiss: Callable[[Child], None],
        add_chore: Callable[[Callable[[], object]], None], tell: Callable[[events.Event], None],
    ) -> None:  # fmt: skip
        self.kept = 0  # the snapshot that a recovery goes back to
        self.scratch: Scratch | None = None
        self._by_snapshot: dict[int, dict[int, FrozenCopy]] = {}  # and then by rank
        self._poller = poller
        self._subreaper = subreaper
        self._dismiss = dismiss
        self._add_chore = add_chore
        self._tell = tell

    @property
    def folder(self) -> bytes:
        """The run's own."""
        self.scratch = self.scratch or Scratch()
        return os.fsencode(self.scratch.path.resolve())

    def journals_of(self, snapshot: int) -> Path:
        return Path(os.fsdecode(journal_folder(self.folder, snapshot)))

    def get(self, snapshot: int, rank: int) -> FrozenCopy | None:
        return self._by_snapshot.get(snapshot, {}).get(rank)

    def add(self, rank: int, report: messages.Forked, fd: int) -> bool:
        """False if it is gone already."""
        copy = FrozenCopy(socket.socket(fileno=fd), self._poller, self._subreaper)
        if not copy.adopt(report.pid):
            copy.close()
            return False
        copies = self._by_snapshot.setdefault(report.number, {})
        copies[rank] = copy

        def on_exit(status: int) -> None:
            del copies[rank]
            self._tell(events.SnapshotLost(report.number))

        copy.on_exit = on_exit
        return True

    def keep(self, number: int) -> None:
        older, self.kept = self.kept, number
        self.drop(older)

    def drop(self, number: int) -> None:
        """A kept snapshot's journals outlast its copies, since its changes can still be undone."""
        for copy in self._by_snapshot.pop(number, {}).values():
            self._dismiss(copy)
        if number != self.kept and (folder := self.journals_of(number)).exists():
            self._add_chore(partial(shutil.rmtree, folder, ignore_errors=True))

    def drop_all(self, but: int | None = None) -> None:
        for number in self._by_snapshot.keys() - {but}:
            self.drop(number)
