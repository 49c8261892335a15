"""`MPI.pickle`: how objects become messages. A script may swap its functions."""

import pickle as standard
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from meshd.script.mpi.memory import buffer

_THRESHOLD_BYTES = 256 << 10  # a shorter buffer stays within the pickle


class Pickle:
    def __init__(
        self, dumps: Callable[..., Any] | None = None, loads: Callable[[Any], Any] | None = None,
        protocol: int | None = None, threshold: int | None = None,
    ) -> None:  # fmt: skip
        self._dumps: Callable[..., Any] = dumps or standard.dumps
        self._loads = loads or standard.loads
        self.PROTOCOL = protocol
        self.THRESHOLD = threshold

    @property
    def PROTOCOL(self) -> int | None:
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        if protocol is None and self._dumps is standard.dumps:
            protocol = standard.HIGHEST_PROTOCOL
        self._protocol = protocol
        # With the standard functions, these two cost no call in Python.
        self.encode: Callable[[object], Any] = self.dumps
        self.decode: Callable[[Any], Any] = self.loads
        if (self._dumps, self._loads) == (standard.dumps, standard.loads):
            self.encode, self.decode = partial(standard.dumps, protocol=protocol), standard.loads

    @property
    def THRESHOLD(self) -> int | None:
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = _THRESHOLD_BYTES if threshold is None else threshold

    def dumps(self, obj: object) -> Any:
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def loads(self, data: Any) -> Any:
        return self._loads(data if self._loads is standard.loads else bytes(data))

    def dumps_oob(self, obj: object) -> tuple[bytes, list[buffer]]:
        def is_short(found: list[buffer], part: standard.PickleBuffer) -> bool:
            if part.raw().nbytes >= self._threshold:
                found.append(buffer(part.raw()))
            return part.raw().nbytes < self._threshold

        buffers: list[buffer] = []
        protocol = max(self._protocol or 5, 5)
        return standard.dumps(obj, protocol, buffer_callback=partial(is_short, buffers)), buffers

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return standard.loads(data, buffers=buffers)


pickle = Pickle()
