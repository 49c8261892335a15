"""A member's side of the commit store: writing what has changed, and reading a commit back."""

from collections.abc import Callable

from meshd import limits
from meshd.errors import InputError
from meshd.mailbox.region import read_bytes, read_into, write_from
from meshd.program.context import MemberState
from meshd.worker.channel import close_all
from meshd.worker.messages import Offer, Room
from meshd.worker.snapshot import Piece, Snapshot

_INLINE_BYTES = 4 << 10  # up to here, sending the bytes costs less than asking where they go

Contents = dict[Piece, memoryview]


def restore(state: MemberState, saved: Snapshot, store_fd: int, offsets: dict[str, int]) -> None:
    view = memoryview(state.view)
    for start, piece in saved.view_pieces():
        read_into(store_fd, view[start : start + piece.size_bytes], offsets[piece.digest])
    for name, piece in saved.blobs.items():
        state.blobs[name] = read_bytes(store_fd, offsets[piece.digest], piece.size_bytes)
    state.finished, state.reads_steps = saved.finished, saved.reads_steps


class CommitWriter:
    """The store still holds this member's previous commit whenever it is asked for the next."""

    def __init__(self, saved: Snapshot | None, ask: Callable[[Offer], tuple[Room, list[int]]]):
        self._stored = set(saved.pieces if saved else ())
        self._ask = ask

    def write(self, snapshot: Snapshot, contents: Contents) -> list[bytes]:
        """Returns the pieces that are to travel in the `Committed` message instead."""
        changed = {piece: data for piece, data in contents.items() if piece not in self._stored}
        self._stored = set(contents)
        if sum(piece.size_bytes for piece in changed) <= _INLINE_BYTES:
            return list(map(bytes, changed.values()))
        blobs = [piece for piece in changed if piece in snapshot.blobs.values()]
        room, fds = self._ask(Offer([piece for piece in changed if piece not in blobs], blobs))
        try:
            for piece, data in changed.items():
                if piece.digest in room.offsets:
                    write_from(fds[0], data, room.offsets[piece.digest])
        except OSError as error:
            raise InputError(f"cannot write to the commit store: {limits.explain(error)}") from None
        finally:
            close_all(fds)
        return []
