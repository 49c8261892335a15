"""Ranks that change the same few files in turns. Undoing their journals must restore every file."""

import os
import random
from contextlib import suppress
from functools import partial

import pytest
import trio

from meshd.daemon.scripts.undo import Undo
from meshd.daemon.storage.disk import Disk
from meshd.script.snapshot.changes import Journal, _Open

NAMES = "a", "b", "c", "a/a", "a/b", "b/a", "b/b"


class Rank:
    """It tells its journal what Python's audit events would."""

    def __init__(self, run_folder, rank):
        self.journal = Journal()
        self.journal.begin(os.fsencode(run_folder), 0, rank)
        self.events = self.journal.handlers()

    def write(self, path, _):
        self.events["open"](path, "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        path.write_text("written")

    def append(self, path, _):
        def audited(name, flags):
            self.events["open"](name, "a", flags)
            return os.open(name, flags)

        with _Open(self.journal)(path, "a", opener=audited) as file:
            file.write("appended")

    def make_folder(self, path, _):
        self.events["os.mkdir"](path, 0o777, -1)
        path.mkdir()

    def remove(self, path, _):
        if path.is_dir():
            for inner in sorted(path.iterdir()):
                self.remove(inner, _)
            self.events["os.rmdir"](path, -1)
            path.rmdir()
        else:
            self.events["os.remove"](path, -1)
            path.unlink()

    def rename(self, path, other):
        self.events["os.rename"](path, other, -1, -1)
        path.rename(other)

    def link(self, path, other):
        self.events["os.link"](path, other, -1, -1)
        other.hardlink_to(path)


CHANGES = Rank.write, Rank.append, Rank.make_folder, Rank.remove, Rank.rename, Rank.link


def contents(folder):
    return {it: it.is_dir() or it.read_text() for it in folder.rglob("*")}


def check_that_it_is_undone(folder, turns):
    files, run = folder / "files", folder / "run"
    (files / "a").mkdir(parents=True)
    for name in "a/a", "c":
        (files / name).write_text(f"the old {name}")
    before, ranks = contents(files), [Rank(run, 0), Rank(run, 1)]
    for rank, change, name, other in turns:
        with suppress(OSError):  # a script may try what cannot be done
            change(ranks[rank], files / name, files / other)
    for rank in ranks:
        os.close(rank.journal.fd)
    undo = Undo()
    undo.aside = folder / "aside"
    trio.run(partial(undo.run, run / "0", Disk(), None))
    undo.return_strangers(at_the_end=True)
    assert contents(files) == before, turns


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_by_two_ranks_are_undone(tmp_path, seed):
    pick = random.Random(seed).choice
    for case in range(50):
        turns = [(pick([0, 1]), pick(CHANGES), pick(NAMES), pick(NAMES)) for _ in range(60)]
        check_that_it_is_undone(tmp_path / str(case), turns)
