"""TLS for a member's lines, from the OpenSSL that Python's own `ssl` uses.

C reads and writes the records. Through `ssl` it would need the GIL, and a signal's handler could
raise between a write and its count.
"""

import ctypes
import os
from contextlib import suppress
from ctypes import c_char_p, c_int, c_long, c_size_t, c_ulong, c_void_p
from functools import cache
from typing import Any

from meshd.errors import InputError

FILES = AUTHORITY, CERTIFICATE, KEY = "ca.pem", "cert.pem", "key.pem"

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result's type, and the arguments'
    "TLS_method": (c_void_p,),
    "SSL_CTX_new": (c_void_p, c_void_p),
    "SSL_CTX_free": (None, c_void_p),
    "SSL_CTX_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "SSL_CTX_set_verify": (None, c_void_p, c_int, c_void_p),
    "SSL_CTX_set_num_tickets": (c_int, c_void_p, c_size_t),
    "SSL_CTX_set_ciphersuites": (c_int, c_void_p, c_char_p),
    "SSL_CTX_load_verify_locations": (c_int, c_void_p, c_char_p, c_char_p),
    "SSL_CTX_use_certificate_chain_file": (c_int, c_void_p, c_char_p),
    "SSL_CTX_use_PrivateKey_file": (c_int, c_void_p, c_char_p, c_int),
    "SSL_new": (c_void_p, c_void_p),
    "SSL_free": (None, c_void_p),
    "SSL_set_fd": (c_int, c_void_p, c_int),
    "SSL_set_connect_state": (None, c_void_p),
    "SSL_set_accept_state": (None, c_void_p),
    "SSL_set_read_ahead": (None, c_void_p, c_int),
    "SSL_read": (c_int, c_void_p, c_void_p, c_int),
    "SSL_write": (c_int, c_void_p, c_void_p, c_int),
    "SSL_has_pending": (c_int, c_void_p),
    "SSL_get_error": (c_int, c_void_p, c_int),
    "ERR_clear_error": (None,),
    "ERR_get_error": (c_ulong,),
    "ERR_reason_error_string": (c_char_p, c_ulong),
}
# From openssl/ssl.h.
_SET_MODE, _PARTIAL_WRITE_FROM_ANYWHERE = 33, 0x1 | 0x2
_SET_MIN_VERSION, _TLS_1_3 = 123, 0x304
_REQUIRE_CERTIFICATE, _PEM = 0x1 | 0x2, 1
_WANT_READ, _WANT_WRITE = 2, 3
_CIPHERS = b"TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256"


@cache
def _library() -> Any:
    with suppress(ImportError):
        import _ssl  # noqa: F401 (it loads the library, wherever this Python keeps that)
    for name in ("libssl.so.3", "libssl.so.1.1"):
        with suppress(OSError):
            library = ctypes.CDLL(name)
            for function, (result, *arguments) in _SIGNATURES.items():
                getattr(library, function).restype = result
                getattr(library, function).argtypes = arguments
            return library
    raise InputError("members on several hosts need OpenSSL's libssl, of version 1.1.1 or 3")


def _reason() -> str:
    ssl = _library()
    return (ssl.ERR_reason_error_string(ssl.ERR_get_error()) or b"no reason given").decode()


class Context:
    """It trusts whoever has a certificate from the folder's authority, and nobody else."""

    def __init__(self, folder: bytes) -> None:
        ssl = _library()
        self.handle = it = ssl.SSL_CTX_new(ssl.TLS_method())
        ssl.SSL_CTX_ctrl(it, _SET_MIN_VERSION, _TLS_1_3, None)
        ssl.SSL_CTX_ctrl(it, _SET_MODE, _PARTIAL_WRITE_FROM_ANYWHERE, None)
        ssl.SSL_CTX_set_verify(it, _REQUIRE_CERTIFICATE, None)
        ssl.SSL_CTX_set_num_tickets(it, 0)
        ssl.SSL_CTX_set_ciphersuites(it, _CIPHERS)
        authority, certificate, key = (os.path.join(folder, name.encode()) for name in FILES)
        if not (
            ssl.SSL_CTX_load_verify_locations(it, authority, None)
            and ssl.SSL_CTX_use_certificate_chain_file(it, certificate)
            and ssl.SSL_CTX_use_PrivateKey_file(it, key, _PEM)
        ):
            raise InputError(f"cannot use the files in {os.fsdecode(folder)}: {_reason()}")

    def close(self) -> None:
        _library().SSL_CTX_free(self.handle)


class Session:
    """On a socket that does not block. Its first write or read shakes hands."""

    def __init__(self, context: Context, fd: int, *, is_client: bool) -> None:
        self._ssl = ssl = _library()
        self._handle = ssl.SSL_new(context.handle)
        ssl.SSL_set_fd(self._handle, fd)
        (ssl.SSL_set_connect_state if is_client else ssl.SSL_set_accept_state)(self._handle)

    def _checked(self, count: int) -> int:
        if count <= 0 and self._ssl.SSL_get_error(self._handle, count) not in (
            _WANT_READ,
            _WANT_WRITE,
        ):
            raise ConnectionError(_reason())
        return max(0, count)

    def write(self, data: bytes) -> bool:
        """One record, or nothing for now."""
        self._ssl.ERR_clear_error()
        return self._checked(self._ssl.SSL_write(self._handle, data, len(data))) > 0

    def read(self, most_bytes: int) -> bytes:
        self._ssl.ERR_clear_error()
        room = ctypes.create_string_buffer(most_bytes)
        count = self._checked(self._ssl.SSL_read(self._handle, room, most_bytes))
        return room.raw[:count]

    def as_stream(self) -> tuple[int, ...]:
        """For `native/wire.h`. Until now it has read nothing beyond its own records."""
        ssl = self._ssl
        ssl.SSL_set_read_ahead(self._handle, 1)
        functions = ssl.SSL_read, ssl.SSL_write, ssl.SSL_has_pending
        return self._handle, *(ctypes.cast(it, c_void_p).value or 0 for it in functions)

    def close(self) -> None:
        """It says nothing to the other end."""
        self._ssl.SSL_free(self._handle)
