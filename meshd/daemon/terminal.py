"""The terminal of `run` and `exec`, at which the ranks that have met a breakpoint take turns.

A rank keeps its turn from one prompt to the next. If it takes long to come back, it may be waiting
for a rank that is waiting for the terminal, so that one goes next.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from meshd.daemon.bell import Bell
from meshd.debugging.prompt import Wish
from meshd.errors import Error

_TURN_KEPT_S = 1.0
_MAX_LINE_BYTES = 1000


@dataclass(eq=False)
class Prompt:
    text: str
    wants_line: bool
    open_input: Callable[[], int]
    answer: Callable[[str], None]
    withdrawn: trio.CancelScope = field(default_factory=trio.CancelScope)


class Terminal:
    def __init__(self, write: Callable[[str], None]) -> None:
        self.lock = trio.Lock()  # held during a turn, so that a progress bar can stay away
        self.waiting: dict[object, Prompt] = {}  # by who asks, oldest first
        self.asked = Bell()
        self._write = write

    async def serve(self) -> None:
        while True:
            while not self.waiting:
                await self.asked.wait()
            async with self.lock:
                while self.waiting:
                    await self._give_turn(next(iter(self.waiting)))

    async def _give_turn(self, who: object) -> None:
        while prompt := self.waiting.get(who):
            self._write(prompt.text)
            with prompt.withdrawn:
                line = await _read_line(prompt.open_input()) if prompt.wants_line else ""
                if self.waiting.get(who) is prompt:
                    del self.waiting[who]
                    prompt.answer(line)
            if not prompt.wants_line:
                return
            with trio.move_on_after(_TURN_KEPT_S):
                while who not in self.waiting:
                    await self.asked.wait()

    def withdraw(self, who: object) -> Prompt | None:
        if prompt := self.waiting.pop(who, None):
            prompt.withdrawn.cancel()
        return prompt

    def interrupt(self) -> None:
        """As if the input had ended, which makes pdb quit."""
        for who in list(self.waiting):
            if prompt := self.withdraw(who):
                prompt.answer("")


async def _read_line(fd: int) -> str:
    """A byte at a time, since what follows may be somebody else's."""
    line = b""
    try:
        while not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
            with suppress(PermissionError):  # a plain file is always readable
                await trio.lowlevel.wait_readable(fd)
            with suppress(BlockingIOError):
                if not (byte := os.read(fd, 1)):
                    break
                line += byte
    except OSError:
        line = b""
    finally:
        os.close(fd)
    return line.decode(errors="replace")


class Prompts:
    """Those of one group's workers, each under its rank and node."""

    def __init__(self, terminal: Terminal | None, open_input: Callable[[], int]) -> None:
        self.has_terminal = terminal is not None
        self._terminal = terminal
        self._open_input = open_input
        self._places: set[tuple[int, int]] = set()

    def ask(
        self, place: tuple[int, int], text: bytes, wish: int, answer: Callable[[str], None]
    ) -> Error | None:
        """Returns what ends the run, if the user has quit."""
        if not (terminal := self._terminal):
            raise ValueError("it asks for a terminal, and was told that there is none")
        if wish == Wish.QUIT:
            return Error(f"the debugger of rank {place[0]} was quit, or its input has ended")
        self._places.add(place)
        prompt = Prompt(text.decode(errors="replace"), wish == Wish.LINE, self._open_input, answer)
        terminal.waiting[self, place] = prompt
        terminal.asked.ring()
        return None

    @property
    def any_waiting(self) -> bool:
        return bool(self._terminal and self._terminal.waiting)

    def withdraw(self, place: tuple[int, int] | None = None) -> None:
        """That worker has gone, or all have."""
        for gone in [place] if place else self._places:
            if self._terminal:
                self._terminal.withdraw((self, gone))
