"""The order in which hosts undo a script's changes to files, which they may share.

Each host undoes its own, newest first, and only one works at a time. Their clocks decide whose turn
it is. Clocks differ by more than a message takes, so what the changes themselves show comes first:
the order of appends to one file, and that a file or folder was made before it was used.
"""

import heapq
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from meshd.daemon.scripts.undo import Dated
from meshd.script.snapshot.entries import Change

_CREATIONS = Change.CREATED, Change.CREATED_TO_APPEND
_Place = tuple[int, int]  # a host, and an index in its list


def turns(lists: Sequence[Sequence[Dated]]) -> Iterator[tuple[int, int]]:
    """Each list is newest first. Yields a host, and how many more of its changes it undoes."""
    times = [[it.time_ns for it in changes] for changes in lists]
    by_path: dict[bytes, list[_Place]] = defaultdict(list)
    for host, changes in enumerate(lists):
        for index, it in enumerate(changes):
            if it.time_ns:  # a file that was open at the snapshot has none, and comes last
                by_path[it.path].append((host, index))
    for places in by_path.values():
        _order_appends(lists, places, times)
    _put_creations_first(lists, by_path, times)
    keyed = ([(-time_ns, host) for time_ns in its] for host, its in enumerate(times))
    for host, run in groupby(host for _, host in heapq.merge(*keyed)):
        yield host, len(list(run))


def _order_appends(
    lists: Sequence[Sequence[Dated]], places: list[_Place], times: list[list[int]]
) -> None:
    """The file only grew, so its size at each append says which came first."""
    appends = [(host, at) for host, at in places if lists[host][at].change not in _CREATIONS]
    if any(lists[host][at].change != Change.APPENDED for host, at in appends):
        return
    appends.sort(key=lambda place: (lists[place[0]][place[1]].size, -place[1]))
    for (host, at), time_ns in zip(appends, sorted(times[h][i] for h, i in appends), strict=True):
        times[host][at] = time_ns


def _put_creations_first(
    lists: Sequence[Sequence[Dated]], by_path: dict[bytes, list[_Place]], times: list[list[int]]
) -> None:
    first_use_ns: dict[bytes, int] = {}  # of a path, or of anything below it
    for path in sorted(by_path, key=len, reverse=True):
        places = by_path[path]
        first_ns = min(times[host][at] for host, at in places)
        first_ns = min(first_ns, first_use_ns.get(path, first_ns)) - 1
        changes = {lists[host][at].change for host, at in places}
        oldest = dict(places)  # of each host
        # Otherwise one host may have removed it, and another have made it again.
        if changes <= {*_CREATIONS, Change.APPENDED} or len(oldest) == 1:
            for host, at in oldest.items():
                if lists[host][at].change in _CREATIONS:
                    times[host][at] = first_ns
        folder = os.path.dirname(path)
        first_use_ns[folder] = min(first_ns, first_use_ns.get(folder, first_ns))
        while (above := os.path.dirname(folder)) != folder and folder not in by_path:
            first_use_ns[folder := above] = min(first_ns, first_use_ns.get(above, first_ns))
