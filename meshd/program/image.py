"""Images: a program's files as they were when loaded, so that later edits change nothing."""

import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import xxhash

from meshd.errors import InputError
from meshd.program.catalog import SHIPPED
from meshd.text import name_bytes

MAX_IMAGE_BYTES = 256 << 20
MAX_IMAGE_FILES = 4096
ABSENT = "absent"  # the digest of what is not there
KIT_MODULE, KIT_FOLDER = "meshd.programs.kit", "meshd-kit"
# A subfolder that holds one of these is a virtual environment, or meshd's own output.
_NOT_PROGRAM = ("pyvenv.cfg", "state.npz", "meshd.lock")


def capture(source: Path, image: Path, but: Collection[Path] = ()) -> dict[str, str]:
    """Copy a program's folder, and return each file's digest by its relative path."""
    digests: dict[str, str] = {}
    total_bytes = 0
    for path, name in _contents(source):
        if any(map(path.samefile, but)):
            continue
        total_bytes += path.stat().st_size
        if total_bytes > MAX_IMAGE_BYTES or len(digests) == MAX_IMAGE_FILES:
            raise InputError(
                f"{source} holds more than {MAX_IMAGE_FILES} files or {name_bytes(MAX_IMAGE_BYTES)}"
                "; keep data elsewhere, and name it in a setting"
            )
        copy = image / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
        digests[_printable(name)] = digest_of(copy)
    return digests


def _contents(source: Path) -> Iterator[tuple[Path, Path]]:
    """A program that uses the kit takes it along, so its image runs the same in any later meshd."""
    uses_kit = False
    for path in files_in(source):
        yield path, path.relative_to(source)
        uses_kit |= path.suffix == ".py" and KIT_MODULE.encode() in path.read_bytes()
    if uses_kit and not (source / KIT_FOLDER).exists():
        for path in files_in(kit := SHIPPED / "kit"):
            yield path, KIT_FOLDER / path.relative_to(kit)


def files_in(root: Path) -> Iterator[Path]:
    for path in sorted(root.iterdir()):
        if path.name.startswith((".", "events.out.tfevents.")) or path.name == "__pycache__":
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any((path / mark).exists() for mark in _NOT_PROGRAM):
            yield from files_in(path)


def _printable(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def digest_of(path: Path) -> str:
    """Covers a file's bytes, or the names and bytes of a folder's files."""
    digest = xxhash.xxh3_128()
    if path.is_dir():
        for file in files_in(path):
            digest.update(f"{_printable(file.relative_to(path))}\0{digest_of(file)}".encode())
    elif path.is_file():
        with path.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
    else:
        return ABSENT
    return digest.hexdigest()
