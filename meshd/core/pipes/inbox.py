"""The records that have arrived for a group, numbered from 1 in the order of their arrival.

    consumed  <=  secured  <=  received

A record is *secured* once no crash can lose it. Only then is its producer told, and only then is
it consumed. Producers share the inbox's room equally.
"""

from collections import Counter, deque
from collections.abc import Iterator

from meshd.core.invariant import invariant
from meshd.core.pipe_records import Delivery, PipeRecords, Receipt, Run
from meshd.errors import Error
from meshd.program.manifest import InboxShape

Sources = dict[str, tuple[str, int]]  # by producer: its id, and the last of its records


class Inbox:
    def __init__(self, name: str, shape: InboxShape, saved: PipeRecords, consumed: int) -> None:
        self.name, self.shape = name, shape
        self.consumed = self.secured = consumed
        self.received = saved.state.received
        self.runs = deque(it.part(consumed, it.last) for it in saved.received if it.last > consumed)
        if sum(run.count for run in self.runs) != self.received - consumed:
            raise Error("its journal lacks records that were in its inbox")
        self.sources: Sources = dict(saved.state.sources)
        self.producers: tuple[str, ...] = ()  # that are loaded
        self.times_full = self.times_empty = 0
        self._secured_sources: Sources = {}
        self._waiting: Counter[str | None] = Counter()  # of those secured, by producer
        self._to_tell: set[str | None] = set()

    def receive(self, delivery: Delivery) -> list[Run]:
        """Returns what is new. After a gap nothing is, until its producer is connected again."""
        id, through = self.sources.get(delivery.producer, ("", 0))
        through = max(through if id == delivery.id else 0, delivery.delivered)
        if delivery.after > through:
            return []
        new, was_full = [], self.received - self.consumed >= self.shape.capacity
        for theirs in delivery.runs:
            if theirs.last > through:
                part, through = theirs.part(through, theirs.last), theirs.last
                invariant(part.record_bytes == self.shape.record_bytes, "a record fits its inbox")
                new.append(Run(self.received + 1, part.count, delivery.producer, part.data))
                self.received += part.count
        self.runs += new
        self.sources[delivery.producer] = delivery.id, through
        self.times_full += not was_full and self.received - self.consumed >= self.shape.capacity
        return new

    def secure(self, through: int, sources: Sources) -> None:
        """`sources` are as they were when that record had been received."""
        for run in reversed(self.runs):
            if run.last <= self.secured:
                break
            if run.last <= through:
                self._waiting[run.peer] += run.count
        self._to_tell.update(it for it in sources if sources[it] != self._secured_sources.get(it))
        self.secured, self._secured_sources = through, sources

    def oldest(self, count: int) -> bytes:
        through, parts = self.consumed + count, []
        for run in self.runs:
            if run.first > through:
                break
            parts.append(run.part(0, through).data)
        return b"".join(parts)

    def remove(self, count: int) -> None:
        """So many have been consumed."""
        self.consumed += count
        invariant(self.consumed <= self.secured, "only a secured record is consumed")
        while self.runs and (run := self.runs[0]).first <= self.consumed:
            self._waiting[run.peer] -= min(run.last, self.consumed) + 1 - run.first
            self._to_tell.add(run.peer)
            if run.last > self.consumed:
                self.runs[0] = run.part(self.consumed, run.last)
            else:
                self.runs.popleft()
        self.times_empty += not self.runs

    def receipt_for(self, producer: str) -> Receipt:
        id, through = self._secured_sources.get(producer, (None, 0))
        share = max(1, self.shape.capacity // max(1, len(self.producers)))
        room = share - self._waiting[producer]
        return Receipt(self.name, id, through, room, self.shape.record_bytes)

    def receipts(self) -> Iterator[tuple[str, Receipt]]:
        if self._to_tell:
            to_tell, self._to_tell = self._to_tell, set()
            yield from ((it, self.receipt_for(it)) for it in self.producers if it in to_tell)
