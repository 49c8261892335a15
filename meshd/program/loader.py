"""Importing a program's code. Only workers run it."""

import inspect
import sys
import warnings
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from meshd.errors import InputError
from meshd.program.base import Program
from meshd.program.image import KIT_FOLDER, KIT_MODULE

_libraries: set[str] = set()  # the modules that are known to be no image's


def take_modules(image: str) -> dict[str, ModuleType]:
    """Remove the image's modules from `sys.modules`, and return them."""
    taken = {}
    for name in sorted(sys.modules.keys() - _libraries):
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(f"{image}/"):
            taken[name] = sys.modules.pop(name)
        else:
            _libraries.add(name)
    return taken


@lru_cache(maxsize=8)
def _compile(file: str, source: bytes) -> CodeType:
    return compile(source, file, "exec", dont_inherit=True)


def compile_ahead(image: Path) -> None:
    """For a fork server. This runs nothing, and leaves errors and warnings to the workers."""
    with suppress(Exception), warnings.catch_warnings(action="error"):
        _compile(str(file := image / "program.py"), file.read_bytes())


def _import_package(name: str, file: Path) -> ModuleType:
    """As a package, so that `from .sibling import ...` works too."""
    spec = spec_from_file_location(name, file, submodule_search_locations=[str(file.parent)])
    if spec is None or spec.loader is None:
        raise InputError(f"{file} cannot be imported")
    module = sys.modules[name] = module_from_spec(spec)
    _libraries.discard(name)
    exec(_compile(str(file), file.read_bytes()), vars(module))
    return module


def load_class(image: str, source: str, *, sanitize: bool = False) -> type[Program]:
    """The one subclass of `Program` in the image's `program.py`. Errors name `source`."""
    if not Path(image, "program.py").exists():
        from meshd.program.compiled import load_compiled

        return load_compiled(image, source, sanitize)
    shown = Path(source, "program.py")
    if image not in sys.path:
        sys.path.insert(0, image)
    try:
        if (kit := Path(image, KIT_FOLDER, "__init__.py")).exists():
            vars(import_module("meshd.programs"))["kit"] = _import_package(KIT_MODULE, kit)
        module = _import_package("program", Path(image, "program.py"))
    except SyntaxError as error:
        file = (error.filename or str(shown)).replace(image, source)
        raise InputError(f"{file}, line {error.lineno}: SyntaxError: {error.msg}") from None

    classes = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Program) and value is not Program
    }
    # A base class that the program imports or shares does not count.
    leaves = [cls for cls in classes if not any(cls in other.__mro__[1:] for other in classes)]
    if len(leaves) != 1:
        found = ", ".join(sorted(cls.__name__ for cls in leaves)) or "none"
        raise InputError(f"{shown} must define one subclass of meshd.Program, and has {found}")

    (cls,) = leaves
    if hasattr(cls, "step") and not inspect.iscoroutinefunction(cls.step):
        raise InputError(f"{shown}: write `async def step(self)`, so that it can await collectives")
    if inspect.iscoroutinefunction(getattr(cls, "task", None)):
        raise InputError(f"{shown}: `task` cannot be async; collectives belong in `step`")
    return cls
