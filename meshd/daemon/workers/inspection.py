"""Looking into a worker's process from outside, through /proc."""

import os
import re
from contextlib import suppress
from pathlib import Path

import trio
from msgspec import Struct

from meshd.debugging import prompt, stacks

_ANSWER_S = 2.0
_LOOK_S = 0.005  # the file has no event for being written to
_MAX_STACK_BYTES = 64 << 10
_PYTHON_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_C_FRAME = re.compile(r"^(?: \(inlined by\) )?(\S+) at (.*):(\d+)(?: \(.*\))?$", re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str


class Dump(Struct, frozen=True):
    frames: tuple[Frame, ...] = ()  # the program's, outermost first
    call: str | None = None  # the function of meshd's that the program has called
    trouble: str | None = None  # why there are no frames


def _status_of(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def has_debugger(pid: int) -> bool:
    with suppress(OSError):
        return _status_of(pid).get("TracerPid", "0") != "0"
    return False


async def dump_stacks(pids: dict[int, int]) -> dict[int, Dump]:
    """By rank. They must be children that have not been reaped."""
    dumps: dict[int, Dump] = {}

    async def collect(rank: int, fd: int) -> None:
        try:
            dumps[rank] = Dump(trouble=f"has not answered within {_ANSWER_S:g} s")
            with trio.move_on_after(_ANSWER_S):
                while b"\0" not in (data := os.pread(fd, _MAX_STACK_BYTES, starts[fd])):
                    await trio.sleep(_LOOK_S)
                dumps[rank] = _parse(data.partition(b"\0")[0].decode(errors="replace"))
        finally:
            os.close(fd)

    starts: dict[int, int] = {}
    async with trio.open_nursery() as nursery:
        for rank, pid in pids.items():
            try:
                if isinstance(asked := _ask(pid), str):
                    dumps[rank] = Dump(trouble=asked)
                else:
                    fd, starts[fd] = asked
                    nursery.start_soon(collect, rank, fd)
            except OSError:
                dumps[rank] = Dump(trouble="has just ended")
    return dumps


def _ask(pid: int) -> tuple[int, int] | str:
    """Returns the file that it will write to and the offset, or why it cannot."""
    status = _status_of(pid)
    if status["State"][0] in "Tt":
        return "is stopped by a debugger" if has_debugger(pid) else "is stopped by a signal"
    if int(status["SigCgt"], 16) >> (stacks.SIGNAL - 1) & 1:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if os.readlink(link).startswith(f"/memfd:{stacks.FILE_NAME}"):
                    fd = os.open(link, os.O_RDONLY)
                    start = os.fstat(fd).st_size
                    os.kill(pid, stacks.SIGNAL)
                    return fd, start
    return "is starting"


def _parse(text: str) -> Dump:
    def unescaped(name: str) -> str:
        return (
            _ESCAPE.sub(lambda it: chr(int(it[1][1:], 16)), name).encode(errors="replace").decode()
        )

    frames = [
        Frame(unescaped(file), int(line), unescaped(function))
        for file, line, function in reversed(_PYTHON_FRAME.findall(text))
    ]
    frames += (
        Frame(file, int(line), name) for name, file, line in reversed(_C_FRAME.findall(text))
    )
    own = [at for at, frame in enumerate(frames) if not prompt.is_the_runtimes(frame.file)]
    call = frames[own[-1] + 1].function if own and own[-1] + 1 < len(frames) else None
    return Dump(tuple(frames[at] for at in own), call)
