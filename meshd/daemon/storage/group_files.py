"""One group's files: its image and, if it has them, its checkpoints and its journal.

Somebody may delete them while the group runs. Every write looks for that first, makes the folders
again, and tells the core, which then saves all that it has.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

from meshd import limits
from meshd.core import actions, events
from meshd.core.journal import Batch
from meshd.core.origin import Origin
from meshd.daemon.commit_store import CommitStore, Pin
from meshd.daemon.storage.checkpoints import Checkpoints
from meshd.daemon.storage.disk import Disk
from meshd.daemon.storage.images import KeptImage
from meshd.daemon.storage.journal import Journal
from meshd.daemon.storage.state_file import Listed, StateFile
from meshd.errors import Error


class GroupFiles:
    def __init__(
        self, image: KeptImage, disk: Disk, state: StateFile | None, checkpoints: Path | None = None
    ) -> None:
        """With a state file, that says where the checkpoints are."""
        self.image = image
        self.was_running = True  # as the journal has it
        self.repairs = 0
        self.on_lost: Callable[[], None] = lambda: None
        self._disk = disk
        self._state = state
        self._checkpoints_folder = state.checkpoints_of(image.spec) if state else checkpoints
        self._checkpoints: Checkpoints | None = None
        self._journal = Journal(state.journal_of(image.spec), disk) if state else None
        self._using_journal = trio.Lock()

    @property
    def has_checkpoints(self) -> bool:
        return self._checkpoints_folder is not None

    @property
    def has_journal(self) -> bool:
        return self._journal is not None

    async def open(self) -> None:
        def claim(folder: Path) -> None:
            self._checkpoints = Checkpoints(folder, self.image.spec, self._disk)

        if self._checkpoints_folder:
            await self._disk.offload(partial(claim, self._checkpoints_folder))

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.close()

    # Reading.

    async def resume(self, kept: Pin, log: Callable[[str], None], listed: Listed | None) -> Origin:
        """Read the newest sound checkpoint into the store and, if it is `listed`, its journal."""
        origin, warnings = Origin(), list[str]()
        if listed and self._journal:
            try:
                read = partial(self._journal.read, warnings.append)
                progress, self.was_running = await self._disk.offload(read)
            finally:
                for warning in warnings:
                    log(warning)
            origin = Origin(self.was_running, progress=progress, from_journal=True)
        commit = await self._checkpoints.load(kept, log) if self._checkpoints else None
        if (commit.tasks if commit else 0) < origin.progress.trimmed:
            raise Error("no sound checkpoint holds the tasks that were acknowledged")
        if listed and listed.needs_checkpoint and not commit:
            raise Error("no sound checkpoint holds the state that it was started from")
        if commit:
            log(f"resuming from the checkpoint of step {commit.step}")
        return replace(origin, commit=commit)

    async def follows_from(self, start: Path) -> bool:
        checkpoints = self._checkpoints
        return checkpoints is not None and await self._disk.offload(
            partial(checkpoints.follows_from, start)
        )

    # Writing.

    async def begin_from(self, source: Path, log: Callable[[str], None]) -> None:
        if not self._checkpoints or self._state:
            return
        if earlier := await self._disk.offload(partial(self._checkpoints.begin_from, source)):
            log(f"the checkpoints of the run before have moved to {earlier}")

    async def append(self, batch: Batch) -> events.Appended:
        def append_if_intact(journal: Journal) -> bool:
            if intact := self._intact:
                journal.append(batch)
            return intact

        if self._journal and self._state:
            try:
                async with self._using_journal:
                    if self._state.is_behind:  # it may name a successor that was given up
                        await self._state.catch_up()
                    if not await self._disk.offload(partial(append_if_intact, self._journal)):
                        await self._mend()
                        await self._disk.offload(partial(self._journal.append, batch))
            except Error as error:
                return events.Appended(str(error))
            except OSError as error:
                folder = self._journal.folder
                return events.Appended(f"cannot write to {folder}: {limits.explain(error)}")
        return events.Appended()

    async def save(self, order: actions.Save, store: CommitStore) -> events.Saved:
        if not self._checkpoints:
            raise TypeError("a group without checkpoints was asked to save one")
        await self.mend()
        save = partial(self._checkpoints.save, order.commit, store, alone=order.alone)
        saved = await self._disk.offload(save)
        if self._journal and saved.oldest_tasks:
            async with self._using_journal:
                with suppress(OSError):  # the next checkpoint tries again
                    await self._disk.offload(partial(self._journal.trim, saved.oldest_tasks))
        return saved

    # Mending.

    @property
    def _intact(self) -> bool:
        if self._state and not (self._state.intact and self.image.seems_intact):
            return False
        return self._progress_intact

    @property
    def _progress_intact(self) -> bool:
        return all(part.intact for part in (self._journal, self._checkpoints) if part)

    async def mend(self) -> None:
        """If this fails, so does the next write, which reports it."""
        if not await self._disk.offload(lambda: self._intact and self.image.intact):
            async with self._using_journal:
                with suppress(Error, OSError):
                    await self._mend()

    async def _mend(self) -> None:
        def start_over() -> bool:
            self.image.restore()
            if self._state:
                self.image.sync(self._disk)
            if lost := not self._progress_intact:
                if self._journal:
                    self._journal.start_over()
                if self._checkpoints:
                    self._checkpoints.forget_deleted()
            return lost

        try:
            if await self._disk.offload(start_over):
                self.on_lost()
            if self._state and not self._state.intact:
                await self._state.write()
        finally:
            self.repairs += 1
