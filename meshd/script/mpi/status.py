"""MPI.Status."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from meshd.script.mpi.constants import ANY_SOURCE, ANY_TAG, F_STATUS_SIZE, UNDEFINED
from meshd.script.mpi.datatypes import Datatype
from meshd.script.mpi.errors import SUCCESS
from meshd.script.mpi.handles import CONSTANTS, state_of
from meshd.script.requests import Bytes

_BYTE = CONSTANTS["BYTE"]


class Outcome(NamedTuple):
    """How a request has ended."""

    source: int = ANY_SOURCE
    tag: int = ANY_TAG
    size: int = 0
    cancelled: bool = False
    pickled: Bytes | None = None
    error: Exception | None = None


EMPTY = Outcome()


def _field(position: int, kind: type = int) -> Any:
    def assign(status: "Status", value: int) -> None:
        status._fields[position] = value

    return property(lambda status: kind(status._fields[position]), assign)


class Status:
    _fields: "array[int]"
    source, tag, error = _field(0), _field(1), _field(2)
    count, cancelled = _field(3), _field(4, bool)

    def __new__(cls, status: "Status | None" = None) -> Self:
        self = super().__new__(cls)
        self._fields = array("q", (ANY_SOURCE, ANY_TAG, SUCCESS, 0, False))
        if status is not None:
            if not isinstance(status, Status):
                raise TypeError(f"Status cannot be made from {type(status).__name__}")
            self.__setstate__(status.__getstate__())
        return self

    def _fill(self, outcome: Outcome) -> None:
        fields = self._fields
        fields[0], fields[1], fields[3], fields[4] = outcome[:4]

    def tomemory(self) -> memoryview:
        return memoryview(self._fields)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("source", "tag", "error", "count", "cancelled")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Status.__new__, (type(self),), self.__getstate__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Status) and self.__getstate__() == other.__getstate__()

    def Get_source(self) -> int:
        return int(self.source)

    def Set_source(self, source: int) -> None:
        self.source = source

    def Get_tag(self) -> int:
        return int(self.tag)

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Get_error(self) -> int:
        return int(self.error)

    def Set_error(self, error: int) -> None:
        self.error = error

    def Is_cancelled(self) -> bool:
        return bool(self.cancelled)

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)

    def Get_count(self, datatype: Datatype = _BYTE) -> int:
        size = state_of(datatype, Datatype).typemap.size
        count, rest = divmod(self.count, size) if size else (0, 0)
        return UNDEFINED if rest else count

    def Get_elements(self, datatype: Datatype) -> int:
        count = state_of(datatype, Datatype).typemap.elements_in(self.count)
        return UNDEFINED if count is None else count

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = state_of(datatype, Datatype).typemap.size_of_elements(count)

    def py2f(self) -> list[int]:
        numbers = [self.source, self.tag, self.error, int(self.cancelled), self.count]
        return numbers + [0] * (F_STATUS_SIZE - len(numbers))

    @classmethod
    def f2py(cls, arg: Sequence[int]) -> Self:
        self = cls.__new__(cls)
        self.source, self.tag, self.error, cancelled, self.count = arg[:5]
        self.cancelled = bool(cancelled)
        return self
