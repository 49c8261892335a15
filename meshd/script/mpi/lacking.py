"""The parts of MPI that meshd lacks. Each says so by its name."""

from collections.abc import Callable
from typing import Any, NoReturn

from meshd.script.mpi.handles import Handle, State

_WHY = {
    "Win": "one-sided communication",
    "File": "parallel I/O",
    "Session": "sessions",
}


def lacks(name: str, what: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError(f"MPI.{name}: meshd does not offer {what}")

    return refuse


def add_lacking(cls: type, what: str, names: str) -> None:
    for name in names.split():
        setattr(cls, name, staticmethod(lacks(f"{cls.__name__}.{name}", what)))


class _LackingType(type):
    def __getattr__(cls, name: str) -> Any:
        if name[0].isupper():
            return lacks(f"{cls.__name__}.{name}", _WHY[cls.__name__])
        raise AttributeError(name)


class _LackingHandle(Handle[State], metaclass=_LackingType):
    def __getattr__(self, name: str) -> Any:
        return _LackingType.__getattr__(type(self), name)


class Win(_LackingHandle):
    _error = "WIN"


class File(_LackingHandle):
    _error = "FILE"


class Session(_LackingHandle):
    _error = "SESSION"


for _kind in (Win, File, Session):
    _kind._define_null(f"{_kind._error}_NULL", State())

FUNCTIONS = {
    name: lacks(name, "connections between separate programs")
    for name in ("Open_port", "Close_port", "Publish_name", "Unpublish_name", "Lookup_name")
} | {"Register_datarep": lacks("Register_datarep", _WHY["File"])}
