"""What workers print, cut into lines of bounded length."""

import codecs
import re

from meshd.debugging.prompt import is_the_runtimes

MAX_LINE_CHARS = 2048
LAST_WORDS_BYTES = 2048
CRASH_REPORT_BYTES = 16 << 10
_CRASH = re.compile(r"^(Fatal Python error: |The program crashed in:|==\d+==ERROR: )", re.MULTILINE)
_PYTHON_FRAME = re.compile(r'  File "(.*)", line ')
_NOISE = re.compile(r"Extension modules: |$| +#\d+ 0x(?!.* /.*\.[ch]:\d+)")


def last_words_in(tail: bytes) -> str:
    """Of the report of a crash, the start is kept, with only the program's own frames."""
    text = tail.decode(errors="replace")
    if not (crash := _CRASH.search(text)):
        return tail[-LAST_WORDS_BYTES:].decode(errors="replace").strip()
    lines = text[crash.start() :].partition("\nShadow bytes around")[0].splitlines()
    report = "\n".join(filter(_is_the_programs, lines))[: 2 * LAST_WORDS_BYTES]
    return (text[: crash.start()][-LAST_WORDS_BYTES // 4 :] + report).strip()


def _is_the_programs(line: str) -> bool:
    frame = _PYTHON_FRAME.match(line)
    return not (is_the_runtimes(frame[1]) if frame else _NOISE.match(line))


class Output:
    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._partial = ""
        self._tail = b""

    def feed(self, data: bytes) -> list[str]:
        """The lines that `data` completes. Empty data is the end."""
        self._tail = (self._tail + data[-CRASH_REPORT_BYTES:])[-CRASH_REPORT_BYTES:]
        *lines, self._partial = (self._partial + self._decode(data, not data)).split("\n")
        if len(self._partial) >= MAX_LINE_CHARS or (self._partial and not data):
            lines.append(self._partial)
            self._partial = ""
        return [
            line[start : start + MAX_LINE_CHARS]
            for line in (line.removesuffix("\r") for line in lines)
            for start in range(0, len(line) or 1, MAX_LINE_CHARS)
        ]

    def last_words(self) -> str:
        return last_words_in(self._tail)
