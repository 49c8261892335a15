"""MessagePack-RPC frames. No I/O: bytes in, frames out."""

import os
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgpack

from meshd.errors import Code, Error, InputError, error_for
from meshd.values import restore_rows

REQUEST, REPLY, NOTIFICATION = 0, 1, 2
MAX_REQUEST_BYTES = 2 << 20
MAX_REQUEST_ITEMS = 4096  # in one array or map; with the nesting limit, this bounds memory
MAX_REPLY_BYTES = 2**31 - 1
CHUNK_BYTES = 64 << 10

_PACKING_BYTES = 512  # buffers grow from here; msgpack's own would start at up to 1 MiB
_EMPTY_BIN = msgpack.packb(b"")
_BIN_32 = struct.Struct(">BI")
_TOO_LARGE = f"a request may have at most {MAX_REQUEST_BYTES:,} bytes"


class Requests:
    """Cuts a client's bytes into frames."""

    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(
            max_buffer_size=MAX_REQUEST_BYTES + CHUNK_BYTES,
            read_size=_PACKING_BYTES,
            max_array_len=MAX_REQUEST_ITEMS,
            max_map_len=MAX_REQUEST_ITEMS,
            strict_map_key=False,
            unicode_errors="replace",
        )
        self._received_bytes = 0
        self._frame_start = 0

    @property
    def mid_frame(self) -> bool:
        return self._received_bytes > self._frame_start

    def feed(self, data: bytes) -> Iterator[object]:
        """Raises InputError where the stream cannot be followed any further."""
        self._received_bytes += len(data)
        try:
            self._unpacker.feed(data)
            for frame in self._unpacker:
                start, self._frame_start = self._frame_start, self._unpacker.tell()
                if self._frame_start - start > MAX_REQUEST_BYTES:
                    raise InputError(_TOO_LARGE)
                yield frame
        except (msgpack.UnpackException, ValueError, TypeError, OverflowError) as error:
            reason = str(error) or type(error).__name__
            raise InputError(
                f"the request is not MessagePack within the limits: {reason}"
            ) from None
        if self._received_bytes - self._frame_start > MAX_REQUEST_BYTES:
            raise InputError(_TOO_LARGE)


def reply(call_id: object, outcome: object) -> bytes:
    if isinstance(outcome, Error):
        frame = [REPLY, call_id, {"code": outcome.code.value, "message": str(outcome)}, None]
    else:
        frame = [REPLY, call_id, None, outcome]
    packed: bytes = msgpack.packb(frame, unicode_errors="replace", buf_size=_PACKING_BYTES)
    return packed


def reply_in_parts(call_id: object, outcome: object) -> deque[bytes]:
    """A result's last value may be a deque of chunks. They are sent as one, and not copied."""
    if isinstance(outcome, dict) and outcome:
        key, chunks = next(reversed(outcome.items()))
        if isinstance(chunks, deque):
            head = reply(call_id, outcome | {key: b""}).removesuffix(_EMPTY_BIN)
            chunks.appendleft(head + _BIN_32.pack(0xC6, sum(map(len, chunks))))
            return chunks
    return deque([reply(call_id, outcome)])


def request(method: str, params: dict[str, Any]) -> bytes:
    """A client has one call at a time on a connection, so its id is always 0."""
    try:
        packed: bytes = msgpack.packb(
            [REQUEST, 0, method, [params]], default=_plain, buf_size=_PACKING_BYTES
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{method}: cannot send these parameters: {error}") from None
    if len(packed) > MAX_REQUEST_BYTES:
        raise InputError(_TOO_LARGE)
    return packed


def _plain(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy's scalars and arrays
        return value.tolist()
    raise TypeError(f"{value!r} is too large, or of a type that MessagePack lacks")


def reply_reader() -> Any:
    return msgpack.Unpacker(
        read_size=_PACKING_BYTES, max_buffer_size=MAX_REPLY_BYTES, strict_map_key=False
    )


def result_of(method: str, frame: list[Any]) -> dict[str, Any]:
    """A reply as the clients return it: an error is raised, and arrays are numpy's."""
    _, _, error, result = frame
    if error is not None:
        known = error["code"] in tuple(Code)
        raise error_for(Code(error["code"]) if known else Code.FAILED, error["message"])
    if method == "get":
        import numpy as np

        values = np.frombuffer(bytearray(result["values"]), result["dtype"])
        result["values"] = values.reshape(result["shape"])
    elif method == "job_results":
        restore_rows(result["results"])
    return dict(result)


def hung_up() -> Error:
    return Error(
        "the daemon closed the connection; the call may or may not have taken effect",
        Code.UNREACHABLE,
    )
