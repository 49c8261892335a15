"""The records that a group has pushed, numbered from 1.

    kept_after  <=  delivered  <=  sent  <=  released  <=  last

A record is *released* once no crash can undo it. Only then do consumers and followers get it.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from meshd.core.pipe_records import Delivery, PipeRecords, Receipt, Run
from meshd.errors import Code, Error, InputError
from meshd.program.manifest import FeedShape
from meshd.program.pushes import PushedRun

LEAST_KEPT_RECORDS = 1024  # for followers, whatever their size
MOST_KEPT_RECORDS = 65_536
_KEPT_BYTES = 8 << 20  # beyond the least
_TRIM_AT_RECORDS = 4096  # trim only after this many new records, or `_KEPT_BYTES` of them
_RUN_BYTES = 200  # what one costs in memory, beside its records


@dataclass
class Feed:
    shape: FeedShape
    delivered: int
    sent: int = 0
    on_their_way: int = 0  # how many records for it there are past `delivered`
    on_their_way_bytes: int = 0
    receipt: Receipt | None = None  # the last, unless its consumer is not loaded

    @property
    def room(self) -> int:
        return self.receipt.room - self.on_their_way if self.receipt else 0

    @property
    def record_bytes(self) -> int | None:
        return (self.receipt.record_bytes if self.receipt else None) or self.shape.record_bytes

    @property
    def excess_bytes(self) -> int:
        """What waits for its consumer, beyond the room that that has."""
        room = self.receipt.room if self.receipt else 0
        return self.on_their_way_bytes - room * (self.record_bytes or 0)

    def takes(self, to: str | None) -> bool:
        return to is None or to == self.shape.consumer


class Outbox:
    def __init__(self, name: str, shapes: list[FeedShape], saved: PipeRecords) -> None:
        self.name, self.id, self.last = name, saved.state.id, saved.state.pushed
        is_whole = saved.pushed and saved.pushed[-1].last == self.last
        self.runs = list(saved.pushed) if is_whole else []
        self.released = self.kept_after = self.runs[0].first - 1 if self.runs else self.last
        self.size_bytes = sum(map(_cost, self.runs))
        self.feeds: dict[str, Feed] = {}
        self._trimmed_at = 0, 0  # what `last` and `size_bytes` were
        delivered = saved.state.delivered
        for shape in shapes:
            feed = self.feeds[shape.consumer] = Feed(
                shape, delivered.get(shape.consumer, self.last)
            )
            if feed.delivered < self.kept_after:
                raise Error(f"its journal lacks records that {shape.consumer} has yet to get")
            self._count(feed, feed.delivered, self.last, +1)

    def between(self, after: int, through: int) -> Iterator[Run]:
        """Of those that are kept."""
        start = max(0, bisect_right(self.runs, after + 1, key=attrgetter("first")) - 1)
        for index in range(start, len(self.runs) if after < through else 0):
            if (run := self.runs[index]).first > through:
                break
            if run.last > after:
                yield run.part(after, through)

    def _count(self, feed: Feed, after: int, through: int, sign: int) -> None:
        for run in self.between(after, through):
            if feed.takes(run.peer):
                feed.on_their_way += sign * run.count
                feed.on_their_way_bytes += sign * _cost(run)

    # Pushing.

    def add(self, pushed: PushedRun, after: int) -> Run | None:
        """The records that follow number `after`. Returns those that are new."""
        run = Run(after + 1, pushed.count, pushed.to, pushed.data)
        if after < self.last:
            self._compare(run)
            if run.last <= self.last:
                return None
            run = run.part(self.last, run.last)
        feeds = [feed for feed in self.feeds.values() if feed.takes(run.peer)]
        for feed in feeds:
            if feed.record_bytes not in (None, run.record_bytes):
                raise _wrong_size(feed, run.record_bytes)
        for feed in feeds:
            feed.on_their_way += run.count
            feed.on_their_way_bytes += _cost(run)
        self.runs.append(run)
        self.last, self.size_bytes = run.last, self.size_bytes + _cost(run)
        return run

    def _compare(self, again: Run) -> None:
        for first in self.between(again.first - 1, again.last):
            if (second := again.part(first.first - 1, first.last)) != first:
                pairs = enumerate(zip(first.records(), second.records(), strict=True))
                index = next((index for index, (old, new) in pairs if old != new), 0)
                raise changed_in_a_recovery(f"another record {first.first + index}")

    # Consumers.

    def connect(self, receipts: dict[str, Receipt | None]) -> None:
        """Whatever was sent before may have been lost. A consumer that a waiting record does not
        fit is left out, and that is raised."""
        misfit = None
        for consumer in filter(self.feeds.__contains__, receipts):
            feed, receipt = self.feeds[consumer], receipts[consumer]
            feed.receipt, feed.sent = receipt, feed.delivered
            if receipt:
                self.take_receipt(receipt)
                if (size := self.odd_size_for(consumer, feed.record_bytes)) is not None:
                    misfit, feed.receipt = _wrong_size(feed, size), None
        if misfit:
            raise misfit

    def delivered_for(self, shapes: list[FeedShape]) -> dict[str, int]:
        """For new code with these feeds. If it has only renamed one, its records go with it."""
        delivered = {name: feed.delivered for name, feed in self.feeds.items()}
        added = [shape.consumer for shape in shapes if shape.consumer not in self.feeds]
        for name in sorted(self.feeds.keys() - {shape.consumer for shape in shapes}):
            if not (feed := self.feeds[name]).on_their_way:
                continue
            is_named = any(run.peer == name for run in self.between(feed.delivered, self.last))
            if is_named or len(added) != 1:
                raise InputError(
                    f"{feed.on_their_way:,} records of {self.name} wait for {name}, which the new "
                    f"code does not feed; let {name} take them first, or unload {self.name}"
                )
            delivered[added.pop()] = feed.delivered
        return delivered

    def take_receipt(self, receipt: Receipt) -> None:
        if (feed := self.feeds.get(receipt.consumer)) and feed.receipt:
            feed.receipt = receipt
            if receipt.id == self.id and receipt.through > feed.delivered:
                if receipt.through > self.last:
                    raise Error(
                        f"{receipt.consumer} has its records up to {receipt.through}, and its own "
                        f"journal ends at {self.last}; unload it, and load it again"
                    )
                self._count(feed, feed.delivered, receipt.through, -1)
                feed.delivered = receipt.through

    def deliveries(self) -> Iterator[tuple[str, Delivery]]:
        for consumer, feed in self.feeds.items():
            if not feed.on_their_way:
                feed.delivered = max(feed.delivered, self.released)
                feed.on_their_way_bytes = 0
            elif feed.receipt and (after := max(feed.sent, feed.delivered)) < self.released:
                runs = [it for it in self.between(after, self.released) if feed.takes(it.peer)]
                if runs:
                    feed.sent = runs[-1].last
                    yield consumer, Delivery(self.name, self.id, feed.delivered, after, runs)

    def odd_size_for(self, consumer: str, record_bytes: int | None) -> int | None:
        """That of a record which waits for it, and would not fit."""
        feed = self.feeds[consumer]
        runs = (run for run in self.between(feed.delivered, self.last) if feed.takes(run.peer))
        sizes = (run.record_bytes for run in runs)
        return next((size for size in sizes if record_bytes not in (None, size)), None)

    # Followers.

    def page(self, after: int, most_records: int, most_bytes: int) -> list[bytes]:
        if after < self.kept_after:
            raise InputError(
                f"record {after + 1} of {self.name} is no longer kept: a follower must keep up, "
                f"and the oldest is now {self.kept_after + 1}",
                Code.NOT_FOUND,
            )
        records: list[bytes] = []
        for run in self.between(after, min(self.released, after + most_records)):
            records += run.records()
            if (most_bytes := most_bytes - len(run.data)) <= 0:
                break
        return records

    def trim(self, needed_after: int) -> None:
        """A recovery may push the records after that one again."""
        last, size_bytes = self._trimmed_at
        if self.last - last < _TRIM_AT_RECORDS and self.size_bytes - size_bytes < _KEPT_BYTES:
            return
        delivered = (feed.delivered for feed in self.feeds.values())
        through, count = min(needed_after, self.released - LEAST_KEPT_RECORDS, *delivered), 0
        for run in self.runs:
            is_welcome = self.size_bytes <= _KEPT_BYTES and run.last > self.last - MOST_KEPT_RECORDS
            if is_welcome or run.last > through:
                break
            count, self.kept_after = count + 1, run.last
            self.size_bytes -= _cost(run)
        del self.runs[:count]
        self._trimmed_at = self.last, self.size_bytes


def _cost(run: Run) -> int:
    return len(run.data) + _RUN_BYTES


def _wrong_size(feed: Feed, record_bytes: int) -> Error:
    return Error(
        f"it pushed a record of the wrong size: {record_bytes} bytes, where the inbox of "
        f"{feed.shape.consumer} takes {feed.record_bytes}"
    )


def changed_in_a_recovery(what: str) -> Error:
    return Error(
        f"a restart changes what it pushes: run again, it pushed {what} than the first time, and a "
        "record that has left cannot change. Most likely the program reads the clock, draws "
        "unseeded random numbers, or keeps state outside its arrays. To bring in values from "
        "outside, push them from a program that has neither `step` nor `inbox`."
    )
