"""Reading and writing files, so that whatever goes wrong is a `meshd.InputError` with the path."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

import meshd
from meshd.programs.kit.weights import Array


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only once it is whole, so a failure leaves an earlier one as is."""
    partial = path.parent / f".{path.name}.partial"
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise meshd.InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def reading(path: Path, setting: str = "") -> Iterator[None]:
    """Puts the path before a refusal from within. `setting` is the one that gave the path."""
    try:
        yield
    except OSError as error:
        remedy = f": check {setting}" if setting else ""
        raise meshd.InputError(f"cannot read {path}: {error.strerror or error}{remedy}") from None
    except meshd.InputError as error:
        raise meshd.InputError(f"{path}: {error}") from None


def check_file_size(path: Path, max_bytes: int, remedy: str) -> None:
    if path.stat().st_size > max_bytes:
        raise meshd.InputError(f"it is over the limit of {max_bytes >> 20} MiB: {remedy}")


def decoded(data: bytes) -> str:
    """As UTF-8, -16 or -32, else as Excel's plain "CSV". Latin-1 suits any bytes, so the library
    never guesses."""
    from bs4 import UnicodeDammit  # which only the programs that read text need

    encodings = [json.detect_encoding(data), "cp1252", "latin-1"]
    return UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""


class Npz:
    """Arrays are unpacked only when they are asked for, and never unpickled."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.names = [n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")]

    def read(self, name: str, remedy: str) -> Array:
        try:
            with self._archive.open(f"{name}.npy") as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, MemoryError) as error:
            raise meshd.InputError(f"{name!r} cannot be read ({error}): {remedy}") from None


@contextmanager
def open_npz(path: Path, max_bytes: int, remedy: str) -> Iterator[Npz]:
    """`max_bytes` bounds its arrays once unpacked, and `remedy` is for a file that is over it."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
            if sum(entry.file_size for entry in entries) > max_bytes:
                raise meshd.InputError(
                    f"unpacked, it is over the limit of {max_bytes >> 20} MiB: {remedy}"
                )
            yield Npz(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise meshd.InputError(f"it is no sound .npz file ({error}): use numpy.savez") from None
