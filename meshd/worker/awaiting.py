"""A program's mistakes with `await`: awaiting another library's call, and leaving one out."""

import ast
import sys
import traceback
import warnings
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import CoroutineType, FrameType
from typing import Any

from meshd.relay.exchange import PARKED, Mismatch

Work = Coroutine[Any, None, Any]

_ONLY_COLLECTIVES = "a program can await only ctx's collectives, not asyncio's or trio's calls"
_MAX_SUSPECTS = 4
_EVENT_LOOPS = {"asyncio", "trio", "anyio"}
_STARTS_A_LOOP = {"run", "run_until_complete", "run_forever"}

# The simulator has many workers in one process, each with a context of its own.
_watcher: ContextVar["DroppedCalls | None"] = ContextVar("watcher", default=None)
_warn_as_usual = warnings._warn_unawaited_coroutine  # type: ignore[attr-defined]


def check_parked(work: Work, yielded: object) -> None:
    """The error is raised at the program's `await`, so that its traceback has the line."""
    if yielded is not PARKED:
        work.throw(TypeError(_ONLY_COLLECTIVES))
        raise TypeError(_ONLY_COLLECTIVES)


def in_our_words(error: BaseException) -> BaseException:
    """An event loop's library complains in its own words that its loop is not running."""
    if not isinstance(error, RuntimeError):
        return error
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs = [it for it in frames if _package_of(it.f_globals) in _EVENT_LOOPS]
    if not theirs or any(frame.f_code.co_name in _STARTS_A_LOOP for frame in theirs):
        return error
    last = error.__traceback__
    while last and last.tb_next and last.tb_next.tb_frame is not theirs[0]:
        last = last.tb_next
    if last:
        last.tb_next = None
    return TypeError(_ONLY_COLLECTIVES).with_traceback(error.__traceback__)


def _package_of(module_globals: dict[str, Any]) -> str:
    return str(module_globals.get("__name__")).partition(".")[0]


class DroppedCalls:
    """Notices a collective, or a coroutine of the program's own, that is never awaited.

    It takes the place of Python's warning, which many programs switch off with all others.
    """

    def __init__(self, image: str) -> None:
        self.first: str | None = None
        self._image = image

    @contextmanager
    def watching(self) -> Iterator[None]:
        warnings._warn_unawaited_coroutine = _on_dropped  # type: ignore[attr-defined]
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def check(self) -> None:
        if self.first:
            raise Mismatch(self.first)

    def note(self, call: "CoroutineType[Any, Any, Any]", dropped_at: FrameType) -> bool:
        """Returns whether the call is the program's or meshd's, and not a library's."""
        here = f"{dropped_at.f_code.co_filename}:{dropped_at.f_lineno}"
        is_ours = call.cr_frame is not None and _package_of(call.cr_frame.f_globals) == "meshd"
        is_programs = call.cr_code.co_filename.startswith(self._image)
        if not self.first and (is_ours or is_programs):
            # A call that was put in a variable is dropped later, and somewhere else.
            suspects = list(_bare_calls(Path(self._image), call.__name__))
            if here in suspects or (not suspects and here.startswith(self._image)):
                suspects = [here]
            where = f" at {' or '.join(suspects[:_MAX_SUSPECTS])}" if suspects else ""
            self.first = (
                f"{call.__name__}(){where} was never awaited, so it did nothing; "
                "write `await` before the call"
            )
        return is_ours or is_programs


def _on_dropped(call: "CoroutineType[Any, Any, Any]") -> None:
    watcher = _watcher.get()
    if not watcher or not watcher.note(call, sys._getframe(1)):
        _warn_as_usual(call)


def _bare_calls(image: Path, name: str) -> Iterator[str]:
    """The file and line of each of the program's calls to `name` that has no `await` before it."""
    for path in sorted(image.rglob("*.py")):
        try:
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
        except (OSError, SyntaxError, ValueError):
            continue  # then the program has not imported it either
        awaited = {node.value for node in nodes if isinstance(node, ast.Await)}
        for call in (node for node in nodes if isinstance(node, ast.Call) and node not in awaited):
            if ast.unparse(call.func).rpartition(".")[2] == name:
                yield f"{path}:{call.lineno}"
