"""Listening on TCP, and telling who has connected."""

import ipaddress
import socket
import struct
from contextlib import suppress

from meshd.errors import InputError
from meshd.limits import LISTEN_BACKLOG

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_ESTABLISHED, _TCP_FIN_WAIT1, _TCP_FIN_WAIT2 = 1, 4, 5


def split(address: str, flag: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise InputError(f"{flag} takes HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)


def listen(address: str, flag: str, *, loopback_only: bool = False) -> socket.socket:
    host, port = split(address, flag)
    try:
        family, *_, where = socket.getaddrinfo(host or "127.0.0.1", port, type=socket.SOCK_STREAM)[
            0
        ]
        if loopback_only and not ipaddress.ip_address(where[0]).is_loopback:
            raise InputError(
                f"{flag} {address} is not on loopback, and whoever reaches this port can run code "
                "as you; add --control-open if you mean that"
            )
        return socket.create_server(where, family=family, backlog=LISTEN_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen at {flag} {address}: {error}") from None


def spell(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def peer_uid(family: int, ours: tuple[str, int], theirs: tuple[str, int]) -> int | None:
    """The owner of a connection's other end, if that is open on this host. See sock_diag(7)."""

    def packed(host: str) -> bytes:
        return socket.inet_pton(family, host).ljust(16, b"\0")

    identity = struct.pack("!HH", theirs[1], ours[1]) + packed(theirs[0]) + packed(ours[0])
    request = struct.pack("BBxxI", family, socket.IPPROTO_TCP, 0xFFFFFFFF) + identity
    request += bytes(4) + b"\xff" * 8  # any interface, and no cookie
    head = struct.pack("IHHII", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with (
        suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(head + request)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
        if struct.unpack_from("H", answer, 4)[0] == _SOCK_DIAG_BY_FAMILY:
            state, (uid, inode) = answer[17], struct.unpack_from("II", answer, 80)
            # Once its process has closed it, a socket has no inode, and may be reported as root's.
            if state in (_TCP_ESTABLISHED, _TCP_FIN_WAIT1, _TCP_FIN_WAIT2) and (inode or uid):
                return int(uid)
    return None
