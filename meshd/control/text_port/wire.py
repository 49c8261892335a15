"""The original meshd's text protocol. No I/O: bytes in, requests out."""

import re
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from meshd.program.manifest import MAX_BODY_BYTES

MAX_LINE_BYTES = 4096

Response = bytes | deque[bytes]

_HTTP = re.compile(rb"\S+ \S+ HTTP/\d|(?i:host|origin|user-agent|content-length):")
_NUMBER = re.compile(r"0[xX][0-9a-fA-F]{1,16}|[0-9]{1,20}")
_FLEET = ("fleet", "leader", "group", "sched")
_FRAMED = (
    "req", "peek", "catalog", "log", "programs", "jobs", "job status", "job results", "pipes"
)  # fmt: skip
# Requests of the original meshd that this one lacks, and whether their replies are frames.
_LACKING = {
    "snap": True, "trace": True, "cluster": True, "view": True, "http": True, "infer": True,
    "render": True, "place": False, "key": False,
}  # fmt: skip
_NUMBERS = ("OP", "ARG", "LEN", "OFF", "N", "FROM", "COUNT")
# Brackets mark what is optional.
USAGE = {
    "load": "DIR",
    "upgrade": "NAME [DIR]",
    "rollback": "NAME",
    "unload": "NAME [--now]",
    "start": "NAME",
    "stop": "NAME",
    "reset": "NAME",
    "train-reset": "",
    "task": "NAME OP ARG",
    "input": "NAME TEXT",
    "req": "NAME LEN",
    "peek": "NAME OFF LEN",
    "catalog": "",
    "log": "[N]",
    "programs": "",
    "groups": "",
    "job submit": "NAME[,NAME] items SET [KEY VALUE]...",
    "job status": "ID",
    "job results": "ID [FROM [COUNT]]",
    "job cancel": "ID",
    "job forget": "ID",
    "jobs": "",
    "pipes": "",
}


@dataclass(frozen=True)
class Request:
    verb: str
    words: tuple[str, ...] = ()
    numbers: tuple[int, ...] = ()
    body: bytes = b""


@dataclass(frozen=True)
class Refusal:
    """`reply` is ready to send."""

    reply: bytes
    final: bool = False  # the connection closes after it


def line(text: str) -> bytes:
    return " ".join(text.split()).encode(errors="replace") + b"\n"


def frame(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


def frame_of_chunks(chunks: deque[bytes]) -> deque[bytes]:
    chunks.appendleft(struct.pack("<I", sum(map(len, chunks))))
    return chunks


def error(verb: str, text: str) -> bytes:
    reply = line(f"err {text}")
    return frame(reply) if verb in _FRAMED else reply


class Parser:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._awaiting_body: Request | None = None

    def feed(self, data: bytes) -> Iterator[Request | Refusal]:
        """Empty data is the end of the stream. Feed nothing after a final refusal."""
        self._buffer += data
        while item := self._next(ended=not data):
            yield item
            if isinstance(item, Refusal) and item.final:
                return

    def _next(self, *, ended: bool) -> Request | Refusal | None:
        buffer = self._buffer
        if request := self._awaiting_body:
            if len(buffer) < (length := request.numbers[0]):
                return (
                    Refusal(error("req", "the request's body was cut short"), True)
                    if ended
                    else None
                )
            body, buffer[:length], self._awaiting_body = bytes(buffer[:length]), b"", None
            return Request("req", request.words, body=body)

        end = buffer.find(b"\n", 0, MAX_LINE_BYTES + 1)
        if end < 0 and len(buffer) > MAX_LINE_BYTES:
            return Refusal(error("", f"request line over {MAX_LINE_BYTES} bytes"), final=True)
        if end < 0 and not (ended and buffer):
            return None
        end = len(buffer) if end < 0 else end
        text, buffer[: end + 1] = bytes(buffer[:end]), b""
        item = _parse(text)
        if isinstance(item, Request) and item.verb == "req":
            if item.numbers[0] > MAX_BODY_BYTES:
                return Refusal(error("req", f"request body over {MAX_BODY_BYTES} bytes"), True)
            self._awaiting_body = item
            return self._next(ended=ended)
        return item


def number(word: str) -> int | None:
    return int(word, 16 if word[:2].lower() == "0x" else 10) if _NUMBER.fullmatch(word) else None


def _parse(raw: bytes) -> Request | Refusal:
    # A web page can make a browser POST here, and the lines of its body must never be obeyed.
    if _HTTP.match(raw) and not raw.startswith(b"input "):
        return Refusal(b"", final=True)
    try:
        text = raw.decode().strip()
    except UnicodeDecodeError:
        return Refusal(error("", "unknown or malformed request: it is not UTF-8"))
    if not text:
        return Refusal(error("", "empty request"))
    verb, *given = text.split(maxsplit=2 if text.split()[0] == "input" else -1)
    if verb in _FLEET:
        return Refusal(error("", "not in a fleet of the original's kind; see `meshd hosts`"))
    if verb in _LACKING or (verb == "load" and not given):
        what = "`load` alone, for the host's load," if verb == "load" else f"`{verb}`"
        refusal = line(f"err {what} is the original meshd's, and this one lacks it")
        return Refusal(frame(refusal) if _LACKING.get(verb, True) else refusal)
    if verb == "job":
        if not given or f"job {given[0]}" not in USAGE:
            return Refusal(error("", "usage: job submit|status|results|cancel|forget ..."))
        verb = f"job {given.pop(0)}"
    if verb not in USAGE:
        return Refusal(error("", f"unknown or malformed request; try {', '.join(USAGE)}"))

    wanted = USAGE[verb].split()
    usage = Refusal(error(verb, f"usage: {verb} {USAGE[verb]}"))
    if verb == "job submit":
        is_sound = len(given) >= 3 and len(given) % 2 and given[1] == "items"
        return Request(verb, tuple(given)) if is_sound else usage
    if not sum("[" not in word for word in wanted) <= len(given) <= len(wanted):
        return usage
    words, numbers = [], []
    for kind, word in zip((word.strip("[]") for word in wanted), given, strict=False):
        if kind not in _NUMBERS:
            if kind.startswith("--") and word != kind:
                return usage
            words.append(word)
        elif (value := number(word)) is not None:
            numbers.append(value)
        else:
            return usage
    return Request(verb, tuple(words), tuple(numbers))
