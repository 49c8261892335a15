"""A *handle* refers to some state, which its copies share. Freeing one makes that one null."""

from collections.abc import Callable
from itertools import count
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from meshd.script.mpi.constants import KEYVAL_INVALID, MAX_OBJECT_NAME
from meshd.script.mpi.errors import MPIError, error


class State:
    constant: Any = None  # the handle that the module exports for it, if it is predefined
    constant_name = ""
    name = ""
    number: int | None = None  # once somebody has asked for its handle as a number
    attributes: dict[int, Any] | None = None


S = TypeVar("S", bound=State)

_numbered: list[State] = []
CONSTANTS: dict[str, Any] = {}


class Handle(Generic[S]):
    """Each direct subclass has a `_null` state."""

    _error: ClassVar[str]  # its error class
    _null: S
    _mpi: S

    def __new__(cls, *copied: Any, **named: Any) -> Self:
        self = super().__new__(cls)
        other = copied[0] if copied else named.get(cls._error.lower())
        if other is not None and getattr(other, "_null", None) is not cls._null:
            raise TypeError(f"{cls.__name__} cannot be made from {type(other).__name__}")
        self._mpi = cls._null if other is None else other._mpi
        if other is not None and not cls._can_stand_for(other._mpi):
            raise TypeError(f"{cls.__name__} cannot be made from that {type(other).__name__}")
        return self

    @classmethod
    def _can_stand_for(cls, state: Any) -> bool:
        return True

    @classmethod
    def _of(cls, state: S) -> Self:
        self = object.__new__(cls) if cls.__new__ is Handle.__new__ else cls.__new__(cls)
        self._mpi = state
        return self

    @classmethod
    def _define(cls, name: str, state: S) -> Self:
        CONSTANTS[name] = state.constant = self = cls._of(state)
        state.constant_name, state.name = name, f"MPI_{name}"
        return self

    @classmethod
    def _define_null(cls, name: str, state: S) -> Self:
        cls._null = state
        return cls._define(name, state)

    @property
    def _live(self) -> S:
        if self._mpi is self._null:
            raise error(self._error, f"this is {self._null.constant_name}; has it been freed?")
        return self._mpi

    def __eq__(self, other: object) -> bool:
        return self._mpi is other._mpi if isinstance(other, Handle) else NotImplemented

    def __bool__(self) -> bool:
        return self._mpi is not self._null

    def __reduce__(self) -> str | tuple[Any, ...]:
        if (constant := self._mpi.constant) is self:
            return str(self._mpi.constant_name)
        if constant is None:
            return self._reduce()
        return _copy_of, (type(self), constant), _own_attributes(self)

    def _reduce(self) -> tuple[Any, ...]:
        raise ValueError(f"cannot serialize this {type(self).__name__}: it belongs to its rank")

    def _release(self) -> None:
        if self._mpi.constant is not self:
            self._mpi = self._null

    def Free(self) -> None:
        if self._live.constant is not None:
            raise error(
                self._error, f"{self._mpi.constant_name} is predefined, and cannot be freed"
            )
        self._release()

    def free(self) -> None:
        if self._mpi.constant is None:
            self.Free()
        self._release()

    @property
    def handle(self) -> int:
        if self._mpi.number is None:
            self._mpi.number = len(_numbered)
            _numbered.append(self._mpi)
        return self._mpi.number

    @classmethod
    def fromhandle(cls, handle: int) -> Self:
        if not 0 <= handle < len(_numbered) or not isinstance(_numbered[handle], type(cls._null)):
            raise ValueError(f"{handle} is no handle of a {cls.__name__} of meshd's")
        return cls._class_for(_numbered[handle])._of(_numbered[handle])  # type: ignore[no-any-return]

    @classmethod
    def _class_for(cls, state: Any) -> Any:
        return cls

    def toint(self) -> int:
        return self.handle

    @classmethod
    def fromint(cls, arg: int) -> Self:
        return cls.fromhandle(arg)

    py2f, f2py = toint, fromint


def _copy_of(cls: type[Handle[Any]], constant: Handle[Any]) -> Handle[Any]:
    return cls._of(constant._mpi)


def _own_attributes(handle: Handle[Any]) -> dict[str, Any] | None:
    return {name: value for name, value in vars(handle).items() if name != "_mpi"} or None


def state_of(handle: object, kind: type[Handle[S]]) -> S:
    """Of an argument."""
    if not isinstance(handle, kind):
        raise TypeError(f"expected MPI.{kind.__name__}, not {type(handle).__name__}")
    return handle._live


class _Key(NamedTuple):
    copy: Callable[..., Any] | bool | None
    delete: Callable[..., Any] | None
    holds_numbers: bool


_keys: dict[int, _Key] = {}
_key_numbers = count(100)


class NamedHandle(Handle[S]):
    """It has a name, and attributes."""

    def Get_name(self) -> str:
        return self._mpi.name

    def Set_name(self, name: str) -> None:
        self._live.name = name[: MAX_OBJECT_NAME - 1]

    name = property(Get_name, Set_name)

    @classmethod
    def Create_keyval(
        cls, copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False
    ) -> int:
        _keys[number := next(_key_numbers)] = _Key(copy_fn, delete_fn, nopython)
        return number

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        _key(keyval)  # it stays, for the attributes that still have it
        return KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        attributes = self._live.attributes or {}
        _key(keyval)
        return attributes.get(keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        if keyval in (self._live.attributes or ()):
            self.Delete_attr(keyval)
        value = int(attrval) if _key(keyval).holds_numbers else attrval
        self._mpi.attributes = (self._mpi.attributes or {}) | {keyval: value}

    def Delete_attr(self, keyval: int) -> None:
        attributes = self._live.attributes or {}
        try:
            if (delete := _key(keyval).delete) and keyval in attributes:
                _call_back(delete, self, keyval, attributes[keyval])
        finally:
            attributes.pop(keyval, None)

    def _copy_attributes(self, to: State) -> None:
        for keyval, value in (self._mpi.attributes or {}).items():
            if copy := _key(keyval).copy:
                copied = value if copy is True else _call_back(copy, self, keyval, value)
                if copied is not NotImplemented:
                    to.attributes = (to.attributes or {}) | {keyval: copied}

    def _delete_attributes(self) -> None:
        for keyval in reversed(list(self._mpi.attributes or ())):
            self.Delete_attr(keyval)

    def Free(self) -> None:
        if self._live.constant is None:
            self._delete_attributes()
        super().Free()


def _key(keyval: int) -> _Key:
    if keyval not in _keys:
        raise error("KEYVAL", f"{keyval} is no key that Create_keyval has given")
    return _keys[keyval]


def _call_back(function: Callable[..., Any], handle: Handle[Any], *arguments: Any) -> Any:
    return call_users(function, handle._class_for(handle._mpi)._of(handle._mpi), *arguments)


def call_users(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """MPI's callbacks fail with an error code, so their own traceback is printed."""
    try:
        return function(*arguments, **options)
    except Exception as cause:
        import traceback

        traceback.print_exc()
        raise (
            cause if isinstance(cause, MPIError) else error("OTHER", "a callback failed")
        ) from None
