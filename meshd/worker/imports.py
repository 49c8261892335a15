"""Which of a program's imports are libraries, which a fork server may import ahead of it.

A library is part of Python, of meshd, or of an installed package. Anything else is the user's
code, and is only ever imported by a worker.
"""

import ast
import os
import site
import sys
import sysconfig
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from meshd.worker.messages import Imported, LibraryImport

_MESHD = Path(__file__).parent.parent
_LIBRARY_FOLDERS = tuple(
    f"{folder}/"
    for folder in (
        _MESHD,
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)
_SHIPPED_PROGRAMS = "meshd.programs"  # an image brings its own copy of their kit


def _file_of(name: str) -> str | None:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def is_library(name: str) -> bool:
    """Of a module that has been imported."""
    return (_file_of(name) or "").startswith(_LIBRARY_FOLDERS)


class ImportLog:
    """Notes each import as it begins. It is a finder on `sys.meta_path` that finds nothing."""

    def __init__(self) -> None:
        self.pending: list[LibraryImport] = []
        self._environment = dict(os.environ)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """A library may read a variable as it is imported, so the environment is noted too.
        An import is left out if that environment is not text that a message can carry."""
        before, now = self._environment, dict(os.environ)
        changes = {key: now.get(key) for key, _ in before.items() ^ now.items()}
        if all(map(str.isprintable, (name, *changes, *filter(None, changes.values())))):
            self.pending.append(LibraryImport(name, changes))

    def take(self) -> Imported:
        noted, self.pending = [one for one in self.pending if _file_of(one.module)], []
        noted = [one for one in noted if not one.module.startswith(_SHIPPED_PROGRAMS)]
        return Imported(
            libraries=[one for one in noted if is_library(one.module)],
            own=[one.module for one in noted if not is_library(one.module)],
        )


def leading_imports(image: Path) -> Imported:
    """The libraries that `program.py` imports before it does anything else."""
    found = Imported([], [])
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # a worker will report it
        found.own.extend(path.stem for path in image.iterdir())
        for statement in ast.parse((image / "program.py").read_bytes()).body:
            match statement:
                case ast.Expr(ast.Constant()):
                    names = []
                case ast.Import(aliases):
                    names = [alias.name for alias in aliases]
                case ast.ImportFrom(str(name), level=0):
                    names = [name]
                case _:
                    break
            if not all(_would_be_library(name, found.own) for name in names):
                break
            found.libraries.extend(map(LibraryImport, names))
    return found


def _would_be_library(name: str, own: list[str]) -> bool:
    package = name.partition(".")[0]
    if package in own or name.startswith(_SHIPPED_PROGRAMS):
        return False
    if package in sys.stdlib_module_names:
        return True
    spec = find_spec(package)
    return spec is not None and (spec.origin or "").startswith(_LIBRARY_FOLDERS)
