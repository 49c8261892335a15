"""State that stays in a library's own memory, and is copied only for a commit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from meshd.mailbox.view import Array


class KeptArray(NamedTuple):
    values: NDArray[Any]  # contiguous, and valid until the program runs again
    local: bool


class KeptState(NamedTuple):
    arrays: dict[str, KeptArray]
    blobs: dict[str, bytes]


@dataclass(frozen=True)
class SavedState:
    """A member's part of the commit that it starts from."""

    arrays: Mapping[str, Array]
    blobs: Mapping[str, bytes]
    read: Callable[[str], NDArray[Any]]  # a copy of the array with that name


class Keeper(Protocol):
    def start(self, saved: SavedState | None) -> set[str]:
        """Runs once the program is constructed. Returns the names of the saved arrays that it has
        taken, which the view therefore need not have."""

    def capture(self) -> KeptState:
        """Runs for each commit, and changes nothing that the program can see."""
