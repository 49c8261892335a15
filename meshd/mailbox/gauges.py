"""Live figures that one node writes and anyone may read. They follow the ring in the control block.

No result rests on a figure that is read while it changes, so they need no ordering.
"""

from mmap import mmap

from meshd import native

MAX_COUNTERS = 16
MAX_METRICS = 64
METRIC_NAME_BYTES = 64
RECORD_SLOT_BYTES = 4096

# Indices into `Gauges.words`.
STEP = 0
_METRIC_COUNT = 1
MARK = 2  # changes as each item or record is begun
PUSH_MESSAGES = 3  # how many the node has sent

_WORDS_BYTES = 128
_COUNTERS_END = _WORDS_BYTES + 8 * MAX_COUNTERS
_VALUES_END = _COUNTERS_END + 8 * MAX_METRICS
_ROW_BYTES = _VALUES_END + METRIC_NAME_BYTES * MAX_METRICS


def control_bytes(nodes: int) -> int:
    return native.RING_BYTES + nodes * _ROW_BYTES


def record_slot(nodes: int, ticket: int, size_bytes: int) -> slice:
    """Where the control block of a program with an inbox has a ticket's records, if they fit."""
    start = control_bytes(nodes) + ticket % native.RING_ENTRIES * RECORD_SLOT_BYTES
    return slice(start, start + size_bytes)


class Gauges:
    def __init__(self, control: mmap, node: int) -> None:
        row = memoryview(control)[control_bytes(node) : control_bytes(node + 1)]
        self.words = row[:_WORDS_BYTES].cast("Q")
        self.counters = row[_WORDS_BYTES:_COUNTERS_END].cast("Q")
        self.metric_values = row[_COUNTERS_END:_VALUES_END].cast("d")
        self._metric_names = row[_VALUES_END:]

    def add_metric(self, index: int, name: str, value: float) -> None:
        self._name(index)[:] = name.encode().ljust(METRIC_NAME_BYTES, b"\0")
        self.metric_values[index] = value
        self.words[_METRIC_COUNT] = index + 1

    def metrics(self) -> dict[str, float]:
        count = min(self.words[_METRIC_COUNT], MAX_METRICS)
        names = (bytes(self._name(index)).rstrip(b"\0") for index in range(count))
        return {
            name.decode(errors="replace"): value
            for name, value in zip(names, self.metric_values, strict=False)
        }

    def _name(self, index: int) -> memoryview:
        return self._metric_names[index * METRIC_NAME_BYTES : (index + 1) * METRIC_NAME_BYTES]
