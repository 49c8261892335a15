"""A copy of an image in memory, for when somebody deletes its folder."""

from itertools import islice
from pathlib import Path

from meshd.daemon.storage.disk import Disk, Folder
from meshd.program.spec import Spec


class KeptImage:
    """Its methods wait for the disk, and raise OSError."""

    def __init__(self, spec: Spec, home: Folder) -> None:
        self.spec = spec
        self._home = home
        self._folder = Path(spec.image)
        self._files: dict[Path, tuple[int, bytes]] = {}  # each with its mode

    def read(self) -> None:
        files = filter(Path.is_file, self._folder.rglob("*"))
        self._files = {path: (path.stat().st_mode, path.read_bytes()) for path in files}

    @property
    def intact(self) -> bool:
        return all(path.exists() for path in self._files)

    @property
    def seems_intact(self) -> bool:
        """It looks at one file only, which is quick enough for every task."""
        return all(path.exists() for path in islice(self._files, 1))

    def restore(self) -> None:
        if self.intact:
            return
        self._home.mend()
        for path, (mode, data) in self._files.items():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(f".{path.name[:100]}.partial")
                partial.write_bytes(data)
                partial.chmod(mode)
                partial.replace(path)

    def sync(self, disk: Disk) -> None:
        if self._files:
            for path in (*self._folder.rglob("*"), self._folder, self._folder.parent):
                disk.sync(path)
