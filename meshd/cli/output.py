"""Writing to stdout and stderr, whatever has become of their readers."""

import errno
import os
import select
import sys
from typing import TextIO

from meshd.text import printable

lost_output: list[OSError] = []  # why stdout could not be written, though somebody wanted it
reader_has_gone: list[OSError] = []  # every error from writing to it, even a closed pipe


def say(text: str, stream: TextIO, end: str = "\n") -> None:
    """A reader that has gone, a closed terminal or a full disk is no reason to stop working."""
    try:
        print(printable(text), file=stream, end=end, flush=True)
    except OSError as error:
        silence(stream.fileno())
        if stream is sys.stdout:
            reader_has_gone.append(error)
            if error.errno not in (errno.EPIPE, errno.EIO):
                lost_output.append(error)


def write_all(fd: int, data: bytes, *, is_stdout: bool) -> None:
    """It waits for a slow reader. One that has gone is no reason to stop working."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError as error:
            silence(fd)
            if is_stdout and error.errno not in (errno.EPIPE, errno.EIO):
                lost_output.append(error)


def silence(fd: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), fd)


def complain(text: str) -> None:
    say(f"meshd: {text}", sys.stderr)
