"""What happens as a script imports certain libraries. None is imported before the script does
so."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from meshd import native
from meshd.script import mpi_finder
from meshd.script.engine import engine
from meshd.script.rank import Rank
from meshd.script.snapshot import adapters

NOT_A_RANK = (
    "this process was started by the script, and is not one of meshd's ranks; leave the starting "
    "of ranks to `meshd exec -n N`"
)
_C10D = "torch.distributed.distributed_c10d"
_REAL_MPI = re.compile(r"lib(mpi|mpich|mpi_abi|mpi_cray|mpi_ibm)(-[0-9a-f]+)?\.so")

rank: Rank  # for the modules that stand in for a library


def install(this_rank: Rank) -> None:
    global rank
    rank = this_rank
    sys.meta_path.insert(0, _Finder())
    _then_check_for_mpi(ExtensionFileLoader, "create_module")
    for name in _ADAPTERS.keys() & sys.modules.keys():
        _ADAPTERS[name](sys.modules[name])


def _then_check_for_mpi(loader: type, method: str) -> None:
    load = getattr(loader, method)

    def load_and_check(*arguments: Any, **options: Any) -> Any:
        loaded = load(*arguments, **options)
        _check_for_mpi()
        return loaded

    setattr(loader, method, load_and_check)


def _check_for_mpi() -> None:
    for path in native.loaded_libraries():
        if "libmpi" in path and _REAL_MPI.match(os.path.basename(path)):
            if os.environ.get("MESHD_ALLOW_MPI") == "1":
                return
            rank.abort(
                1,
                f"loaded {path}, a real MPI library. Compiled code that uses it cannot reach the "
                "other ranks, and would run as separate serial copies. Run this script with "
                "mpirun or, if nothing calls that library, set MESHD_ALLOW_MPI=1",
            )


class _Call:
    """It is made where it is unpickled."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _adapt_spawning(module: Any) -> None:
    """A spawned child imports the script again, and must not get a real MPI or gloo from that."""
    prepare = module.get_preparation_data
    boot = _Call(module.runpy.run_path, os.path.join(os.path.dirname(__file__), "boot.py"))
    calls = [boot, _Call(become_child, engine.rank, engine.size)]
    module.get_preparation_data = lambda name: prepare(name) | {"meshd": calls}


def become_child(parents_rank: int, size: int) -> None:
    engine.rank, engine.size, engine.refusal = parents_rank, size, NOT_A_RANK
    sys.meta_path.insert(0, _Finder(is_child=True))


def _adapt_torch(name: str) -> Callable[[ModuleType], None]:
    return lambda module: getattr(import_module("meshd.script.distributed.install"), name)(module)


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "ctypes": lambda module: _then_check_for_mpi(module.CDLL, "__init__"),
    "h5py": adapters.adapt_h5py,
    "multiprocessing.spawn": _adapt_spawning,
    "safetensors": adapters.adapt_safetensors,
    "tensorboard.summary.writer.event_file_writer": adapters.adapt_tensorboard,
    "tqdm.std": adapters.adapt_tqdm,
    _C10D: _adapt_torch("adapt_process_groups"),
    "torch.distributed.launcher.api": _adapt_torch("adapt_launcher"),
    "torch._dynamo": _adapt_torch("adapt_compiler"),
    "torch.jit._script": adapters.adapt_torchscript,
    "torch.multiprocessing.spawn": _adapt_torch("adapt_spawn"),
    "torch.serialization": adapters.adapt_torch_save,
}


class _Finder:
    def __init__(self, *, is_child: bool = False) -> None:
        self._names = {"mpi4py", *([_C10D] if is_child else _ADAPTERS)}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "mpi4py.MPI":  # the others are not asked: mpi4py's own would load a real MPI
            return mpi_finder.spec_of_module()
        if name not in self._names:
            return None
        finders = (it for it in sys.meta_path if it is not self and hasattr(it, "find_spec"))
        spec = next(filter(None, (it.find_spec(name, path, target) for it in finders)), None)
        if name == "mpi4py":
            return spec or mpi_finder.spec_of_package()
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _AdaptingLoader(spec.loader.name, spec.loader.path)
        return spec


class _AdaptingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _ADAPTERS[module.__name__](module)
