"""Folders as messages."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from meshd import limits
from meshd.cluster.calls import Files
from meshd.daemon.storage.disk import Disk
from meshd.errors import Error, InputError
from meshd.program import image
from meshd.program.items import read_item_file
from meshd.text import name_bytes

MAX_BYTES = 1 << 30
MAX_ITEMS_BYTES = 256 << 20


def pack(folder: Path, paths: Iterable[Path], limit_bytes: int = MAX_BYTES) -> Files:
    try:
        paths = list(paths)
        if sum(path.stat().st_size for path in paths) > limit_bytes:
            raise InputError(
                f"{folder} is too large to send to another host: over {name_bytes(limit_bytes)}"
            )
        if odd := [path for path in paths if not _is_utf8(str(path.relative_to(folder)))]:
            raise InputError(f"cannot send {odd[0].name!a} to another host: its name is not UTF-8")
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from None


def _is_utf8(name: str) -> bool:
    return name.encode(errors="replace").decode() == name


def pack_export(folder: Path) -> Files:
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return pack(folder, filter(Path.is_file, found))


def pack_program(folder: Path) -> Files:
    return pack(folder, image.files_in(folder), image.MAX_IMAGE_BYTES)


def pack_items(path: Path) -> bytes:
    lines = bytearray()
    for line in read_item_file(path):
        lines += line + b"\n"
        if len(lines) > MAX_ITEMS_BYTES:
            limit = name_bytes(MAX_ITEMS_BYTES)
            raise InputError(f"{path} is too large to send to another host: over {limit}")
    return bytes(lines)


def unpack(folder: Path, files: Files, disk: Disk) -> None:
    """In their order, and each whole or not at all."""
    try:
        for name, data in files.items():
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise Error(f"another host sent a file outside its folder: {name[:200]!r}")
            disk.make_folder((path := folder / name).parent)
            # Several hosts' exports may land in one folder at once.
            partial = path.with_name(f".{threading.get_ident()}.arriving")
            with disk.replacing(path, partial) as file:
                file.write(data)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {limits.explain(error)}") from None
