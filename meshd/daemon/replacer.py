"""Carries out a reset, upgrade, rollback or resize, in the order of `core/replacement.py`."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import trio

from meshd.core import events
from meshd.core.journal import Progress
from meshd.core.origin import Origin
from meshd.core.pipe_records import PipeRecords
from meshd.core.replacement import Outcome, Phase, Replacement, ViewFate
from meshd.daemon.commit_store import Pin
from meshd.daemon.driver import Driver, DriverDependencies, unloaded
from meshd.daemon.entry import GroupEntry
from meshd.daemon.resizing import at_size
from meshd.daemon.storage.home import Home
from meshd.daemon.storage.images import KeptImage
from meshd.daemon.storage.state_file import Listed
from meshd.errors import Code, Error, InputError, Reshaped
from meshd.program.kinds import ProgramKind


class Replacer:
    def __init__(
        self, entry: GroupEntry, image: KeptImage, previous: KeptImage | None, home: Home,
        shared: DriverDependencies,
    ) -> None:  # fmt: skip
        """The group will run `image`, and a rollback will lead to `previous`."""
        self._entry = entry
        self._image = image
        self._previous = previous
        self._home = home
        self._shared = shared
        self._old, self._old_listed = entry.driver, entry.listed
        self._new: Driver | None = None
        self._why_unusable = Error(f"{entry.driver.spec.name} has no view to keep")
        self._may_be_listed = self._needs_checkpoint = False

    async def run(self, fate: ViewFate) -> bool:
        """Returns whether the view was kept. The successor is left paused."""
        phases: dict[Phase, Callable[[], Awaitable[Outcome | None]]] = {
            Phase.STORE_IMAGE: self._store_image,
            Phase.PAUSE: self._pause,
            Phase.INHERIT: self._inherit,
            Phase.START_FRESH: self._start_fresh,
            Phase.LIST: self._list,
            Phase.REPLICATE: self._replicate,
            Phase.SWITCH: self._switch,
            Phase.UNLIST: self._unlist,
            Phase.ABANDON: self._abandon,
        }
        old, new = self._old.spec.manifest, self._image.spec.manifest
        replacement, failure = Replacement(old, new, fate), None
        while not replacement.over:
            try:
                outcome = await phases[replacement.phase]() or Outcome.DONE
            except Exception as error:
                outcome, failure = Outcome.FAILED, failure or error
            replacement.advance(outcome)
        if replacement.phase is Phase.FAILED:
            raise failure or self._why_unusable
        return replacement.kept_view

    async def _store_image(self) -> None:
        self._old.jobs.check_that_they_fit(self._image.spec)
        await self._home.store_image(self._image)

    async def _pause(self) -> Outcome | None:
        if self._old.group.error:
            return None if self._old.group.commit else Outcome.VIEW_UNUSABLE
        with trio.CancelScope() as self._entry.pausing:
            if not self._entry.resets_waiting:
                await self._old.ask(events.Pause)
                return None
        raise Error(f"{self._old.spec.name} was reset before it came to a hold")

    async def _inherit(self) -> Outcome | None:
        old, fresh = self._old, self._fresh_origin()

        async def find_origin(kept: Pin) -> Origin:
            commit = await old.views.commit_for(kept, self._old_counters())
            return replace(
                fresh,
                commit=await at_size(commit, self._image.spec.size, kept, self._home.disk.offload),
                progress=replace(old.group.kind.uncommitted(), pipes=fresh.progress.pipes),
                # A group that failed before it knew its kind has a checkpoint's commit.
                inherited_from=old.group.kind.name or ProgramKind.STEP,
            )

        files, store = self._home.files_for(self._image), old.local.kept.store
        try:
            await self._start(Driver(files, find_origin, self._shared, old.jobs, store))
        except Reshaped as error:
            self._why_unusable = InputError(f"the view cannot be kept: {error}")
            await self._end_successor()
            await self._home.discard(self._image, keep_image=True)
            return Outcome.VIEW_UNUSABLE
        self._needs_checkpoint = old.group.commit is not None
        return None

    async def _start_fresh(self) -> None:
        origin = self._fresh_origin()

        async def find_origin(kept: Pin) -> Origin:
            return origin

        files = self._home.files_for(self._image)
        await self._start(Driver(files, find_origin, self._shared, self._old.jobs))

    def _old_counters(self) -> tuple[dict[str, int], ...]:
        return tuple(member.counters for member in self._old.status().members)

    def _fresh_origin(self) -> Origin:
        counters, size = self._old_counters(), self._image.spec.size
        if len(counters) != size:
            counters = counters[:1] * size
        progress = Progress(pipes=self._hand_over_records())
        return Origin(self._old.group.running, paused=True, progress=progress, counters=counters)

    def _hand_over_records(self) -> PipeRecords:
        self._old.feed([events.Freeze()])
        return self._old.group.pipes.for_successor(self._image.spec.manifest)

    async def _start(self, successor: Driver) -> None:
        """Returns with its first commit on disk."""
        self._new = successor
        await successor.reach(events.Milestone.SETTLED)
        if successor.group.commit and (error := successor.group.kind.checkpoint_error):
            raise Error(error)

    async def _list(self) -> None:
        self._check_loaded()
        self._may_be_listed = True
        previous = self._previous.spec if self._previous else None
        self._entry.listed = Listed(self._image.spec, previous, self._needs_checkpoint)
        await self._home.write_list()

    async def _replicate(self) -> None:
        if self._shared.other_hosts:
            await self._shared.other_hosts.replicate()

    async def _switch(self) -> None:
        self._check_loaded()
        self._entry.driver, self._entry.previous = self._new or self._old, self._previous
        name, manifest = self._old.spec.name, self._old.spec.manifest
        if self._old.stranded and manifest.has_pipes:
            text = "warning: its files could not be read, so any records that were waiting are lost"
            self._shared.reporter.log(name, text)
        await self._old.close(
            InputError(f"{name} was reset, upgraded or resized", Code.WRONG_STATE)
        )

    def _check_loaded(self) -> None:
        if self._old.closed or not self._entry.listed:
            raise unloaded(self._old.spec.name)

    async def _unlist(self) -> None:
        if self._entry.listed:
            self._entry.listed = self._old_listed
        await self._home.write_list()
        self._may_be_listed = False

    async def _abandon(self) -> None:
        await self._end_successor()
        self._old.feed([events.Resume()])
        if not self._may_be_listed or self._old.closed:  # else the next daemon decides
            await self._home.discard(self._image)

    async def _end_successor(self) -> None:
        if self._new:
            await self._new.close()
            self._new = None
