"""What workers print, cut into lines of bounded length."""

import codecs

MAX_LINE_CHARS = 2048
LAST_WORDS_BYTES = 2048


class Output:
    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._partial = ""
        self._tail = b""

    def feed(self, data: bytes) -> list[str]:
        """The lines that `data` completes. Empty data is the end."""
        self._tail = (self._tail + data[-LAST_WORDS_BYTES:])[-LAST_WORDS_BYTES:]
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
        return self._tail.decode(errors="replace").strip()
