from meshd.cluster.ranks.undo_order import turns
from meshd.daemon.scripts.undo import Dated
from meshd.script.snapshot.entries import Change


def in_order(*lists):
    """Each list is oldest first, and so is the result."""
    waiting = [list(changes) for changes in lists]
    given = turns([changes[::-1] for changes in lists])
    return [waiting[host].pop() for host, count in given for _ in range(count)][::-1]


def test_clocks_order_the_changes_and_files_that_were_open_come_first():
    old, *new = (Dated(time_ns, Change.OVERWRITTEN, b"/a", 0) for time_ns in (0, 10, 20, 30))
    assert in_order([new[0], new[2]], [old, new[1]]) == [old, *new]


def test_a_clock_that_is_behind_reorders_neither_appends_nor_a_folder_and_its_contents():
    made = Dated(1000, Change.CREATED, b"/out", 0)
    opened = Dated(1, Change.CREATED_TO_APPEND, b"/out/deep/log", 0)
    times = 2, 1003, 4, 1005
    appends = [Dated(it, Change.APPENDED, opened.path, size) for size, it in enumerate(times)]
    assert in_order([made, *appends[1::2]], [opened, *appends[::2]]) == [made, opened, *appends]


def test_only_the_first_making_of_a_folder_is_put_before_its_contents():
    made, again = (Dated(time_ns, Change.CREATED, b"/out", 0) for time_ns in (1000, 3000))
    removed = Dated(2000, Change.REMOVED_NEW_FOLDER, b"/out", 0)
    first, second = (Dated(time_ns, Change.CREATED, b"/out/part", 0) for time_ns in (1, 4000))
    expected = [made, first, removed, again, second]
    assert in_order([made, removed, again], [first, second]) == expected
