"""The daemon's groups by name: loading, replacing and unloading them."""

import itertools
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

from meshd.core import events
from meshd.core.commits import Commit
from meshd.core.kinds.script.kind import is_a_script
from meshd.core.origin import Origin
from meshd.core.replacement import ViewFate
from meshd.daemon.adoption import adopt, checkpoints_at, read_any
from meshd.daemon.commit_store import CommitStore, Pin, pieces_of
from meshd.daemon.driver import Driver, DriverDependencies, unloaded
from meshd.daemon.entry import GroupEntry
from meshd.daemon.jobs import JobDependencies, Jobs
from meshd.daemon.plumbing import Plumbing
from meshd.daemon.readings import ReadingsSupply
from meshd.daemon.replacer import Replacer
from meshd.daemon.storage.group_files import GroupFiles
from meshd.daemon.storage.home import Home
from meshd.daemon.storage.images import KeptImage
from meshd.daemon.storage.job_files import JobFolder
from meshd.daemon.storage.state_file import Listed
from meshd.errors import Code, Error, InputError, NoSuchGroup, has_failed
from meshd.program.kinds import ProgramKind
from meshd.program.script import read_outcome
from meshd.program.spec import Spec
from meshd.text import suggest

MAX_GROUPS = 1024
DRAIN_S = 5.0  # how long groups get to reach a hold and save it, when the daemon is ending


def no_such_group(name: str, known: Iterable[str]) -> Error:
    return NoSuchGroup(f"no group named {name[:80]!r}; {suggest(name, known)}")


def name_taken(name: str) -> Error:
    message = f"a group named {name!r} exists; unload it, or choose another --name"
    return InputError(message, Code.WRONG_STATE)


def cannot_be_changed(name: str) -> Error:
    return is_a_script(name, "it cannot be changed; unload it, and exec it again")


class GroupRegistry:
    def __init__(self, shared: DriverDependencies, home: Home, plumbing: Plumbing) -> None:
        self._plumbing = plumbing
        self.entries: dict[str, GroupEntry] = {}
        self.home = home
        self.readings = ReadingsSupply(shared)
        self._shared = shared
        self._draining = False
        if home.state:
            home.state.groups = lambda: [it.listed for it in self.entries.values() if it.listed]
            home.state.on_deleted = self._mend_files

    def entry(self, name: str) -> GroupEntry:
        if self._draining:
            raise Error("the daemon is shutting down", Code.UNREACHABLE)
        if name not in self.entries:
            raise no_such_group(name, self.entries)
        return self.entries[name]

    def _add(self, driver: Driver) -> GroupEntry:
        taken = {entry.number for entry in self.entries.values()}
        number = next(number for number in itertools.count() if number not in taken)
        entry = self.entries[driver.spec.name] = GroupEntry(number, driver)
        self._note_readers()
        return entry

    def _note_readers(self) -> None:
        self.readings.follow([entry.driver for entry in self.entries.values()])

    def _check_pipes(self, spec: Spec) -> None:
        self._plumbing.check(spec, {name: entry.driver for name, entry in self.entries.items()})

    def _rewire(self) -> None:
        self._plumbing.rewire({name: it.driver for name, it in self.entries.items() if it.is_wired})

    async def _wire_when_open(self, entry: GroupEntry) -> None:
        await entry.driver.opened.wait()
        self._rewire()

    def _jobs_in(self, folder: JobFolder, name: str) -> Jobs:
        shared = self._shared
        log, others = partial(shared.reporter.log, name), shared.other_hosts
        replicate = others.replicate if others else None
        return Jobs(folder, JobDependencies(self.home.disk, shared.nursery, log, replicate))

    # Loading and unloading.

    async def load(
        self, image: KeptImage, *, running: bool, checkpoints: Path | None = None,
        unattended: bool = False, paused: bool = False, job_folder: JobFolder | None = None,
        start_from: Path | None = None,
    ) -> GroupEntry:  # fmt: skip
        """Returns once init has run. A load that fails leaves nothing behind. A `job_folder` is
        the caller's, and the jobs in it go on."""
        spec, entry = image.spec, None
        jobs = self._jobs_in(job_folder or self.home.jobs_of(spec.name), spec.name)
        files = self.home.files_for(image, checkpoints)
        if spec.options.checkpoint_every and not files.has_checkpoints:
            await self.home.discard(image)
            raise InputError("--checkpoint-every needs `run --checkpoints`, or `serve --state`")
        supply_first = running and bool(spec.manifest.reads) and not unattended
        held = paused or supply_first
        paused = held or start_from is not None

        async def find_origin(kept: Pin) -> Origin:
            log = partial(self._shared.reporter.log, spec.name)
            if start_from and not await files.follows_from(start_from):
                found = await self._adopt(image, jobs, sources := checkpoints_at(start_from), kept)
                await files.begin_from(sources[0], log)
            else:
                found = await files.resume(kept, log, None)
            if job_folder:
                await jobs.open()
            elif jobs.folder.path.exists():  # left by a group whose state file was deleted
                await self.home.disk.offload(jobs.folder.remove)
            return replace(found, running=running, paused=paused, unattended=unattended)

        try:
            await self.home.store_image(image)
            if spec.name in self.entries:
                raise name_taken(spec.name)
            if len(self.entries) >= MAX_GROUPS:
                raise Error(f"the daemon holds {MAX_GROUPS} groups; unload one", Code.BUSY)
            self._check_pipes(spec)
            entry = self._add(Driver(files, find_origin, self._shared, jobs))
            await entry.driver.reach(events.Milestone.LOADED)
            if start_from:
                await _await_first_checkpoint(entry.driver, resume=not held)
            if supply_first:
                await self.readings.supply(entry.driver)
                entry.driver.feed([events.Resume()])
            entry.listed = Listed(spec, needs_checkpoint=start_from is not None)
            await self.home.write_list()
            if self._shared.other_hosts:
                await self._shared.other_hosts.replicate()
        except Exception:
            if entry:
                with suppress(Error):
                    await self._unlist(entry)
                await self._remove(entry, keeps_jobs=job_folder is not None)
            await self.home.discard(image)
            raise
        entry.is_wired = True
        self._rewire()
        return entry

    @asynccontextmanager
    async def launched_aside(
        self, image: KeptImage, jobs: Jobs, store: CommitStore, commit: Commit | None
    ) -> AsyncIterator[Driver]:
        """A paused group that has no name and no files, from a fresh view or from a commit."""

        async def find_origin(kept: Pin) -> Origin:
            kept.add(pieces_of(commit.snapshots if commit else ()))
            return Origin(paused=True, commit=commit and Commit(commit.tasks, commit.snapshots))

        files = GroupFiles(image, self.home.disk, None)
        driver = Driver(files, find_origin, self._shared, jobs, store)
        try:
            await driver.reach(events.Milestone.LOADED)
            yield driver
        finally:
            await driver.close()

    async def _adopt(self, image: KeptImage, jobs: Jobs, sources: list[Path], kept: Pin) -> Origin:
        spec, disk = image.spec, self.home.disk
        log = partial(self._shared.reporter.log, spec.name)
        old = await read_any(sources, kept, disk, log)
        async with self.launched_aside(image, jobs, kept.store, None) as aside:
            if not (fresh := aside.group.commit):
                raise InputError(f"--from needs a step program, and {spec.name} has no `step`")
            commit = await adopt(old, fresh, spec, kept, disk, log)
        return Origin(commit=commit, inherited_from=ProgramKind.STEP)

    def bring_back(self, listed: Listed) -> None:
        """A group that cannot come back is kept as failed, so the state file does not lose it."""
        image = KeptImage(listed.spec, self.home.images)
        previous = KeptImage(listed.previous, self.home.images) if listed.previous else None
        files, name = self.home.files_for(image), listed.spec.name
        jobs = self._jobs_in(self.home.jobs_of(name), name)

        async def find_origin(kept: Pin) -> Origin:
            for it in filter(None, (image, previous)):
                await self.home.disk.offload(it.read)
            log = partial(self._shared.reporter.log, name)
            if jobs.folder.path.exists():
                await jobs.open()
            if not listed.spec.script:
                return await files.resume(kept, log, listed)
            if not (outcome := await self.home.disk.offload(partial(read_outcome, listed.spec))):
                log("its snapshots ended with the last daemon, so the script starts from the top")
            return Origin(outcome=outcome)

        entry = self._add(Driver(files, find_origin, self._shared, jobs))
        entry.listed, entry.previous, entry.is_wired = listed, previous, True
        if listed.spec.manifest.has_pipes:
            self._shared.nursery.start_soon(self._wire_when_open, entry)

    async def unload(self, name: str) -> None:
        await self._unlist(entry := self.entry(name))
        await self._remove(entry)
        await self.home.discard(entry.driver.files.image)
        await self.home.discard(entry.previous)
        if self.home.state and self.home.state.is_behind:
            with suppress(Error):  # there may be room for it now
                await self.home.state.catch_up()

    async def _unlist(self, entry: GroupEntry) -> None:
        async with entry.unlisting:
            listed, entry.listed = entry.listed, None
            try:
                if listed and self.home.state:  # during an upgrade, these two differ
                    await self.home.state.unlist([listed.spec, entry.driver.spec])
            except Error:
                entry.listed = listed
                raise

    async def _remove(self, entry: GroupEntry, *, keeps_jobs: bool = False) -> None:
        name = entry.driver.spec.name
        if self.entries.get(name) is entry and not keeps_jobs:
            await entry.jobs.remove(unloaded(name))  # while no other group can have their folder
        if self.entries.get(name) is entry:
            del self.entries[name]
        self._note_readers()
        self._rewire()
        await entry.driver.close()

    # Replacing.

    async def reset(self, entry: GroupEntry) -> None:
        """It does not wait for a hold, so it also gets a hung group going again."""
        entry.pausing.cancel()
        entry.resets_waiting += 1
        try:
            await entry.changing.acquire()
        finally:
            entry.resets_waiting -= 1
        try:
            image = await self.home.copy_image(_changeable(entry), entry.driver.spec.size)
            await self._replace(entry, image, entry.previous, ViewFate.ZEROED)
        finally:
            entry.changing.release()

    async def upgrade(self, entry: GroupEntry, image: KeptImage | None) -> bool:
        """With no `image`, a rollback. Returns whether the view was kept."""
        name = entry.driver.spec.name
        async with entry.changing:
            try:
                old = _changeable(entry)
                if new := image or entry.previous:
                    self._check_pipes(new.spec)
                if entry.driver.stranded:
                    raise Error(
                        f"{name} could not be brought back, and its checkpoints would be lost; "
                        "remove the cause and restart the daemon, or reset it"
                    )
            except Error:
                await self.home.discard(image)
                raise
            if image is None:
                if entry.previous is None:
                    raise InputError(f"{name} has had no upgrade to roll back", Code.WRONG_STATE)
                image = await self.home.copy_image(entry.previous, old.spec.size)
            elif image.spec.size != old.spec.size:
                await self.home.discard(image)
                raise Error(f"{name} was resized meanwhile; upgrade it again", Code.BUSY)
            return await self._replace(entry, image, old, ViewFate.KEPT_IF_POSSIBLE)

    async def resize(self, entry: GroupEntry, size: int) -> None:
        async with entry.changing:
            old = _changeable(entry)
            name = old.spec.name
            if not old.spec.manifest.resizable:
                raise InputError(
                    f"{name} cannot be resized: its program.toml lacks `resizable = true`"
                )
            if entry.driver.group.error:
                raise has_failed(name)
            if size != old.spec.size:
                image = await self.home.copy_image(old, size)
                await self._replace(entry, image, entry.previous, ViewFate.KEPT)

    async def _replace(
        self, entry: GroupEntry, image: KeptImage, previous: KeptImage | None, fate: ViewFate
    ) -> bool:
        superseded = entry.driver.files.image, entry.previous
        replacer = Replacer(entry, image, previous, self.home, self._shared)
        try:
            kept_view = await replacer.run(fate)
        finally:
            self._rewire()
        self._note_readers()
        try:
            await self.readings.supply(entry.driver)
        finally:
            entry.driver.feed([events.Resume()])
            for old in superseded:
                await self.home.discard(old, keep_image=old is previous)
        return kept_view

    # Files.

    def _mend_files(self) -> None:
        for entry in self.entries.values():
            entry.driver.mend_files()
            if entry.previous:
                self._shared.nursery.start_soon(self._store_again, entry.previous)

    async def count_repairs(self) -> int:
        """Mend whatever has been deleted. Raises until it has all been written again."""
        listed = [
            it for it in self.entries.values() if it.listed and it.listed.spec == it.driver.spec
        ]
        for entry in listed:
            await entry.driver.files.mend()
            if entry.driver.group.is_rewriting_files:
                raise Error(f"{entry.driver.spec.name}'s files were deleted, and are not whole yet")
        return sum(entry.driver.files.repairs for entry in listed)

    async def _store_again(self, image: KeptImage) -> None:
        with suppress(Error):  # a rollback tries again
            await self.home.store_image(image)

    async def drain(self) -> None:
        """Refuse further requests, and leave the next daemon as little as possible to redo."""
        self._draining = True

        async def pause(entry: GroupEntry) -> None:
            driver = entry.driver
            try:
                if entry.previous and not entry.previous.intact:
                    await self._store_again(entry.previous)
                await driver.files.mend()
                await driver.ask(events.Pause)
                await entry.jobs.until(lambda: not entry.jobs.queue.has_unwritten)
            except Error as error:
                if not driver.group.error and not isinstance(error, InputError):
                    self._shared.reporter.log(driver.spec.name, str(error))

        with trio.move_on_after(DRAIN_S):
            async with trio.open_nursery() as nursery:
                for entry in self.entries.values() if self.home.state else ():
                    nursery.start_soon(pause, entry)


async def _await_first_checkpoint(driver: Driver, *, resume: bool) -> None:
    """Nothing else could make its view again."""
    await driver.reach(events.Milestone.SETTLED)
    if error := driver.group.kind.checkpoint_error:
        raise Error(error)
    if resume:
        driver.feed([events.Resume()])


def _changeable(entry: GroupEntry) -> KeptImage:
    name = entry.driver.spec.name
    if entry.driver.closed:
        raise unloaded(name)
    if entry.driver.spec.script:
        raise cannot_be_changed(name)
    if not entry.listed:
        raise InputError(f"{name} is still loading; wait, or unload it", Code.WRONG_STATE)
    return entry.driver.files.image
