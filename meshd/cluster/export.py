"""An export at an outpost: its ranks write to a folder there, whose files go to the leader."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from meshd.cluster import files, messages
from meshd.core import events
from meshd.daemon.machine import Machine
from meshd.errors import Error
from meshd.mailbox.tickets import Status


class Export:
    def __init__(self, ticket: int, ranks: Iterable[int]) -> None:
        self.ticket = ticket
        self.writing = set(ranks)
        self._made: str | None = None
        try:
            self.folder = self._made = tempfile.mkdtemp(prefix="meshd-export-")
        except OSError:  # that matters only to a program that writes here, and then it fails
            self.folder = os.devnull

    async def report(self, last: events.Completed, machine: Machine) -> messages.Completed:
        try:
            packed = await machine.offload(partial(files.pack_export, Path(self.folder)))
        except Error as error:
            return messages.Completed(replace(last, status=Status.REFUSED, text=str(error)))
        finally:
            self.close()
        return messages.Completed(last, None, packed)

    def close(self) -> None:
        if self._made:
            shutil.rmtree(self._made, ignore_errors=True)
