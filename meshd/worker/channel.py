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
_INLINE_BYTES = 64 << 10  # a longer message travels in a memfd, so it always fits the socket
_KEPT_SPILL_BYTES = 2 << 20  # new pages for each request would hold up the daemon's loop
_MAX_FDS = 160
_SPILLED = b"\0"  # and then the length

Incoming = TypeVar("Incoming")


class _Spill:
    """It is filled through a mapping, since a write would count as bytes written to disk."""

    def __init__(self, size_bytes: int) -> None:
        self.fd = native.create_memfd("meshd message")
        try:
            os.posix_fallocate(self.fd, 0, size_bytes)
            self.memory = mmap.mmap(self.fd, size_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except BaseException:
            os.close(self.fd)
            raise

    def close(self) -> None:
        self.memory.close()
        os.close(self.fd)


class Channel(Generic[Incoming]):
    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        self.socket = sock
        self._decoder: msgpack.Decoder[Incoming] = msgpack.Decoder(incoming)
        self._spill: _Spill | None = None

    def close(self) -> None:
        self._drop_spill()
        self.socket.close()

    def _drop_spill(self) -> None:
        if self._spill:
            self._spill.close()
            self._spill = None

    def send(self, message: object, fds: Sequence[int] = (), *, recurs: bool = False) -> None:
        """One that `recurs` must be read before the next is sent, which may use its memory."""
        data = msgpack.encode(message)
        if len(data) <= _INLINE_BYTES:
            self._send(data, fds)
            return
        if not self._spill or len(self._spill.memory) < len(data):
            self._drop_spill()
            self._spill = _Spill(len(data))
        try:
            self._spill.memory[: len(data)] = data
            self._send(_SPILLED + len(data).to_bytes(8), [*fds, self._spill.fd])
        finally:
            if not recurs or len(data) > _KEPT_SPILL_BYTES:
                self._drop_spill()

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
            if data.startswith(_SPILLED) and fds:
                with open(fds.pop(), "rb", buffering=0) as spill:
                    size_bytes = min(int.from_bytes(data[1:]), MAX_MESSAGE_BYTES)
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
