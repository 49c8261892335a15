"""MPI.Info. meshd keeps hints, and acts on none."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from meshd.script.mpi.errors import error
from meshd.script.mpi.handles import Handle, State


class _Hints(State):
    def __init__(self) -> None:
        self.items: dict[str, str] = {}


class Info(Handle[_Hints]):
    _error = "INFO"

    @classmethod
    def Create(cls, items: Any = None) -> Self:
        self = cls._of(_Hints())
        self.update(items or ())
        return self

    @classmethod
    def Create_env(cls, args: Sequence[str] | None = None) -> Self:
        return cls.Create(INFO_ENV.items())

    def _reduce(self) -> tuple[Any, ...]:
        return type(self).Create, (self.items(),)

    def Dup(self) -> Self:
        return self.Create(self._live.items)

    def Get(self, key: str) -> str | None:
        return self._live.items.get(key)

    def Set(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError("an Info's keys and values are strings")
        self._live.items[key] = value

    def Delete(self, key: str) -> None:
        if self._live.items.pop(key, None) is None:
            raise error("INFO_NOKEY", f"there is no key {key!r}")

    def Get_nkeys(self) -> int:
        return len(self._live.items)

    def Get_nthkey(self, n: int) -> str:
        if not 0 <= n < self.Get_nkeys():
            raise error("ARG", f"there is no key number {n}")
        return self.keys()[n]

    # As a dict. A null one is empty.

    def __len__(self) -> int:
        return len(self._mpi.items)

    def __contains__(self, key: str) -> bool:
        return key in self._mpi.items

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> str:
        return self._mpi.items[key]

    def __setitem__(self, key: str, value: str) -> None:
        if not self:
            raise KeyError(key)
        self.Set(key, value)

    def __delitem__(self, key: str) -> None:
        del self._mpi.items[key]

    def get(self, key: str, default: str | None = None) -> str | None:
        return self._mpi.items.get(key, default)

    def keys(self) -> list[str]:
        return list(self._mpi.items)

    def values(self) -> list[str]:
        return list(self._mpi.items.values())

    def items(self) -> list[tuple[str, str]]:
        return list(self._mpi.items.items())

    def update(self, items: Any = (), **more: str) -> None:
        if not self:
            raise KeyError("this is INFO_NULL")
        for key, value in dict(items, **more).items():
            self.Set(key, value)

    def pop(self, key: str, *default: str) -> str:
        return self._mpi.items.pop(key, *default)

    def popitem(self) -> tuple[str, str]:
        return self._mpi.items.popitem()

    def copy(self) -> Self:
        return self.Dup() if self else type(self)()

    def clear(self) -> None:
        self._mpi.items.clear()


INFO_NULL = Info._define_null("INFO_NULL", _Hints())
INFO_ENV = Info._define("INFO_ENV", _Hints())
