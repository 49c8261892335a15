"""Where a daemon's groups keep their files: beside a state file, or in a temporary folder."""

import shutil
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from meshd import limits
from meshd.daemon.storage.disk import Disk, Folder
from meshd.daemon.storage.group_files import GroupFiles
from meshd.daemon.storage.images import KeptImage
from meshd.daemon.storage.job_files import JobFolder
from meshd.daemon.storage.state_file import StateFile
from meshd.errors import Error
from meshd.program.spec import Spec


class Home:
    def __init__(self, disk: Disk, images: Folder, state: StateFile | None) -> None:
        self.disk = disk
        self.images = images
        self.state = state

    async def make_image(self, make: Callable[[Path], Spec]) -> KeptImage:
        """`make` is given the folder of images, and runs in a thread."""

        def chore() -> KeptImage:
            self.images.mend()
            image = KeptImage(make(self.images.path), self.images)
            image.read()
            return image

        try:
            return await self.disk.offload(chore)
        except OSError as error:
            reason = limits.explain(error)
            raise Error(f"cannot keep an image in {self.images.path}: {reason}") from None

    async def copy_image(self, image: KeptImage, size: int) -> KeptImage:
        def copy(images: Path) -> Spec:
            image.restore()
            return replace(image.spec.copied(), size=size)

        return await self.make_image(copy)

    async def store_image(self, image: KeptImage) -> None:
        """Make it durable, before the state file names it."""

        def chore() -> None:
            image.restore()
            image.sync(self.disk)

        try:
            if self.state:
                await self.disk.offload(chore)
        except OSError as error:
            raise Error(f"cannot write {image.spec.image}: {limits.explain(error)}") from None

    def files_for(self, image: KeptImage, checkpoints: Path | None = None) -> GroupFiles:
        return GroupFiles(image, self.disk, self.state, checkpoints)

    def jobs_of(self, name: str) -> JobFolder:
        path = self.state.jobs_of(name) if self.state else self.images.path / f"{name}.jobs"
        return JobFolder(path, self.disk, is_durable=self.state is not None)

    async def write_list(self) -> None:
        if self.state:
            await self.state.write()

    async def discard(self, image: KeptImage | None, *, keep_image: bool = False) -> None:
        def chore(spec: Spec) -> None:
            if not keep_image:
                shutil.rmtree(spec.image, ignore_errors=True)
            if self.state:
                self.state.discard_progress(spec)

        if image:
            await self.disk.offload(lambda: chore(image.spec))
