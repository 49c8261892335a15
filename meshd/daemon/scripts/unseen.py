"""Files that have changed since a snapshot, and that no rank's journal mentions.

Compiled code or a child process may have written them, and a recovery cannot take that back. But so
may the user's editor, which is why they only lead to a warning.
"""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from glob import iglob
from itertools import islice
from pathlib import Path

from meshd.daemon.scripts.undo import ASIDE_PREFIX, paths_noted_in
from meshd.program import scratch

_MAX_LOOKED_AT = 10_000
_MAX_NAMED = 3
_PASSED_OVER = b".", b"__pycache__", scratch.PREFIX.encode(), ASIDE_PREFIX.encode()


class UnseenChanges:
    def __init__(self) -> None:
        self._since_ns = 0
        self._named: set[bytes] = set()

    @property
    def is_counting(self) -> bool:
        return self._since_ns > 0

    def count_from_now(self) -> None:
        self._since_ns = time.time_ns()

    def warning(self, folder: bytes, journals: Path) -> str | None:
        """Of the files under `folder`, each only once. No rank may be running."""
        folder, changed = os.path.realpath(folder), set[bytes]()
        since_ns, self._since_ns = self._since_ns, 0  # undoing changes files too
        for entry in islice(_entries_under(folder, paths_noted_in(journals)), _MAX_LOOKED_AT):
            with suppress(OSError):
                if entry.is_file(follow_symlinks=False) and entry.stat().st_mtime_ns > since_ns:
                    changed.add(entry.path)
        if changed := changed - self._named:
            changed -= set(_open_files())  # such as the log of a `tee`, or another job's results
        self._named |= changed
        return _warning(sorted(os.path.relpath(it, folder) for it in changed)) if changed else None


def _warning(paths: list[bytes]) -> str:
    names = [path.decode(errors="replace") for path in paths]
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return (
        f"warning: the recovery cannot take back the changes to {', '.join(names[:_MAX_NAMED])}"
        f"{more}. If the script made them, through compiled code or a child process, and appends "
        "to those files or reads them back, its result may now differ"
    )


def _entries_under(top: bytes, noted: Collection[bytes]) -> Iterator[os.DirEntry[bytes]]:
    """The nearest first, without what is hidden, Python's own or meshd's."""
    folders = [top]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.path not in noted and not entry.name.startswith(_PASSED_OVER):
                    folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
                    yield entry


def _open_files() -> Iterator[bytes]:
    for descriptor in iglob(b"/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            yield os.readlink(descriptor)
