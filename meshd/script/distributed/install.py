"""What is replaced in PyTorch, as its modules are imported. Much of it is private there."""

import os
import sys
from collections.abc import Iterator
from functools import cache, wraps
from typing import Any

from meshd.script import libraries
from meshd.script.engine import engine
from meshd.script.places import warn_once
from meshd.script.snapshot.entries import STORE

TESTED_VERSION = "2.13"
BACKEND = "meshd"


def adapt_process_groups(c10d: Any) -> None:
    make_group = c10d._new_process_group_helper

    @wraps(make_group)
    def make_ours(
        size: int, rank: int, ranks: list[int], backend: Any, *more: Any, **options: Any
    ) -> tuple[Any, Any]:
        if backend == "fake":
            return make_group(size, rank, ranks, backend, *more, **options)  # type: ignore[no-any-return]
        _check(backend)
        if BACKEND not in c10d.Backend.backend_list:
            c10d.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu"])
        if backend == "mpi" and not ranks:
            size, rank, more = engine.size, engine.rank, (_store(), *more[1:])
        group, store = make_group(size, rank, ranks, c10d.Backend(BACKEND), *more, **options)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = backend if backend == "mpi" else "gloo", store
            c10d._world.pg_backend_config[group] = "cpu:gloo"
        return group, store

    c10d._new_process_group_helper = make_ours
    c10d.rendezvous = _rendezvous
    c10d._set_pg_timeout = lambda *arguments, **options: None  # our groups have none


def _check_that_this_is_a_rank() -> None:
    if engine.refusal:
        raise RuntimeError(engine.refusal)


def _check(backend: str) -> None:
    _check_that_this_is_a_rank()
    if "gloo" not in backend and backend not in ("undefined", "mpi"):
        raise RuntimeError(
            f"meshd runs on CPUs, so it has no {str(backend)!r}; pass backend='gloo', or none"
        )
    if not (version := sys.modules["torch"].__version__).startswith(f"{TESTED_VERSION}."):
        warn_once(f"meshd is tested with PyTorch {TESTED_VERSION}, not {version}")


def _create(given: Any, options: object) -> Any:
    from meshd.script.distributed.process_group import ProcessGroup

    if "torch._dynamo" in sys.modules:
        adapt_compiler(sys.modules["torch._dynamo"])
    return ProcessGroup(
        given.store, given.group_rank, given.group_size, given.global_ranks_in_group, given.group_id
    )


@cache
def _store() -> Any:
    """A file, since a TCPStore has a thread and sockets, which no snapshot could carry."""
    if libraries.rank.assignment.wiring:
        from meshd.script.distributed.no_store import NoStore

        return NoStore()
    path = os.path.join(libraries.rank.assignment.folder, STORE)
    return sys.modules["torch"].distributed.FileStore(os.fsdecode(path), -1)


_meetings = 0


def _rendezvous(url: str, rank: int = -1, size: int = -1, **options: object) -> Iterator[Any]:
    """Whatever address the script names, the ranks have met already."""
    global _meetings
    _check_that_this_is_a_rank()
    _meetings += 1
    store = sys.modules["torch"].distributed.PrefixStore(str(_meetings), _store())
    yield store, engine.rank if rank < 0 else rank, engine.size if size < 0 else size


@cache
def _hide_from_compiler(dynamo: Any, cls: type) -> None:
    for name, method in list(vars(cls).items()):
        if callable(method) and not name.startswith("__"):
            setattr(cls, name, dynamo.disable(method))


def adapt_compiler(dynamo: Any) -> None:
    """It would trace into our methods. Importing it ourselves would cost every script a second."""
    if module := sys.modules.get("meshd.script.distributed.process_group"):
        for cls in (module.ProcessGroup, module.Work):
            _hide_from_compiler(dynamo, cls)


def adapt_spawn(spawn: Any) -> None:
    def refuse(*arguments: object, **options: object) -> None:
        libraries.rank.abort(
            1,
            "calls torch.multiprocessing.spawn, to start ranks of its own. meshd has started the "
            "ranks already: call the function directly, with int(os.environ['RANK']), and give "
            "their number to `meshd exec -n`",
        )

    spawn.start_processes = refuse


def adapt_launcher(launcher: Any) -> None:
    def refuse(*arguments: object, **options: object) -> None:
        libraries.rank.abort(
            1, "runs torchrun, to start ranks of its own. Give `meshd exec -n` the script itself"
        )

    launcher.launch_agent = refuse
