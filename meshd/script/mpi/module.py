"""The names of `mpi4py.MPI`, with the private ones that mpi4py's own Python code uses."""

import atexit
import sys
import threading
from types import FunctionType
from typing import Any

from meshd.script.mpi import (
    communicators,
    constants,
    context,
    datatypes,
    environment,
    errors,
    groups,
    info,
    intracommunicators,
    lacking,
    layouts,
    memory,
    messages,
    operations,
    pickling,
    requests,
    status,
    topologies,
    transfers,
)
from meshd.script.mpi.communicators import Comm
from meshd.script.mpi.datatypes import Datatype
from meshd.script.mpi.handles import CONSTANTS
from meshd.script.mpi.parts import DATATYPES_BY_CODE

_CLASSES = (
    communicators.Comm, communicators.Intercomm, intracommunicators.Intracomm, topologies.Topocomm,
    topologies.Cartcomm, topologies.Graphcomm, topologies.Distgraphcomm, context.Errhandler,
    datatypes.Datatype, errors.MPIError, groups.Group, info.Info, lacking.Win, lacking.File,
    lacking.Session, memory.buffer, memory.BottomType, memory.InPlaceType,
    memory.BufferAutomaticType, messages.Message, operations.Op, pickling.Pickle, requests.Request,
    requests.Prequest, requests.Grequest, status.Status,
)  # fmt: skip


def _comm_lock_table(comm: Comm) -> dict[object, Any]:
    return comm._live.locks


def _comm_lock(comm: Comm, key: object = None) -> Any:
    return _comm_lock_table(comm).setdefault(key, threading.Lock())


def _commctx_intra(comm: Comm) -> tuple[Comm, int]:
    """A private duplicate, and a tag on that which no earlier call has had."""
    state = comm._live
    if state.private is None:
        state.private = comm._class_for(state)._of(
            state.derive(state.next_id("private"), state.ranks, state.remote)
        )
    state.private_tags += 1
    return state.private, state.private_tags % constants.MAX_TAG


def _commctx_inter(comm: Comm) -> tuple[Comm, int, Comm, bool]:
    """Also a communicator of its own side, and whether that side is the lower."""
    state = comm._live
    if state.local is None:
        local = state.derive(state.next_id("local"), state.ranks)
        state.local = intracommunicators.Intracomm._of(local)
    return *_commctx_intra(comm), state.local, state.ranks < state.remote


def _typecode(datatype: Datatype) -> str | None:
    return (
        (basic.char or None) if datatype.is_predefined and (basic := datatype._mpi.basic) else None
    )


def _typealign(datatype: Datatype) -> int | None:
    return datatype._mpi.typemap.alignment if datatype and datatype.is_predefined else None


def start() -> dict[str, Any]:
    """Returns the module's names."""
    names: dict[str, Any] = {name: it for name, it in vars(constants).items() if name.isupper()}
    del names["MAX_TAG"]
    for module in (environment, errors, layouts, memory, transfers):
        functions = (
            (name, it) for name, it in vars(module).items() if isinstance(it, FunctionType)
        )
        names |= {name: function for name, function in functions if name[0].isupper()}
    for cls in _CLASSES:
        cls.__module__, names[cls.__name__] = "mpi4py.MPI", cls
    private = (
        _comm_lock, _comm_lock_table, _commctx_intra, _commctx_inter, _typecode, _typealign,
        environment._set_abort_status, environment.get_vendor,
    )  # fmt: skip
    names |= {function.__name__: function for function in private}
    names |= {repr(it): it for it in (memory.BOTTOM, memory.IN_PLACE, memory.BUFFER_AUTOMATIC)}
    names |= dict.fromkeys(("_typedict", "_typedict_c", "_typedict_f"), DATATYPES_BY_CODE)
    names |= CONSTANTS | errors.CODES | lacking.FUNCTIONS
    names |= {"memory": memory.buffer, "pickle": pickling.pickle, "__file__": __file__}

    atexit.register(environment.at_exit)
    if getattr(getattr(sys.modules.get("mpi4py"), "rc", None), "initialize", True):
        environment.Init()
    return names
