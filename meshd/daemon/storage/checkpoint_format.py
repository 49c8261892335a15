"""One checkpoint: a .npz. It is written and read in chunks, so no array is in memory twice."""

import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any, BinaryIO

import msgspec
import xxhash
from msgspec import Struct, msgpack
from msgspec.structs import replace

from meshd.core.pipe_records import PipePosition
from meshd.errors import InputError
from meshd.mailbox.region import CHUNK_BYTES
from meshd.mailbox.view import ViewCopy
from meshd.worker.snapshot import READINGS_BLOB, Piece, Snapshot

VERSION = 5  # 2 added blobs, 3 split arrays, 4 arrays outside the view, and 5 pipes
_CONTENTS = "meshd:contents"  # no array's name has a colon


class CheckpointContents(Struct, frozen=True, omit_defaults=True):
    program: str
    files: dict[str, str]
    settings: dict[str, Any]
    inputs: dict[str, str]
    steps: int | None
    tasks: int
    members: tuple[Snapshot, ...]
    pipes: PipePosition = PipePosition()


class StoredEntry(Struct, frozen=True):
    name: str
    pieces: list[Piece]  # end to end: one, or a split array's blocks
    dtype: str
    shape: tuple[int, ...]
    varies: bool = False


def stored_entries(members: Iterable[Snapshot]) -> list[StoredEntry]:
    """Bytes of a view that belong to no array are not state, and are left out. Local arrays
    outside the view, such as gradients, are often equal, and only the first is stored."""
    found: dict[str, StoredEntry] = {}
    kept_locally: set[Piece] = set()
    for rank, member in enumerate(members):
        for array in member.arrays:
            name = f"rank{rank}:{array.name}" if array.local else array.name
            if varies := array.local and not array.in_view:
                if member.piece_of(array) in kept_locally:
                    continue
                kept_locally.add(member.piece_of(array))
            new = StoredEntry(name, [], array.dtype, array.whole_shape, varies)
            entry = found.setdefault(name, new)
            if array.rows is not None or not entry.pieces:
                entry.pieces.append(member.piece_of(array))
        for blob in member.blobs.values():
            name = f"meshd:blob:{blob.digest}"
            found[name] = StoredEntry(name, [blob], "uint8", (blob.size_bytes,), varies=True)
    return list(found.values())


def _version_for(contents: CheckpointContents) -> int:
    """The oldest that can hold them, so that an older meshd reads what it can."""
    members = contents.members
    if contents.pipes != PipePosition():
        return 5
    if not all(array.in_view for member in members for array in member.arrays):
        return 4
    if any(member.row_sums for member in members):
        return 3
    return 2 if any(member.blobs for member in members) else 1


def write_checkpoint(
    file: BinaryIO, contents: CheckpointContents, chunks_of: Callable[[Piece], Iterable[bytes]]
) -> None:
    contents = replace(contents, members=tuple(replace(it, gaps=()) for it in contents.members))
    body = json.dumps(msgspec.to_builtins(contents))
    checksum = xxhash.xxh3_128_hexdigest(body.encode())
    head = json.dumps({"version": _version_for(contents), "checksum": checksum})
    text = f"{head}\n{body}".encode()
    with zipfile.ZipFile(file, "w") as archive:
        _write_entry(archive, _CONTENTS, "uint8", (len(text),), [text])
        for it in stored_entries(contents.members):
            chunks = chain.from_iterable(map(chunks_of, it.pieces))
            _write_entry(archive, it.name, it.dtype, it.shape, chunks)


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
        with self._open(_CONTENTS) as entry:
            head_text, _, body = entry.read().partition(b"\n")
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

    def chunks(self, stored: StoredEntry) -> Iterator[tuple[Piece, int, bytes]]:
        """Each with its piece and its offset in that. It raises after a piece that is not whole."""
        inline = self._inline.get(stored.pieces[0])
        with io.BytesIO(inline) if inline else self._open(stored.name) as entry:
            for piece in stored.pieces:
                digest = xxhash.xxh3_128()
                for at in range(0, piece.size_bytes, CHUNK_BYTES):
                    digest.update(chunk := entry.read(min(CHUNK_BYTES, piece.size_bytes - at)))
                    yield piece, at, chunk
                if digest.hexdigest() != piece.digest:
                    raise ValueError(f"array {stored.name!r} does not match its checksum")

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        import numpy as np

        with self._archive.open(f"{name}.npy") as entry:
            np.lib.format.read_magic(entry)
            np.lib.format.read_array_header_1_0(entry)
            yield entry
