"""Where the daemon's socket is."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meshd.errors import Code, Error, InputError

_MAX_ADDRESS_BYTES = 107
_MAX_NAME_BYTES = 80

SocketPath = str | os.PathLike[str] | None


def socket_path(given: SocketPath = None) -> Path:
    """`given`, else $MESHD_SOCKET, else a socket in a folder that is this user's alone."""
    if chosen := given or os.environ.get("MESHD_SOCKET"):
        return Path(chosen).absolute()
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        folder = Path(runtime, "meshd")
    else:
        folder = Path(os.environ.get("TMPDIR") or "/tmp", f"meshd-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise Error(f"cannot use {folder}: {error.strerror}; give --socket") from None
    if found.st_uid != os.getuid() or found.st_mode & 0o077 or not stat.S_ISDIR(found.st_mode):
        raise Error(f"{folder} is not private to you; remove it, or give --socket")
    return folder / "meshd.sock"


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """An address for bind or connect, which take 107 bytes, however deep the folder is."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    if len(os.fsencode(path.name)) > _MAX_NAME_BYTES:
        raise InputError(
            f"{path} is too long for a socket; shorten its name to {_MAX_NAME_BYTES} bytes"
        )
    fd = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{path.name}"
    finally:
        os.close(fd)


def unreachable(path: Path, error: OSError) -> Error:
    return Error(
        f"no daemon answers at {path} ({error.strerror or error}); start one with `meshd serve`",
        Code.UNREACHABLE,
    )
