"""Typed messages with descriptors, over a SOCK_SEQPACKET pair."""

import array
import mmap
import os
import socket
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, msgpack

from meshd import native

MAX_MESSAGE_BYTES = 64 << 20
_INLINE_BYTES = 8 << 10  # a longer message travels in a memfd, so no send waits for a reader
_MAX_FDS = 128
_SPILLED = b"\0"

Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        self.socket = sock
        self._decoder: msgpack.Decoder[Incoming] = msgpack.Decoder(incoming)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        data = msgpack.encode(message)
        if len(data) <= _INLINE_BYTES:
            self._send(data, fds)
            return
        spill = native.create_memfd("meshd message")
        try:
            os.posix_fallocate(spill, 0, len(data))
            with mmap.mmap(spill, len(data), mmap.MAP_SHARED | mmap.MAP_POPULATE) as memory:
                memory[:] = data  # a write would count among the daemon's bytes written to disk
            self._send(_SPILLED, [*fds, spill])
        finally:
            os.close(spill)

    def _send(self, data: bytes, fds: Sequence[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Incoming, list[int]]:
        """Raises EOFError once the other end is gone, and ValueError if it sent nonsense."""
        try:
            data, fds = self._receive()
        except ConnectionResetError:  # it left our messages unread; its own are still queued
            data, fds = self._receive()
        if not data:
            raise EOFError
        try:
            if data == _SPILLED and fds:
                with open(fds.pop(), "rb", buffering=0) as spill:
                    size_bytes = min(os.fstat(spill.fileno()).st_size, MAX_MESSAGE_BYTES)
                    data = os.pread(spill.fileno(), size_bytes, 0)
            return self._decoder.decode(data), fds
        except (DecodeError, OSError, RecursionError) as error:
            close_all(fds)
            raise ValueError(f"unreadable message: {error}") from None

    def _receive(self) -> tuple[bytes, list[int]]:
        fds = array.array("i")
        data, ancillary, _, _ = self.socket.recvmsg(
            _INLINE_BYTES, socket.CMSG_SPACE(_MAX_FDS * fds.itemsize), socket.MSG_CMSG_CLOEXEC
        )
        for _, _, rights in ancillary:
            fds.frombytes(rights)
        return data, list(fds)


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
