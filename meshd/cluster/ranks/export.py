"""An export on another host than the leader: ranks write to a folder there, which is sent."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from meshd.cluster import files
from meshd.cluster.ranks import messages
from meshd.core import events
from meshd.daemon.storage.disk import Disk
from meshd.errors import Error
from meshd.mailbox.tickets import TicketStatus


class HostedExport:
    def __init__(self, ticket: int, ranks: Iterable[int]) -> None:
        self.ticket = ticket
        self.writing = set(ranks)
        self._made: str | None = None
        try:
            self.folder = self._made = tempfile.mkdtemp(prefix="meshd-export-")
        except OSError:  # that matters only to a program that writes here, and then it fails
            self.folder = os.devnull

    async def report(self, last: events.Completed, disk: Disk) -> messages.CompletedReport:
        try:
            packed = await disk.offload(partial(files.pack_export, Path(self.folder)))
        except Error as error:
            refused = replace(last, status=TicketStatus.REFUSED, text=str(error))
            return messages.CompletedReport(refused)
        finally:
            self.close()
        return messages.CompletedReport(last, packed)

    def close(self) -> None:
        if self._made:
            shutil.rmtree(self._made, ignore_errors=True)
