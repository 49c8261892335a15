"""MPI.Op."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from meshd import native
from meshd.script import marks
from meshd.script.mpi.datatypes import Datatype
from meshd.script.mpi.errors import error
from meshd.script.mpi.handles import Handle, State, state_of
from meshd.script.mpi.memory import buffer
from meshd.script.mpi.parts import Part, part_of
from meshd.script.mpi.typemaps import Typemap
from meshd.script.team import Fold

_BYTES = marks.dtype_code("u", 1)


class _Operation(State):
    def __init__(
        self,
        on_objects: Callable[[Any, Any], Any],
        ufunc: str = "",
        kinds: str = "",
        in_c: int = -1,
    ) -> None:
        self.on_objects = on_objects
        self.ufunc = ufunc  # numpy's, for arrays of these kinds
        self.kinds = kinds
        self.in_c = in_c
        self.users: Callable[..., Any] | None = None
        self.commutes = True


class Op(Handle[_Operation]):
    _error = "OP"

    @classmethod
    def Create(cls, function: Callable[..., Any], commute: bool = False) -> Self:
        operation = _Operation(lambda x, y: function(x, y, None))
        operation.users, operation.commutes = function, bool(commute)
        return cls._of(operation)

    def _reduce(self) -> tuple[Any, ...]:
        return type(self).Create, (self._mpi.users, self._mpi.commutes)

    def __call__(self, x: Any, y: Any, /) -> Any:
        if not self:
            raise ValueError("OP_NULL cannot be called")
        return self._mpi.on_objects(x, y)

    def Is_commutative(self) -> bool:
        return self._live.commutes

    is_commutative = property(Is_commutative)
    is_predefined = property(lambda self: self._mpi.users is None)

    def Reduce_local(self, inbuf: object, inoutbuf: object) -> None:
        left, right = part_of(inbuf, writable=False), part_of(inoutbuf, writable=True)
        check_alike(left, right)
        right.landed(fold_for(self, right).of([left.outgoing(), right.outgoing()]))


def check_alike(x: Part, out: Part, count: int | None = None) -> None:
    if x.typemap.marks != out.typemap.marks or x.typemap.size != out.typemap.size:
        names = " and ".join(marks.name_dtype(part.marks) for part in (x, out))
        raise ValueError(f"the send and receive buffers have different datatypes: {names}")
    if x.count != (expected := out.count if count is None else count):
        raise ValueError(f"the send buffer has {x.count} elements, and should have {expected}")
    marks.check_order(x.marks, out.marks)


def name_of(op: Op) -> str:
    return state_of(op, Op).constant_name or "an Op of the script's"


def fold_for(op: Op, part: Part) -> Fold:
    """On packed elements."""
    operation, typemap = state_of(op, Op), part.typemap
    if operation.users:
        combine = partial(_call_users, operation.users, part.datatype, typemap)
        return Fold(combine, typemap.size or 1, typemap.marks)
    dtypes = [dtype or _BYTES for dtype in typemap.dtypes or (0,)]
    if operation.constant_name in ("MAXLOC", "MINLOC") and typemap.elements == 2:
        fields = [_numpy_name(dtypes[0]), _numpy_name(dtypes[-1])]
        return Fold(partial(_keep_best, operation.ufunc, fields), typemap.size, typemap.marks)
    if len(dtypes) > 1 or chr(dtypes[0] >> 8) not in operation.kinds:
        what = marks.name_dtype(typemap.marks)
        raise error("OP", f"MPI.{operation.constant_name} cannot reduce {what}")
    combine = partial(_apply, operation.ufunc, _numpy_name(dtypes[0]))
    return Fold(
        combine, dtypes[0] & 0xFF, dtypes[0], None if operation.in_c < 0 else operation.in_c
    )


def _numpy_name(dtype: int) -> str:
    return f"{chr(dtype >> 8)}{dtype & 0xFF}"


def _apply(ufunc: str, dtype: str, left: memoryview, right: memoryview) -> None:
    import numpy as np

    total = np.frombuffer(right, dtype)
    with np.errstate(all="ignore"):
        total[:] = getattr(np, ufunc)(np.frombuffer(left, dtype), total)


def _keep_best(ufunc: str, fields: list[str], left: memoryview, right: memoryview) -> None:
    """Of equal values, the one with the lower index."""
    import numpy as np

    ours, theirs = (np.frombuffer(side, ",".join(fields)) for side in (left, right))
    is_tied = (ours["f0"] == theirs["f0"]) & (ours["f1"] < theirs["f1"])
    wins = getattr(np, ufunc)(ours["f0"], theirs["f0"]) | is_tied
    theirs[wins] = ours[wins]


def _call_users(
    function: Callable[..., Any], datatype: Datatype, typemap: Typemap, left: memoryview,
    right: memoryview,
) -> None:  # fmt: skip
    """It gets the elements as they lie in memory, gaps and all."""
    if typemap.is_dense and not typemap.true_lb:
        function(buffer(left), buffer(right), datatype)
        return
    count = len(right) // typemap.size
    low, high = typemap.reach(count)
    before = max(0, -low)
    spread = [buffer.allocate(before + max(high, count * typemap.extent)) for _ in range(2)]
    for packed, memory in zip((left, right), spread, strict=True):
        typemap.unpack(packed, memory.address + before)
    function(spread[0][before:], spread[1][before:], datatype)
    right[:] = typemap.pack(spread[1].address + before, count)


def _best_located(is_better: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    (ours, our_index), (theirs, their_index) = x, y
    wins = is_better(theirs, ours) or (not is_better(ours, theirs) and their_index < our_index)
    return (theirs, their_index) if wins else (ours, our_index)


_PREDEFINED = {
    "SUM": _Operation(operator.add, "add", "biufc", native.SUM),
    "MAX": _Operation(max, "maximum", "biuf", native.MAX),
    "MIN": _Operation(min, "minimum", "biuf", native.MIN),
    "PROD": _Operation(operator.mul, "multiply", "biufc"),
    "LAND": _Operation(lambda x, y: bool(x) and bool(y), "logical_and", "biu"),
    "LOR": _Operation(lambda x, y: bool(x) or bool(y), "logical_or", "biu"),
    "LXOR": _Operation(lambda x, y: bool(x) != bool(y), "logical_xor", "biu"),
    "BAND": _Operation(operator.and_, "bitwise_and", "biu"),
    "BOR": _Operation(operator.or_, "bitwise_or", "biu"),
    "BXOR": _Operation(operator.xor, "bitwise_xor", "biu"),
    "MAXLOC": _Operation(partial(_best_located, operator.gt), "greater"),
    "MINLOC": _Operation(partial(_best_located, operator.lt), "less"),
    "REPLACE": _Operation(lambda x, y: y),
    "NO_OP": _Operation(lambda x, y: x),
}
Op._define_null("OP_NULL", _Operation(lambda x, y: None))
SUM, *_ = (Op._define(name, operation) for name, operation in _PREDEFINED.items())
