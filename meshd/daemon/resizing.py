"""A commit for a group of another size: rank 0's for everybody, with split arrays dealt anew."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from meshd.core.commits import Commit
from meshd.daemon.commit_store import CommitStore, Draft, Pin, pieces_of
from meshd.mailbox.region import read_chunks
from meshd.mailbox.view import Array, arrays_at_size, block_of
from meshd.worker.snapshot import Piece, Snapshot

Offload = Callable[[Callable[[], Any]], Awaitable[Any]]


async def at_size(commit: Commit, size: int, kept: Pin, offload: Offload) -> Commit:
    """`kept` has the commit's pieces, and will have those of the one returned instead."""
    first = commit.snapshots[0]
    if size == len(commit.snapshots):
        return commit
    if not first.row_sums:
        return Commit(commit.tasks, (first,) * size, commit.pipes)

    draft, snapshots = Draft(kept.store), []
    try:
        with Pin(kept.store) as room:
            split_bytes = sum(it.whole_bytes for it in first.arrays if it.rows is not None)
            room.reserve(sum(piece.size_bytes for piece in kept.pieces) + split_bytes)
            for rank in range(size):
                snapshots.append(await _snapshot_for(commit, size, rank, draft, offload))
        draft.publish(kept, pieces_of(snapshots))
    finally:
        draft.discard()
    return Commit(commit.tasks, tuple(snapshots), commit.pipes)


async def _snapshot_for(
    commit: Commit, size: int, rank: int, draft: Draft, offload: Offload
) -> Snapshot:
    first = commit.snapshots[0]
    arrays, digests = arrays_at_size(first.arrays, size, rank), dict(first.digests)
    split = [array for array in arrays if array.rows is not None]
    for array in split:
        start = block_of(array.whole_shape[0], size, rank).start * array.row_bytes
        chunks = partial(_chunks_of_whole, commit, draft.store, array, start)
        piece = await offload(partial(Piece.of_chunks, chunks()))
        digests[array.name] = piece.digest
        if draft.allot(piece) is not None:
            await offload(partial(draft.write_chunks, piece, chunks()))
    # Only their total counts, and a member works its own out afresh, so rank 0 can have it all.
    row_sums = {it.name: (0, 0) if rank else commit.sum_of_rows(it.name) for it in split}
    return replace(
        first,
        view_bytes=max(array.end for array in arrays),
        arrays=arrays,
        digests=digests,
        gaps=tuple((at, gap) for at, gap in first.gaps if at + gap.size_bytes <= split[0].offset),
        row_sums=row_sums,
    )


def _chunks_of_whole(
    commit: Commit, store: CommitStore, block: Array, start: int
) -> Iterator[bytes]:
    """The bytes of a new block, which begins `start` bytes into the whole array."""
    end, old_start = start + block.size_bytes, 0
    for piece in commit.blocks(block.name):
        at, stop = max(start, old_start), min(end, old_start + piece.size_bytes)
        yield from read_chunks(store.fd, store.offset_of(piece) + at - old_start, stop - at)
        old_start += piece.size_bytes
