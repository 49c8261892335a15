"""Frames over TLS over a socket, without ever blocking."""

import socket
import ssl
from collections import deque
from contextlib import suppress
from typing import Any

from meshd.cluster.network.interface import MAX_FRAME_BYTES
from meshd.core.cluster.leadership import SILENCE_S

_LENGTH_BYTES = 4
_READ_BYTES = 256 << 10
_BITE_BYTES = 96 << 10  # encrypted and sent while it is still in the cache


class TlsSocket:
    """Its methods raise OSError once it is broken."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext, *, server_side: bool) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 2),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, int(SILENCE_S * 500)),
        ):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        self.socket = sock
        self.frames: deque[bytearray] = deque()  # received and not yet taken
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=server_side)
        self._bites: deque[bytes | memoryview] = deque()
        self._unsent = memoryview(b"")
        self._received = memoryview(bytearray(_READ_BYTES))
        self._length = bytearray(_LENGTH_BYTES)
        self._frame: bytearray | None = None
        self._missing = memoryview(self._length)  # of the length, or else of the frame

    def shake_hands(self) -> bool:
        """Whether the handshake is over. If not, flush, fill and ask again."""
        with suppress(ssl.SSLWantReadError):
            self._tls.do_handshake()
            return True
        return False

    def push(self, frame: bytes) -> None:
        if len(frame) > MAX_FRAME_BYTES:
            raise OSError(f"a message of {len(frame):,} bytes is past the limit of 2 GiB")
        length = len(frame).to_bytes(_LENGTH_BYTES, "little")
        if len(frame) <= _BITE_BYTES:
            self._bites.append(length + frame)
        else:
            whole = memoryview(frame)
            self._bites.append(length)
            self._bites += (
                whole[at : at + _BITE_BYTES] for at in range(0, len(whole), _BITE_BYTES)
            )

    def flush(self) -> bool:
        """Whether everything has gone out."""
        with suppress(BlockingIOError):
            while self._unsent or self._encrypt():
                self._unsent = self._unsent[self.socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
        return not self._unsent

    def _encrypt(self) -> bool:
        while self._bites and self._outgoing.pending < _BITE_BYTES:
            self._tls.write(self._bites.popleft())
        self._unsent = memoryview(self._outgoing.read())
        return bool(self._unsent)

    def fill(self) -> None:
        try:
            count = self.socket.recv_into(self._received)
        except BlockingIOError:
            return
        if not count:
            raise ConnectionError("the other end closed the connection")
        self._incoming.write(self._received[:count])

    def decrypt(self) -> None:
        """Straight into each frame, once its length is known."""
        with suppress(ssl.SSLWantReadError):
            while self._incoming.pending or self._tls.pending():
                read: Any = self._tls.read  # with a buffer, it returns a count
                if not (count := read(len(self._missing), self._missing)):
                    raise ConnectionError("the other end closed the connection")
                self._missing = self._missing[count:]
                if not self._missing and self._frame is None:
                    self._frame = bytearray(int.from_bytes(self._length, "little"))
                    self._missing = memoryview(self._frame)
                if not self._missing and self._frame is not None:
                    self.frames.append(self._frame)
                    self._frame, self._missing = None, memoryview(self._length)
