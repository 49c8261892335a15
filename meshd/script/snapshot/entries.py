"""The entries of a rank's journal of changes to files.

Each is written before its change, which may then fail, or be cut off by a kill. So whoever undoes
one first looks whether it has happened.
"""

import os
from enum import IntEnum
from typing import NamedTuple

SINCE = b".since"  # ends the name of a rank's journal
AT_SNAPSHOT = b".open"  # and of its list of the files that were open for writing at the snapshot
TO_FORGET = b"forget"  # beside the journals: paths of which a rank's knowledge may be out of date
CRASH = b"%d.crash"  # in the run's folder: where a rank was when native code crashed
STORE = b"store"  # in the run's folder: the keys that PyTorch's ranks share


class Change(IntEnum):
    CREATED = 0
    OVERWRITTEN = 1  # `other` is a copy of what it held
    EXTENDED = 2  # from `size` on, all of it is the script's
    APPENDED = 3  # at `size` or later, the script wrote `length` bytes that begin with `other`
    CREATED_TO_APPEND = 4  # others may have appended to it too
    RENAMED = 5  # to `other`. `size` is its inode
    REMOVED = 6  # `other` is a link to it, or a copy
    REMOVED_FOLDER = 7  # `size` is its mode
    IRREVERSIBLE = 8  # `other` says why
    REMOVED_NEW_FOLDER = 9  # only what other ranks had put in it needs it back


class Entry(NamedTuple):
    time_ns: int
    change: int
    path: bytes
    other: bytes = b""
    size: int = 0
    length: int = 0
    checksum: int = 0


def journal_folder(run_folder: bytes, snapshot: int) -> bytes:
    """It has all ranks' journals since that snapshot, and the copies that they name."""
    return os.path.join(run_folder, b"%d" % snapshot)
