"""How `from mpi4py import MPI` finds our module, whether or not mpi4py is installed."""

from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any


class _Filler:
    """A loader."""

    def __init__(self, fill: Callable[[], dict[str, Any]]) -> None:
        self._fill = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._fill())


class _Options(SimpleNamespace):
    """`mpi4py.rc`, which is set by attribute or by a call."""

    def __call__(self, **options: object) -> None:
        vars(self).update(options)


def _package() -> dict[str, Any]:
    return {"__version__": "4.1.2", "rc": _Options(initialize=True), "get_config": dict}


def _module() -> dict[str, Any]:
    return dict(import_module("meshd.script.mpi.module").start())


def spec_of_package() -> ModuleSpec:
    """For where mpi4py is not installed."""
    return ModuleSpec("mpi4py", _Filler(_package), is_package=True)  # type: ignore[arg-type]


def spec_of_module() -> ModuleSpec:
    return ModuleSpec("mpi4py.MPI", _Filler(_module))  # type: ignore[arg-type]
