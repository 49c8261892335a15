"""What follows `meshd exec`'s options, in the forms that people give to mpirun and torchrun."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from meshd.errors import InputError

_PYTHON = re.compile(r"python[0-9.]*")
_LAUNCHERS = "mpirun", "mpiexec", "torchrun"
_FLAGS = re.compile(r"-[bBdEIOPqRsSuv]+|-[WX].+")


def split_launch_line(words: Sequence[str], *, is_module: bool) -> tuple[list[str], list[str]]:
    """The interpreter with its flags, and then the script or `-m MODULE` with its arguments."""
    rest, interpreter = ["-m"] * is_module + list(words), [sys.executable]
    if rest and os.path.basename(rest[0]) in _LAUNCHERS:
        raise InputError(f"`meshd exec` takes the place of {rest[0]}, so leave that word out")
    if rest and _PYTHON.fullmatch(os.path.basename(rest[0])):
        interpreter = [_interpreter_named(rest.pop(0))]
    while rest and (_FLAGS.fullmatch(rest[0]) or rest[0] in ("-W", "-X")):
        count = 2 if rest[0] in ("-W", "-X") else 1
        interpreter, rest = interpreter + rest[:count], rest[count:]
    if rest and rest[0].startswith("-m") and rest[0] != "-m":
        rest[:1] = "-m", rest[0][2:]
    if rest[:2] in (["-m", "mpi4py"], ["-m", "mpi4py.run"]):  # any failure ends all ranks anyway
        del rest[:2]
    if any(a == ":" and b in ("-n", "-np") for a, b in pairwise(rest)):
        raise InputError("all ranks run one script, so there is no `:`; let it choose by its rank")
    if rest in ([], ["-m"]):
        raise InputError("exec needs a script, or -m and a module; see `meshd exec --help`")
    if rest[0] == "-m":
        return interpreter, rest
    if rest[0].startswith("-"):
        raise InputError(f"exec does not know Python's {rest[0]}; give it a script, or -m MODULE")
    return interpreter, [_find_script(rest[0]), *rest[1:]]


def _interpreter_named(name: str) -> str:
    """A bare `python3` that leads to no environment at all means the one that has meshd."""
    found = shutil.which(name)
    if os.sep in name or re.search(r"3\.\d", name):
        if not found:
            raise InputError(f"there is no interpreter {name}")
        return os.path.abspath(found)
    prefix = Path(found or sys.executable).absolute().parent.parent
    is_environment = (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists()
    return os.path.abspath(found) if found and is_environment else sys.executable


def _find_script(name: str) -> str:
    """A command such as `pytest` is a Python script too."""
    path = name if os.path.lexists(name) else shutil.which(name) or name
    try:
        with open(path, "rb") as file:
            start = file.readline(200)
    except IsADirectoryError:
        return path
    except OSError as error:
        raise InputError(f"cannot open the script {name}: {error.strerror}") from None
    if start.startswith(b"\x7fELF") or re.match(rb"#!.*\b(ba|z|da)?sh\b", start):
        raise InputError(f"{name} is not a Python script, and exec runs only those")
    return path
