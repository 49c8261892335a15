"""What host and chip say to each other, as little-endian int32.

To the chip: the count of spikes; two words for each; then for each learning core its id, a length
and that many errors. To the host: the step, then a word for each probed neuron.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import meshd

from .wiring import CORE_AXONS, HOST_CORES

WORD = np.dtype("<i4")
MAX_ERROR = 127
MAX_REPLY_NEURONS = 2**20 // WORD.itemsize - 1  # a response holds 1 MiB, and the step takes a word


class Address(NamedTuple):
    core: int
    axon: int
    type: int = 0
    atom: int = 0

    def checked(self) -> "Address":
        ends = HOST_CORES, CORE_AXONS, 33, 1024
        for name, value, end in zip(self._fields, self, ends, strict=True):
            if not 0 <= value < end:
                raise meshd.InputError(f"a spike's {name} must be from 0 to {end - 1}, not {value}")
        return self


def pack(spikes: Iterable[Address], errors: Mapping[int, Sequence[int]]) -> bytes:
    words = [0]
    for core, axon, type, atom in map(Address.checked, spikes):
        words += core << 16 | axon, type << 16 | atom
        words[0] += 1
    for core, values in errors.items():
        words += core, len(values), *values
    return np.array(words, WORD).tobytes()


def unpack(message: bytes) -> tuple[list[Address], dict[int, list[int]]]:
    if not message or len(message) % WORD.itemsize:
        raise meshd.InputError(
            f"a message is made of int32 words, and this has {len(message)} bytes"
        )
    count, *words = np.frombuffer(message, WORD).tolist()
    if not 0 <= 2 * count <= len(words):
        raise meshd.InputError(
            f"the message counts {count} spikes, and has room for {len(words) // 2}"
        )
    pairs = zip(words[: 2 * count : 2], words[1 : 2 * count : 2], strict=True)
    spikes = [Address(*divmod(to, 1 << 16), *divmod(of, 1 << 16)).checked() for to, of in pairs]

    errors, at = {}, 2 * count
    while at < len(words):
        core, length = words[at], words[at + 1] if at + 1 < len(words) else -1
        errors[core] = words[at + 2 : (at := at + 2 + length)]
        if length < 0 or at > len(words):
            raise meshd.InputError(f"the message ends in the middle of core {core}'s errors")
        if any(abs(error) > MAX_ERROR for error in errors[core]):
            raise meshd.InputError(f"core {core}'s errors must be within ±{MAX_ERROR}")
    return spikes, errors
