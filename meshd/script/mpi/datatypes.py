"""MPI.Datatype."""

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod
from operator import index
from typing import Any, Self

from meshd.script.mpi import constants, external
from meshd.script.mpi.constants import (
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_DFLT_DARG,
    DISTRIBUTE_NONE,
    ORDER_C,
)
from meshd.script.mpi.errors import error
from meshd.script.mpi.foreign import Region, region_of
from meshd.script.mpi.handles import CONSTANTS, NamedHandle, State, state_of
from meshd.script.mpi.predefined import ALIASES, BASICS, NAMES_BY_CODE, PAIRS, Basic, fortran_kind
from meshd.script.mpi.typemaps import Block, Typemap, grid, strided


class Recipe(State):
    """A datatype's typemap, and how that was made."""

    basic: Basic | None = None
    layout: bytes | None = None  # for the shortcuts, once it has been used without them

    def __init__(
        self, typemap: Typemap, combiner: str, base: "Recipe | None" = None, **arguments: Any
    ) -> None:
        self.typemap = typemap
        self.combiner = combiner
        self.base = base
        self.arguments = arguments
        self.is_committed = self.is_predefined

    @property
    def is_predefined(self) -> bool:
        return self.combiner == "NAMED" or self.combiner.startswith("F90")

    def handle(self) -> "Datatype":
        """For a user, who may free it unless it is predefined."""
        if self.is_predefined:
            return Datatype._of(self)
        copy = Recipe(self.typemap, self.combiner, self.base, **self.arguments)
        copy.basic, copy.is_committed = self.basic, self.is_committed
        return Datatype._of(copy)


def _numbers(values: Iterable[int], like: Sequence[int] | None = None) -> list[int]:
    numbers = list(map(index, values))
    if like is not None and len(numbers) != len(like):
        raise ValueError(f"expected {len(like)} numbers, not {len(numbers)}")
    return numbers


def _counts(*values: int) -> list[int]:
    if min(counts := _numbers(values), default=0) < 0:
        raise error("COUNT", f"a count cannot be {min(counts)}")
    return counts


class Datatype(NamedHandle[Recipe]):
    _error = "TYPE"

    @property
    def _map(self) -> Typemap:
        return self._live.typemap

    def Get_size(self) -> int:
        return self._map.size

    def Get_extent(self) -> tuple[int, int]:
        return self._map.lb, self._map.extent

    def Get_true_extent(self) -> tuple[int, int]:
        return self._map.true_lb, self._map.true_ub - self._map.true_lb

    size = property(Get_size)
    extent = property(lambda self: self._map.extent)
    lb, ub = property(lambda self: self._map.lb), property(lambda self: self._map.ub)
    true_extent = property(lambda self: self.Get_true_extent()[1])
    true_lb = property(lambda self: self._map.true_lb)
    true_ub = property(lambda self: self._map.true_ub)

    def Commit(self) -> Self:
        self._live.is_committed = True
        return self

    def Free(self) -> None:
        if self._live.is_predefined:
            raise error("TYPE", "a predefined datatype cannot be freed")
        super().Free()

    def free(self) -> None:
        if not self._mpi.is_predefined:
            self.Free()
        self._release()

    # Constructors.

    def _derive(self, typemap: Typemap, combiner: str, **arguments: Any) -> Self:
        return self._of(Recipe(typemap, combiner, self._mpi, **arguments))

    def Dup(self) -> Self:
        copy = self._derive(self._map, "DUP")
        copy._mpi.basic, copy._mpi.is_committed = self._mpi.basic, self._mpi.is_committed
        self._copy_attributes(copy._mpi)
        return copy

    Create_dup = Dup

    def Create_contiguous(self, count: int) -> Self:
        return self._derive(strided(self._map, 1, _counts(count)[0], 0), "CONTIGUOUS", count=count)

    def _vector(self, combiner: str, unit: int, count: int, blocklength: int, stride: int) -> Self:
        count, blocklength = _counts(count, blocklength)
        typemap = strided(self._map, count, blocklength, index(stride) * unit)
        return self._derive(typemap, combiner, count=count, blocklength=blocklength, stride=stride)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("VECTOR", self.extent, count, blocklength, stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("HVECTOR", 1, count, blocklength, stride)

    def _indexed(
        self, combiner: str, unit: int, lengths: Iterable[int], starts: Iterable[int]
    ) -> Self:
        lengths = _counts(*lengths)
        starts, child = _numbers(starts, lengths), self._map
        blocks = (Block(child, n, (at * unit,)) for n, at in zip(lengths, starts, strict=True))
        return self._derive(
            Typemap.of(blocks), combiner, blocklengths=lengths, displacements=starts
        )

    def Create_indexed(self, blocklengths: Iterable[int], displacements: Iterable[int]) -> Self:
        return self._indexed("INDEXED", self.extent, blocklengths, displacements)

    def Create_hindexed(self, blocklengths: Iterable[int], displacements: Iterable[int]) -> Self:
        return self._indexed("HINDEXED", 1, blocklengths, displacements)

    def _blocks(self, combiner: str, unit: int, length: int, starts: Iterable[int]) -> Self:
        starts = _numbers(starts)
        typemap = Typemap.of([Block(self._map, _counts(length)[0], [at * unit for at in starts])])
        return self._derive(typemap, combiner, blocklength=length, displacements=starts)

    def Create_indexed_block(self, blocklength: int, displacements: Iterable[int]) -> Self:
        return self._blocks("INDEXED_BLOCK", self.extent, blocklength, displacements)

    def Create_hindexed_block(self, blocklength: int, displacements: Iterable[int]) -> Self:
        return self._blocks("HINDEXED_BLOCK", 1, blocklength, displacements)

    @classmethod
    def Create_struct(
        cls,
        blocklengths: Iterable[int],
        displacements: Iterable[int],
        datatypes: Iterable["Datatype"],
    ) -> Self:
        lengths, recipes = _counts(*blocklengths), [state_of(it, Datatype) for it in datatypes]
        starts = _numbers(displacements, lengths)
        parts = zip(recipes, lengths, starts, strict=True)
        typemap = Typemap.of([Block(it.typemap, n, (at,)) for it, n, at in parts], is_padded=True)
        return cls._of(
            Recipe(typemap, "STRUCT", blocklengths=lengths, displacements=starts, datatypes=recipes)
        )

    def Create_subarray(
        self,
        sizes: Iterable[int],
        subsizes: Iterable[int],
        starts: Iterable[int],
        order: int = ORDER_C,
    ) -> Self:
        sizes = _numbers(sizes)
        subsizes, starts = _numbers(subsizes, sizes), _numbers(starts, sizes)
        axes = []
        for size, subsize, start in zip(sizes, subsizes, starts, strict=True):
            if not 0 <= start <= start + subsize <= size:
                raise error("ARG", f"a subarray of {subsizes} at {starts} is not within {sizes}")
            axes.append((size, [range(start, start + subsize)]))
        typemap = grid(self._map, axes[::-1] if order == ORDER_C else axes)
        return self._derive(
            typemap, "SUBARRAY", sizes=sizes, subsizes=subsizes, starts=starts, order=order
        )

    def Create_darray(
        self, size: int, rank: int, gsizes: Iterable[int], distribs: Iterable[int],
        dargs: Iterable[int], psizes: Iterable[int], order: int = ORDER_C,
    ) -> Self:  # fmt: skip
        gsizes = _numbers(gsizes)
        distribs, dargs, psizes = (_numbers(it, gsizes) for it in (distribs, dargs, psizes))
        if prod(psizes) != size or not 0 <= rank < size:
            raise error("ARG", f"rank {rank} of {size} is not on a grid of {psizes}")
        axes = []
        for axis, (length, how, block) in enumerate(zip(gsizes, distribs, dargs, strict=True)):
            count, place = psizes[axis], rank // prod(psizes[axis + 1 :]) % psizes[axis]
            if how == DISTRIBUTE_NONE:
                block, place = length, 0
            elif block == DISTRIBUTE_DFLT_DARG:
                block = -(-length // count) if how == DISTRIBUTE_BLOCK else 1
            firsts = range(place * block, length, max(1, count * block))
            axes.append((length, [range(first, min(first + block, length)) for first in firsts]))
        return self._derive(
            grid(self._map, axes[::-1] if order == ORDER_C else axes), "DARRAY", size=size,
            rank=rank, gsizes=gsizes, distribs=distribs, dargs=dargs, psizes=psizes, order=order,
        )  # fmt: skip

    def Create_resized(self, lb: int, extent: int) -> Self:
        return self._derive(
            self._map.resized(index(lb), index(extent)), "RESIZED", lb=lb, extent=extent
        )

    @classmethod
    def Get_value_index(cls, value: "Datatype", index: "Datatype") -> Self:
        names = tuple(state_of(it, Datatype).constant_name for it in (value, index))
        pair = next((name for name, parts in PAIRS.items() if parts == names), "DATATYPE_NULL")
        return cls._of(CONSTANTS[pair]._mpi)

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        return cls._of(_fortran("INTEGER", None, r))

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        return cls._of(_fortran("REAL", p, r))

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        return cls._of(_fortran("COMPLEX", p, r))

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        for kind in ("LOGICAL", "INTEGER", "REAL", "COMPLEX"):
            if typeclass == getattr(constants, f"TYPECLASS_{kind}") and f"{kind}{size}" in BASICS:
                return cls._of(CONSTANTS[f"{kind}{size}"]._mpi)
        raise error("ARG", f"no datatype of that class has {size} bytes")

    # Decoding.

    def decode(self) -> tuple["Datatype", str, dict[str, Any]]:
        recipe = self._live
        if recipe.combiner == "NAMED":
            return self, "NAMED", {}
        arguments = {k: list(v) if isinstance(v, list) else v for k, v in recipe.arguments.items()}
        if "datatypes" in arguments:
            arguments["datatypes"] = [it.handle() for it in arguments["datatypes"]]
        return recipe.base.handle() if recipe.base else DATATYPE_NULL, recipe.combiner, arguments

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list["Datatype"]]:
        base, combiner, arguments = self.decode()
        if combiner == "NAMED":
            raise error("TYPE", "a predefined datatype has no contents")
        datatypes = arguments.pop("datatypes", [base] if base else [])
        in_bytes = {"lb", "extent"}
        if combiner.startswith("H") or combiner == "STRUCT":
            in_bytes = {"stride", "displacements"}
        lists = [value for value in arguments.values() if isinstance(value, list)]
        integers, addresses = list[int](), list[int]()
        for name, value in arguments.items():
            if lists and (value is lists[0] or name == "blocklength"):  # its length comes first
                integers.append(len(lists[0]))
                lists = []
            values = value if isinstance(value, list) else [value]
            (addresses if name in in_bytes else integers).extend(values)
        return integers, addresses, [], datatypes

    def Get_envelope(self) -> tuple[int, ...]:
        lengths = (
            (0, 0, 0, 0) if self.is_named else (len(it) for it in list[Any](self.Get_contents()))
        )
        return *lengths, self.combiner

    envelope, contents = property(Get_envelope), property(Get_contents)
    combiner = property(lambda self: getattr(constants, f"COMBINER_{self._live.combiner}"))
    is_named = property(lambda self: self._mpi.combiner == "NAMED")
    is_predefined = property(lambda self: self._mpi.is_predefined)

    def _reduce(self) -> tuple[Any, ...]:
        return _make_again, (type(self), *self.decode())

    # As numpy's types.

    def tocode(self) -> str:
        if not (basic := self._mpi.basic) or not basic.char:
            raise ValueError("this datatype has no type code")
        return basic.char

    @classmethod
    def fromcode(cls, code: str) -> Self:
        if code not in NAMES_BY_CODE:
            raise ValueError(f"no datatype has the type code {code!r}")
        return cls._of(CONSTANTS[NAMES_BY_CODE[code]]._mpi)

    @property
    def typechar(self) -> str:
        return ((basic := self._mpi.basic) and basic.char) or ("V" if self else "")

    @property
    def typestr(self) -> str:
        basic = self._mpi.basic
        return basic.typestr if basic and basic.char else f"V{self.extent}" if self else ""

    # Packing.

    def Pack_size(self, count: int, comm: object) -> int:
        return count * self._map.size

    def _packing(
        self, spread: object, packed: object, position: int, packs: bool, datarep: str | None = None
    ) -> tuple[Region, int, memoryview]:
        ours, theirs = region_of(spread, writable=not packs), region_of(packed, writable=packs)
        count = ours.size // self.extent if self.extent > 0 else 0
        low, high = self._map.reach(count)
        if count and (low < 0 or high > ours.size):
            raise error("BUFFER", "the datatype reaches outside the buffer")
        size = count * self.size if datarep is None else self.Pack_external_size(datarep, count)
        if not 0 <= position <= theirs.size - size:
            raise error("TRUNCATE", f"the packed buffer has no {size} bytes at {position}")
        return ours, count, theirs.view(position, size)

    def Pack(self, inbuf: object, outbuf: object, position: int, comm: object) -> int:
        spread, count, packed = self._packing(inbuf, outbuf, position, True)
        packed[:] = self._map.pack(spread.address, count)
        return position + len(packed)

    def Unpack(self, inbuf: object, position: int, outbuf: object, comm: object) -> int:
        spread, _, packed = self._packing(outbuf, inbuf, position, False)
        self._map.unpack(packed, spread.address)
        return position + len(packed)

    def Pack_external_size(self, datarep: str, count: int) -> int:
        return external.size_of(datarep, self._map, count)

    def Pack_external(self, datarep: str, inbuf: object, outbuf: object, position: int) -> int:
        spread, count, packed = self._packing(inbuf, outbuf, position, True, datarep)
        ours = self._map.pack(spread.address, count)
        packed[:] = external.convert(ours, self._map, count, outwards=True)
        return position + len(packed)

    def Unpack_external(self, datarep: str, inbuf: object, position: int, outbuf: object) -> int:
        spread, count, packed = self._packing(outbuf, inbuf, position, False, datarep)
        self._map.unpack(external.convert(packed, self._map, count, outwards=False), spread.address)
        return position + len(packed)


def _make_again(cls: type[Datatype], base: Datatype, combiner: str, arguments: Any) -> Datatype:
    return cls._of(getattr(base, f"Create_{combiner.lower()}")(**arguments).Commit()._mpi)


@cache
def _fortran(kind: str, precision: int | None, range: int) -> Recipe:
    like = CONSTANTS[fortran_kind(kind, precision, range)]._mpi
    arguments = {"r": range} if precision is None else {"p": precision, "r": range}
    recipe = Recipe(like.typemap, f"F90_{kind}", None, **arguments)
    recipe.basic = like.basic
    return recipe


def _define_all() -> None:
    for name, basic in BASICS.items():
        recipe = Recipe(Typemap.basic(basic.dtype, basic.size, basic.alignment), "NAMED")
        recipe.basic = basic
        Datatype._define(name, recipe)
    for name, parts in PAIRS.items():
        value, position = (CONSTANTS[part]._map for part in parts)
        blocks = Block(value, 1, (0,)), Block(position, 1, (max(value.size, position.alignment),))
        Datatype._define(name, Recipe(Typemap.of(blocks, is_padded=True), "NAMED"))
    CONSTANTS.update({alias: CONSTANTS[name] for alias, name in ALIASES.items()})


DATATYPE_NULL = Datatype._define_null("DATATYPE_NULL", Recipe(Typemap(), "NAMED"))
_define_all()
