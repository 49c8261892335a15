"""Starting and ending MPI, and what it says of itself. A rank has joined its group long before."""

import os
import threading
import time

from meshd.script import libraries
from meshd.script.engine import engine
from meshd.script.messages import Choice
from meshd.script.mpi.constants import SUBVERSION, THREAD_MULTIPLE, VERSION
from meshd.script.mpi.errors import error
from meshd.script.mpi.info import Info
from meshd.script.mpi.intracommunicators import COMM_SELF


class _Life:
    main_thread: int | None = None  # the one that initialized MPI
    is_finalized = False
    abort_status = 0


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    if Is_initialized():
        raise error(
            "OTHER",
            "MPI is initialized already: importing it does that, unless rc.initialize is False",
        )
    _Life.main_thread = threading.get_ident()
    if not engine.refusal:
        engine.wait(lambda: True)  # a place for a snapshot, after the script's imports
    return THREAD_MULTIPLE


def Init() -> None:
    Init_thread()


def Finalize() -> None:
    """It returns once every other rank is here too, or has ended."""
    if not _Life.is_finalized:
        COMM_SELF._delete_attributes()
        engine.wait(lambda: not engine.outbox)
        with engine.atomically():
            engine.await_(lambda: engine.size == 1, lambda: Choice.FINALIZE)
        _Life.is_finalized = True


def at_exit() -> None:
    if _Life.abort_status and not libraries.rank.has_failed:
        libraries.rank.abort(_Life.abort_status, f"ended with status {_Life.abort_status}")
    COMM_SELF._delete_attributes()


def _set_abort_status(status: object) -> None:
    _Life.abort_status = status if isinstance(status, int) else int(status is not None)


def Is_initialized() -> bool:
    return _Life.main_thread is not None


def Is_finalized() -> bool:
    return _Life.is_finalized


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Is_thread_main() -> bool:
    return _Life.main_thread == threading.get_ident()


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def get_vendor() -> tuple[str, tuple[int, int, int]]:
    return "meshd", (0, 1, 0)


def Get_library_version() -> str:
    return "{} {}.{}.{}".format(get_vendor()[0], *get_vendor()[1])


def Get_abi_version() -> tuple[int, int]:
    """There is no compiled interface."""
    return -1, -1


def Get_abi_info() -> Info:
    return Info()


Get_abi_fortran_info = Get_abi_info


def Get_hw_resource_info() -> Info:
    return Info.Create()


def Get_processor_name() -> str:
    return os.uname().nodename


def Wtime() -> float:
    return time.monotonic()


def Wtick() -> float:
    return time.get_clock_info("monotonic").resolution


def Pcontrol(level: int) -> None:
    """There is no profiler to control."""
