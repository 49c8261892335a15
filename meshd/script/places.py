"""Where a script is: its call to us, and its file and line. They are read off its stack."""

import os
import sys
import threading
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType

Place = tuple[CodeType, int]  # and an instruction's offset. Finding its line takes longer

_OURS = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TORCH_CALLS = os.path.join("torch", "distributed", "distributed_c10d.py")
_SHOWN_ARGUMENTS = "dest", "dst", "sendtag", "source", "src", "recvtag", "tag", "root"
_WILDCARDS = {"source": "ANY_SOURCE", "tag": "ANY_TAG", "recvtag": "ANY_TAG"}
_JOINING = {"join", "_wait_for_tstate_lock", "_shutdown"}
_NEVER_CALL_US = {"QueueFeederThread"}  # multiprocessing's


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


@cache
def _is_a_librarys(file: str) -> bool:
    return file.startswith((_OURS, _STANDARD_LIBRARY, "<frozen ")) or "-packages" + os.sep in file


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def scripts_frame(innermost: FrameType) -> FrameType:
    """The innermost that is the user's own, or failing that, not ours."""
    frame: FrameType | None = innermost
    while frame and _is_a_librarys(frame.f_code.co_filename):
        frame = frame.f_back
    others = (it for it in _outwards(innermost) if not is_ours(it.f_code.co_filename))
    return frame or next(others, innermost)


def scripts_place() -> Place:
    frame = scripts_frame(sys._getframe(1))
    return frame.f_code, frame.f_lasti


def name_place(place: Place) -> str:
    code, offset = place
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(lines, None) or code.co_firstlineno}"


def describe_call(innermost: FrameType) -> tuple[str, str]:
    """The call that a waiting thread is in, and its file and line."""
    script, call = scripts_frame(innermost), innermost
    for frame in _outwards(innermost):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if frame is script:
            break
        if (is_ours(file) or file.endswith(_TORCH_CALLS)) and not name.startswith(("_", "<")):
            call = frame
    shown = []
    given = getattr(call.f_locals.get("steps"), "gi_frame", None) or call  # a collective's work
    for name in given.f_code.co_varnames[: given.f_code.co_argcount]:
        if name in _SHOWN_ARGUMENTS and isinstance(value := given.f_locals.get(name), int):
            shown.append(f"{name}={_WILDCARDS.get(name, value) if value == -1 else value}")
    text = f"{call.f_code.co_name}({', '.join(shown)})"
    return text, name_place((script.f_code, script.f_lasti))


def may_call_us(thread: int, frame: FrameType) -> bool:
    """Whether a thread that is not in a call could make one before any other thread moves."""
    names = {it.ident: it.name for it in threading.enumerate()}
    is_joining = frame.f_globals is vars(threading) and frame.f_code.co_name in _JOINING
    has_timeout = is_joining and frame.f_locals.get("timeout") not in (None, -1)
    return names.get(thread) not in _NEVER_CALL_US and (has_timeout or not is_joining)


_warned: set[tuple[str, str]] = set()


def warn_once(text: str) -> None:
    """Once for each of the script's lines."""
    if (where := name_place(scripts_place()), text) not in _warned:
        _warned.add((where, text))
        print(f"meshd: warning: {where}: {text}", file=sys.stderr)
