"""One checkpoint: a .npz. It is written and read in chunks, so no array is in memory twice."""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import msgspec
import xxhash
from msgspec import Struct, msgpack
from msgspec.structs import replace

from meshd.errors import InputError
from meshd.mailbox.region import CHUNK_BYTES
from meshd.mailbox.view import ViewCopy
from meshd.worker.snapshot import READINGS_BLOB, Piece, Snapshot

VERSION = 2  # it added blobs. A checkpoint without any is written as version 1
_CONTENTS = "meshd:contents"  # no array's name has a colon


class CheckpointContents(Struct, frozen=True):
    program: str
    files: dict[str, str]
    settings: dict[str, Any]
    inputs: dict[str, str]
    steps: int | None
    tasks: int
    members: tuple[Snapshot, ...]


class StoredPiece(Struct, frozen=True):
    entry: str
    piece: Piece
    dtype: str
    shape: tuple[int, ...]
    is_blob: bool = False


def stored_pieces(members: Iterable[Snapshot]) -> list[StoredPiece]:
    """Bytes of a view that belong to no array are not state, and are left out."""
    found: dict[str, StoredPiece] = {}
    for rank, member in enumerate(members):
        for array in member.arrays:
            entry = f"rank{rank}:{array.name}" if array.local else array.name
            found[entry] = StoredPiece(entry, member.piece_of(array), array.dtype, array.shape)
        for blob in member.blobs.values():
            entry = f"meshd:blob:{blob.digest}"
            found[entry] = StoredPiece(entry, blob, "uint8", (blob.size_bytes,), is_blob=True)
    return list(found.values())


def write_checkpoint(
    file: BinaryIO, contents: CheckpointContents, chunks_of: Callable[[Piece], Iterable[bytes]]
) -> None:
    contents = replace(contents, members=tuple(replace(it, gaps=()) for it in contents.members))
    version = VERSION if any(member.blobs for member in contents.members) else 1
    body = json.dumps(msgspec.to_builtins(contents))
    head = json.dumps({"version": version, "checksum": xxhash.xxh3_128_hexdigest(body.encode())})
    text = f"{head}\n{body}".encode()
    with zipfile.ZipFile(file, "w") as archive:
        _write_entry(archive, _CONTENTS, "uint8", (len(text),), [text])
        for it in stored_pieces(contents.members):
            _write_entry(archive, it.entry, it.dtype, it.shape, chunks_of(it.piece))


def _write_entry(
    archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...], chunks: Iterable[bytes]
) -> None:
    import numpy as np

    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(entry, header)
        for chunk in chunks:
            entry.write(chunk)


class CheckpointReader:
    """For a damaged file, zipfile and numpy raise a dozen kinds of exception, and so does this."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._inline: dict[Piece, bytes] = {}
        head_text, _, body = b"".join(self._chunks(_CONTENTS)).partition(b"\n")
        head = json.loads(head_text)
        if head["version"] not in range(1, VERSION + 1):
            raise InputError(
                f"{archive.filename} has format version {head['version']}, and this meshd reads "
                f"up to {VERSION}; upgrade meshd"
            )
        if head["checksum"] != xxhash.xxh3_128_hexdigest(body):
            raise ValueError("its contents do not match their checksum")
        document = json.loads(body)
        for member in document["members"]:
            if readings := member.pop("readings", None):  # version 1 had them here
                data = msgpack.encode(msgspec.convert(readings, dict[str, ViewCopy]))
                self._inline[piece := Piece.of(data)] = data
                member["blobs"] = {READINGS_BLOB: msgspec.to_builtins(piece)}
        self.contents = msgspec.convert(document, CheckpointContents)

    def chunks(self, stored: StoredPiece) -> Iterator[bytes]:
        """After the last, it raises unless they are the piece."""
        digest, size_bytes, inline = xxhash.xxh3_128(), 0, self._inline.get(stored.piece)
        for chunk in [inline] if inline else self._chunks(stored.entry):
            digest.update(chunk)
            size_bytes += len(chunk)
            yield chunk
        if Piece(digest.hexdigest(), size_bytes) != stored.piece:
            raise ValueError(f"array {stored.entry!r} does not match its checksum")

    def _chunks(self, name: str) -> Iterator[bytes]:
        import numpy as np

        with self._archive.open(f"{name}.npy") as entry:
            np.lib.format.read_magic(entry)
            np.lib.format.read_array_header_1_0(entry)
            while chunk := entry.read(CHUNK_BYTES):
                yield chunk
