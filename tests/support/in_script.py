"""For a test's script: kills, and marks that no recovery takes back, since libc makes them."""

import ctypes
import os
import signal
from pathlib import Path

from meshd.script.snapshot.changes import journal

_libc = ctypes.CDLL(None)
RANK = int(os.environ["RANK"])


def first_time(name):
    return _libc.mkdir(f"{os.environ['MARKS']}/{name}-{RANK}".encode(), 0o700) == 0


def die_once(name="died", rank=0, by=signal.SIGKILL):
    if rank == RANK and first_time(name):
        os.kill(os.getpid(), by)


def note(text):
    """Unlike `print`, this shows what a recovery does again."""
    fd = _libc.open(f"{os.environ['MARKS']}/notes".encode(), os.O_WRONLY | os.O_APPEND)
    os.write(fd, f"{text}\n".encode())
    os.close(fd)


def snapshot(barrier):
    """Every rank calls this. It returns once a new snapshot is kept, from which all then wake."""
    before = journal._folder
    while barrier(journal._folder == before):
        pass


def wakings():
    """How many processes have called this for this rank since a snapshot, after the first."""
    if os.path.basename(journal._folder) != b"0":
        first_time(f"process{os.getpid()}")
    return len(list(Path(os.environ["MARKS"]).glob(f"process*-{RANK}"))[1:])
