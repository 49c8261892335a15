"""What a cluster needs of etcd. `etcd.py` has the real one, and the simulator a model."""

from typing import NamedTuple, Protocol

from meshd.errors import Error

CALL_S = 2.0  # how long a call waits for etcd


class EtcdAway(Error):
    """If it was a change, it may have been made all the same."""


class WriteNotSent(EtcdAway):
    """No connection could be made, so nothing has changed."""


class Value(NamedTuple):
    data: bytes
    revision: int  # of its last change


class Store(Protocol):
    """Each of these raises EtcdAway."""

    async def read(self, prefix: str) -> tuple[int, dict[str, Value]]:
        """The store's revision, and every key that starts with `prefix`."""

    async def await_change(self, prefix: str, revision: int) -> None:
        """Return once something has changed after `revision`, or may have."""

    async def swap(self, key: str, revision: int, data: bytes | None, lease: int = 0) -> bool:
        """Put or delete, if the key is still of this revision. That of an absent key is 0."""

    async def grant(self, ttl_s: int) -> int: ...
    async def renew(self, lease: int) -> bool: ...
    async def revoke(self, lease: int) -> None: ...
