"""`ctx`: everything that a program can ask of the runtime."""

import json
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from mmap import mmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, SupportsIndex

import numpy as np
import xxhash
from msgspec.structs import replace
from numpy.typing import DTypeLike, NDArray

from meshd.mailbox.gauges import Gauges
from meshd.mailbox.view import Array, Layout, ViewCopy, block_of
from meshd.program.curves import Curves
from meshd.program.inputs import InputQueue, Reading
from meshd.program.keeper import Keeper, SavedState
from meshd.program.pushes import Pushes
from meshd.program.settings import read_only
from meshd.program.spec import MAX_STEPS, Spec
from meshd.relay.exchange import Exchange
from meshd.relay.rounds import Rounds
from meshd.relay.stall import WaitingCall
from meshd.text import suggest

if TYPE_CHECKING:
    from typing_extensions import Buffer

Stream = int | str | tuple["Stream", ...]

_ARRAY_NAME = re.compile(r"[^\W][\w./ -]{0,199}")


@dataclass
class MemberState:
    """A member's state, which the program reaches through `Context` and the worker directly."""

    view: mmap
    reserve: Callable[[int], None]  # makes the view's first bytes usable
    layout: Layout
    gauges: Gauges
    curves: Curves
    look_up: Callable[[str], ViewCopy | None]  # another group's view as it is now
    readings: dict[str, ViewCopy] | None = None  # for a step program: as of the last hold
    blobs: dict[str, bytes] = field(default_factory=dict)  # committed beside the view
    saved: SavedState | None = None  # the commit that this launch starts from
    keeper: Keeper | None = None  # of the state outside the view
    input: InputQueue | None = None
    pushes: Pushes | None = None
    compiled_call: WaitingCall | None = None  # what a C program waits in; it has no Python frames
    constructing: bool = True
    finished: bool = False
    reads_steps: bool = False
    may_be_infinite: tuple[str, ...] = ()
    default_steps: int | None = None

    def bind(self, array: Array) -> NDArray[Any]:
        # frombuffer holds the buffer, so the mapping lasts as long as any array in it.
        memory = np.frombuffer(self.view, np.uint8, array.size_bytes, array.offset)
        return memory.view(array.dtype).reshape(array.shape)


class Context(Rounds):
    """What a program is given as `ctx`. Beside its methods, it has the attributes `config` (the
    settings), `given` (the keys that the user has set), `folder` (the program's own files) and
    `param` (from the manifest)."""

    config: Mapping[str, Any]
    given: frozenset[str]
    folder: Path
    param: int

    def __init__(self, spec: Spec, exchange: Exchange, state: MemberState) -> None:
        super().__init__(exchange)
        self.config = read_only(spec.settings)
        self.given = frozenset(spec.given)
        self.folder = Path(spec.image)
        self.param = spec.manifest.param
        self._reads = spec.manifest.reads
        self._steps = spec.steps
        self._has_inbox = bool(spec.manifest.inbox)
        self._state = state
        self._item: int | bytes | None = None  # the one being run, as an integer or JSON
        self._slot = 0
        self._counters = {name: at for at, name in enumerate(spec.manifest.counter_names)}

    @property
    def step(self) -> int:
        """The number of steps finished."""
        return self._step

    @property
    def steps(self) -> int | None:
        """`--steps`. Once read it is a setting, so a checkpoint resumes only with the same."""
        self._state.reads_steps = True
        return self._steps

    @property
    def slot(self) -> int:
        """Which of the 64 slots of `job_out` and `job_payload` belongs to this item."""
        return self._slot

    def default_steps(self, steps: int) -> None:
        """In `__init__`: how many steps to run if `--steps` is not given."""
        if not self._state.constructing:
            raise RuntimeError("default_steps must be called in __init__")
        if not 0 <= (steps := operator.index(steps)) <= MAX_STEPS:
            raise ValueError(f"default_steps takes 0 to {MAX_STEPS}, not {steps}")
        self._state.default_steps = steps

    def array(
        self,
        name: str,
        shape: SupportsIndex | Iterable[SupportsIndex],
        dtype: DTypeLike,
        *,
        local: bool = False,
        at: int | None = None,
        split: bool = False,
    ) -> NDArray[Any]:
        """A named array in the view, zero when fresh. It is equal on all members, unless it is
        `local`, or `split`: then `shape` is the whole's, and this gives our block of its rows."""
        state, dtype = self._state, np.dtype(dtype)
        if not state.constructing:
            raise RuntimeError(f"array {name!r} must be declared in __init__")
        if not _ARRAY_NAME.fullmatch(name):
            raise ValueError(f"an array's name is 1 to 200 letters, digits or '_./ -': {name!r}")
        if dtype.kind not in "biufc" or not dtype.isnative:
            raise TypeError(f"array {name!r} must hold numbers in native byte order, not {dtype}")
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        if min(lengths, default=0) < 0:
            raise ValueError(f"array {name!r} has a negative length: {lengths}")
        offset = state.layout.next_offset() if at is None else operator.index(at)
        array = Array(name, dtype.name, dtype.itemsize, lengths, offset, bool(local))
        if split:
            if local or at is not None or not lengths:
                raise ValueError(
                    f"split array {name!r} needs an axis, and takes no `local` or `at`"
                )
            block = self.rows(lengths[0])
            array = replace(array, shape=(block.stop - block.start, *lengths[1:]), rows=lengths[0])
        elif at is not None:
            state.layout.check_fixed(array)
        state.layout.add(array)
        state.reserve(array.end)
        return state.bind(array)

    def rows(self, n: SupportsIndex) -> slice:
        """The part of `range(n)` that this rank holds of a split array with `n` rows."""
        if (length := operator.index(n)) < 0:
            raise ValueError(f"rows takes a length, not {length}")
        return block_of(length, self.size, self.rank)

    def rng(
        self, stream: Stream | None = None, *, step: int | None = None
    ) -> "np.random.Generator":
        """A new generator that depends only on the seed, the step and the stream (the rank).
        In a job, the item stands for both the step and the rank."""
        when: Stream = self._step if step is None else step
        if (item := self._item) is not None:
            spelled = json.dumps(
                item if isinstance(item, int) else json.loads(item), sort_keys=True
            )
            when, stream = (spelled, when), 0 if stream is None else stream
        key = self.config["seed"], when, self.rank if stream is None else stream
        return np.random.Generator(np.random.PCG64(xxhash.xxh3_128_intdigest(_spell(key).encode())))

    def metric(self, name: str, value: SupportsFloat) -> None:
        """Add a point to a curve, at this step."""
        curves = self._state.curves
        if name in curves.by_name and not curves.on_not_finite:
            curves.by_name[name].add(self._step, float(value))  # one call less, in most steps
        else:
            curves.record(name, self._step, float(value))

    def count(self, name: str, n: int = 1) -> int:
        """Add to one of the manifest's counters, which are u64. Returns its new value."""
        if name not in self._counters:
            raise ValueError(
                f"no counter {name!r} in program.toml's `counters`; {suggest(name, self._counters)}"
            )
        counters, at = self._state.gauges.counters, self._counters[name]
        counters[at] = (counters[at] + operator.index(n)) % 2**64
        return counters[at]

    def read(self, name: str) -> Reading | None:
        """A read-only copy of the view of a group that the manifest `reads`, if it is loaded."""
        if name not in self._reads:
            raise ValueError(f"add {name!r} to `reads` in program.toml to read its view")
        readings = self._state.readings
        copy = self._state.look_up(name) if readings is None else readings.get(name)
        return None if copy is None else Reading(copy)

    def take_input(self, max_bytes: int | None = None) -> bytes:
        """Remove and return what `meshd input` has queued, which may be nothing."""
        if self._state.input is None:
            raise ValueError("take_input needs `input` in program.toml, and is not for __init__")
        return self._state.input.take(max_bytes)

    def push(self, record: "Buffer | NDArray[Any] | np.generic", to: str | None = None) -> None:
        """Send a record to one of the manifest's `feeds`, or to all, and to followers. Only rank
        0's pushes count. Where there is no room, meshd holds the next step back."""
        if self._state.pushes is None or self._item is not None:
            raise RuntimeError("push belongs in init, step, task, request or consume")
        self._state.pushes.add(record, to, self._step)

    def finish(self) -> None:
        """End the group after this step. All members call it in the same step."""
        if self._item is not None:
            raise RuntimeError("an item cannot finish its group")
        self._state.finished = True


def _spell(stream: Stream) -> str:
    """Different streams never have the same spelling, and numpy's integers spell as Python's."""
    if isinstance(stream, tuple):
        return f"({','.join(map(_spell, stream))})"
    if isinstance(stream, str):
        return f"{len(stream)}:{stream}"
    return str(operator.index(stream))
