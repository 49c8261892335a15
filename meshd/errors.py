"""Two errors, split by who is to blame, and the wording that their messages share."""

from collections.abc import Iterable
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


class InputError(Error):
    """A setting, file, task or request was refused. The user sees the message, no traceback."""

    code = Code.INVALID


class Reshaped(InputError):
    """A program does not declare the arrays of the view that it was to take over."""


class OutOfStep(Error):
    """A group's members did not make the same collective calls, or did not finish together."""


class NoSuchGroup(InputError):
    code = Code.NOT_FOUND


def error_for(code: Code, message: str) -> Error:
    ours = code in (Code.FAILED, Code.BUSY, Code.UNREACHABLE)
    return (Error if ours else InputError)(message, code)


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or all of them."""
    from difflib import get_close_matches

    known = sorted(known)
    if nearest := get_close_matches(word[:100], known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"there is {', '.join(known[:30])}" if known else "there are none"


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def name_bytes(count: int) -> str:
    return f"{count:,} bytes" + f" ({count / 2**20:,.0f} MiB)" * (count >= 2**20)
