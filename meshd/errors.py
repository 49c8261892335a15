"""Errors, split by who is to blame: `InputError` is the caller's, and any other `Error` is not."""

from enum import StrEnum


class Code(StrEnum):
    """Why a call did not succeed, as the control protocol spells it."""

    INVALID = "invalid"
    NOT_FOUND = "not_found"
    WRONG_STATE = "wrong_state"
    UNKNOWN_METHOD = "unknown_method"
    FAILED = "failed"
    BUSY = "busy"
    UNREACHABLE = "unreachable"


class Error(Exception):
    """The call was sound, but the work failed."""

    code = Code.FAILED

    def __init__(self, message: object = "", code: Code | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code

    def copy(self) -> "Error":
        """Each waiter raises one of its own, or their tracebacks would pile up on one."""
        return type(self)(self, self.code)


class InputError(Error):
    """A setting, file, task or request was refused. The user sees the message, no traceback."""

    code = Code.INVALID


class Reshaped(InputError):
    """A program does not declare the arrays of the view that it was to take over."""


class OutOfStep(Error):
    """A group's members did not make the same collective calls, or did not finish together."""


class InternalError(Error):
    """meshd itself raised an exception that it did not expect."""


class NoSuchGroup(InputError):
    code = Code.NOT_FOUND


def error_for(code: Code, message: str) -> Error:
    ours = code in (Code.FAILED, Code.BUSY, Code.UNREACHABLE)
    return (Error if ours else InputError)(message, code)


def has_failed(name: str) -> Error:
    return Error(f"{name} has failed; see `meshd status {name}`, then upgrade, reset or unload it")
