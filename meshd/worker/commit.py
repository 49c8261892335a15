"""A member's side of the commit store: writing what has changed, and reading a commit back."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from meshd import limits
from meshd.errors import InputError, Reshaped
from meshd.mailbox.region import read_bytes, read_into, write_from
from meshd.program.context import MemberState
from meshd.program.keeper import SavedState
from meshd.worker.channel import close_all
from meshd.worker.messages import Offer, Room
from meshd.worker.snapshot import Piece, Snapshot

_INLINE_BYTES = 4 << 10  # up to here, sending the bytes costs less than asking where they go

Contents = dict[Piece, memoryview]


def restore(state: MemberState, saved: Snapshot, store_fd: int, offsets: dict[str, int]) -> None:
    """Fill the view. The arrays outside it are read when the program's keeper asks for them."""
    view, arrays = memoryview(state.view), {array.name: array for array in saved.arrays}

    def read(name: str) -> NDArray[Any]:
        memory = np.empty(arrays[name].size_bytes, np.uint8)
        read_into(store_fd, memory.data, offsets[saved.digests[name]])
        return memory.view(arrays[name].dtype).reshape(arrays[name].shape)

    for start, piece in saved.view_pieces():
        if start < saved.view_bytes:
            read_into(store_fd, view[start : start + piece.size_bytes], offsets[piece.digest])
    for name, piece in saved.blobs.items():
        state.blobs[name] = read_bytes(store_fd, offsets[piece.digest], piece.size_bytes)
    state.finished, state.reads_steps = saved.finished, saved.reads_steps
    state.may_be_infinite = saved.may_be_infinite
    state.saved = SavedState(arrays, dict(state.blobs), read)


def fit_view(state: MemberState, saved: Snapshot, taken: set[str]) -> None:
    """Check that the constructor has declared the saved arrays, apart from those that its keeper
    has `taken`. If some of those used to be in the view, the others move up."""
    declared, old = state.layout.arrays, [it for it in saved.arrays if it.name not in taken]
    if moved := any(array.in_view for array in saved.arrays if array.name in taken):
        old = [replace(it, offset=declared.get(it.name, it).offset) for it in old]
    if changed := set(old) ^ set(declared.values()):
        raise Reshaped(
            f"array {min(array.name for array in changed)!r} is not declared as it was at step "
            f"{saved.step}; __init__ must declare the same arrays at every launch"
        )
    if moved and state.saved:
        first = min(array.offset for array in saved.arrays if array.name in taken)
        np.frombuffer(state.view, np.uint8, saved.view_bytes)[first:] = 0
        for array in old:
            state.bind(array)[...] = state.saved.read(array.name)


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
        fixed = [piece for piece in changed if piece not in snapshot.varying_pieces]
        varying = [piece for piece in changed if piece in snapshot.varying_pieces]
        room, fds = self._ask(Offer(fixed, varying))
        try:
            for piece, data in changed.items():
                if piece.digest in room.offsets:
                    write_from(fds[0], data, room.offsets[piece.digest])
        except OSError as error:
            raise InputError(f"cannot write to the commit store: {limits.explain(error)}") from None
        finally:
            close_all(fds)
        return []
