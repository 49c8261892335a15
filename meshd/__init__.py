"""meshd: run device programs and data-parallel training without the hardware."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshd import testing as testing
    from meshd.control.async_client import AsyncClient as AsyncClient
    from meshd.control.client import Client as Client
    from meshd.errors import Error as Error
    from meshd.errors import InputError as InputError
    from meshd.mailbox.tickets import OP_INIT as OP_INIT
    from meshd.mailbox.tickets import OP_REQUEST as OP_REQUEST
    from meshd.mailbox.tickets import OP_TASK as OP_TASK
    from meshd.mailbox.tickets import R_BAD_OP as R_BAD_OP
    from meshd.mailbox.tickets import R_NONE as R_NONE
    from meshd.program.base import Program as Program
    from meshd.program.context import Context as Context
    from meshd.program.warp import warp_sum as warp_sum

# Names resolve on first use, so a worker never pays for trio, nor `meshd status` for numpy.
_HOMES = {
    "AsyncClient": "control.async_client",
    "Client": "control.client",
    "Context": "program.context",
    "Error": "errors",
    "InputError": "errors",
    "OP_INIT": "mailbox.tickets",
    "OP_REQUEST": "mailbox.tickets",
    "OP_TASK": "mailbox.tickets",
    "Program": "program.base",
    "R_BAD_OP": "mailbox.tickets",
    "R_NONE": "mailbox.tickets",
    "warp_sum": "program.warp",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name in ("testing", "torch"):
            return import_module(f"meshd.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'meshd' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"meshd.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return [*__all__, "testing"]
