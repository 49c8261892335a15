"""The outcomes that depend on timing: wildcard receives, probes and tests.

They are logged in memory that outlasts the rank, so a recovery repeats them, and what the script
has printed stays true. Choices are numbered. The log has how many were made, and the outcome of
each that had one; the others were polls that failed.

A redo may depart from the log, if the script acts on the time. So it waits for a logged outcome
only a few times as long as the first run did, and then drops the rest.
"""

import time
from zlib import crc32

LOG_BYTES = 8 << 20  # once it is full, later choices are made afresh in a recovery
_LEAST_PATIENCE_S = 2.0
_PATIENCE = 3  # times what the outcome took at first

_MADE, _COUNT, _FIRST_ENTRY = range(3)  # in words. An entry is a number, an outcome and a delay
_ENTRY_WORDS = 3


class Choices:
    def __init__(self) -> None:
        self.made = 0
        self.seed: int | None = None  # with one, timing decides nothing and nothing is logged
        self.expected: dict[
            int, tuple[int, int]
        ] = {}  # by number: the outcome, and its delay in µs
        self._made_before = 0
        self._last_s = 0.0

    def attach(self, log: memoryview) -> None:
        """At the start of an epoch. The log has what followed the snapshot, if anything."""
        self._words = words = log.cast("q")
        entries = words[_FIRST_ENTRY : _FIRST_ENTRY + words[_COUNT] * _ENTRY_WORDS].tolist()
        outcomes = zip(entries[1::_ENTRY_WORDS], entries[2::_ENTRY_WORDS], strict=True)
        self.expected = dict(zip(entries[::_ENTRY_WORDS], outcomes, strict=True))
        self._made_before = words[_MADE]
        self._last_s = time.monotonic()

    @property
    def _is_full(self) -> bool:
        return _FIRST_ENTRY + (self._words[_COUNT] + 1) * _ENTRY_WORDS > len(self._words)

    def take_number(self) -> int:
        self.made += 1
        if self.made > self._made_before and self.seed is None and not self._is_full:
            self._words[_MADE] = self.made
        return self.made

    def failed_before(self, number: int) -> bool:
        return number <= self._made_before and number not in self.expected

    def record(self, number: int, outcome: int) -> None:
        now_s = time.monotonic()
        if not self.expected.pop(number, None) and self.seed is None:
            self._append(number, outcome, int((now_s - self._last_s) * 1e6))
        self._last_s = now_s

    def _append(self, *entry: int) -> None:
        if not self._is_full:
            for at, word in enumerate(entry, _FIRST_ENTRY + self._words[_COUNT] * _ENTRY_WORDS):
                self._words[at] = word
            self._words[_COUNT] += 1

    def restart_log(self) -> None:
        """After a snapshot, which may have been taken in the middle of a redo."""
        self._words[_COUNT] = 0
        for number, (outcome, delay_us) in self.expected.items():
            self._append(number, outcome, delay_us)
        self._words[_MADE] = max(self.made, self._made_before)

    def drop_if_departed(self) -> bool:
        _, delay_us = next(iter(self.expected.values()))
        if time.monotonic() - self._last_s < _LEAST_PATIENCE_S + _PATIENCE * delay_us / 1e6:
            return False
        self.expected.clear()
        self._made_before = 0
        self.restart_log()
        return True

    def pick(self, number: int, rank: int, options: list[int]) -> int:
        """By the seed."""
        mixed = crc32(f"{self.seed} {rank} {number}".encode()) * 0x9E3779B97F4A7C15 >> 40
        return sorted(options)[mixed % len(options)]
