"""`breakpoint()`. pdb runs in the rank, and the daemon links it to the terminal."""

import os
import sys
from collections.abc import Callable
from enum import IntEnum
from types import FrameType
from typing import Any

MAX_SHOWN_BYTES = 32 << 10  # of one command's output
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Wish(IntEnum):
    LINE = 0  # the user's next one, or nothing at the end of the input
    CONTINUE = 1
    QUIT = 2  # the run


Ask = Callable[[bytes, Wish], str]  # it shows the text first


def is_the_runtimes(file: str) -> bool:
    is_ours = file.startswith(_PACKAGE) and not file.startswith(f"{_PACKAGE}programs")
    return is_ours or file.startswith("<frozen ")


def serve_breakpoints(rank: int, ask: Ask | None, spell: Callable[[str], str] = str) -> None:
    """Without `ask` there is no terminal. `spell` turns the debugger's paths into the user's."""
    debugger: Any = None
    passed: set[str] = set()

    def stop(*arguments: object, **options: object) -> None:
        nonlocal debugger
        frame = sys._getframe(1)
        if ask:
            debugger = debugger or _make_debugger(rank, ask, spell)
            debugger.set_trace(frame)
        elif (place := spell(f"{frame.f_code.co_filename}:{frame.f_lineno}")) not in passed:
            passed.add(place)
            print(
                f"meshd: passing over breakpoint() at {place}, since only `meshd run` and "
                "`meshd exec` have a terminal",
                file=sys.stderr,
            )

    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = stop


class _Console:
    """pdb's stdin and stdout."""

    def __init__(self, ask: Ask, spell: Callable[[str], str]) -> None:
        self._ask = ask
        self._spell = spell
        self._unsent: list[str] = []

    def write(self, text: str) -> int:
        self._unsent.append(text)
        return len(text)

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        return self.send(Wish.LINE)

    def send(self, wish: Wish) -> str:
        text = self._spell("".join(self._unsent)).encode(errors="backslashreplace")
        self._unsent.clear()
        if len(text) > MAX_SHOWN_BYTES:
            text = text[: MAX_SHOWN_BYTES - 1000] + b"\n[...]\n" + text[-990:]
        return self._ask(text, wish)


def _make_debugger(rank: int, ask: Ask, spell: Callable[[str], str]) -> Any:
    import pdb

    console: Any = _Console(ask, spell)

    class Debugger(pdb.Pdb):
        def stop_here(self, frame: FrameType) -> bool:
            return not is_the_runtimes(frame.f_code.co_filename) and super().stop_here(frame)

        def get_stack(self, f: Any, t: Any) -> Any:
            stack = super().get_stack(f, t)[0]
            stack = [it for it in stack if not is_the_runtimes(it[0].f_code.co_filename)] or stack
            return stack, len(stack) - 1

        def set_continue(self) -> None:
            super().set_continue()
            console.send(Wish.CONTINUE)

        def set_quit(self) -> None:
            console.send(Wish.QUIT)
            super().set_quit()

    debugger = Debugger(stdin=console, stdout=console, nosigint=True)
    debugger.use_rawinput = False
    debugger.prompt = f"[{rank}] (Pdb) "
    return debugger
