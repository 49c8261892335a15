"""Carries records and receipts between a daemon's groups."""

from collections import deque

from meshd.core import actions, events
from meshd.core.pipes.topology import find_deadlock, find_misfit, misfit
from meshd.daemon.driver import Driver
from meshd.errors import Error, InputError
from meshd.program.manifest import Manifest
from meshd.program.spec import Spec


class Plumbing:
    def __init__(self) -> None:
        self._wired: dict[str, Driver] = {}
        self._pipes: set[tuple[str, str]] = set()  # each a producer and its consumer
        self._mail: deque[tuple[Driver, events.Event]] = deque()
        self._is_carrying = self._may_be_stuck = False

    def check(self, spec: Spec, drivers: dict[str, Driver]) -> None:
        """Raises unless a group that is being loaded or upgraded fits the others."""
        name, inbox = spec.name, spec.manifest.inbox_shape
        manifests = {other: driver.spec.manifest for other, driver in drivers.items()}
        if reason := find_misfit(name, manifests | {name: spec.manifest}):
            raise InputError(reason)
        for other, driver in drivers.items():
            outbox = driver.group.pipes.outbox
            if not inbox or name not in outbox.feeds:
                continue
            if (size := outbox.odd_size_for(name, inbox.record_bytes)) is not None:
                raise InputError(
                    f"size mismatch: {other} has pushed a record of {size} bytes for {name}, whose "
                    f"inbox takes {inbox.record_bytes}"
                )

    def rewire(self, drivers: dict[str, Driver]) -> None:
        """These are now all the groups whose loads have been acknowledged."""
        self._wired = {
            name: driver
            for name, driver in drivers.items()
            if _has_pipes(driver.spec.manifest) and driver.opened.is_set() and not driver.stranded
        }
        self._pipes = {
            (name, feed.consumer)
            for name, driver in self._wired.items()
            for feed in driver.spec.manifest.feed_shapes
            if (other := self._wired.get(feed.consumer))
            and not misfit(name, feed, other.spec.manifest)
        }
        was_carrying, self._is_carrying = self._is_carrying, True
        for name, driver in self._wired.items():
            producers = tuple(sorted(it for it, consumer in self._pipes if consumer == name))
            driver.feed([events.Wired(producers, {})])
        for name, driver in self._wired.items():
            inboxes = {
                consumer: (name, consumer) in self._pipes
                and self._wired[consumer].group.pipes.inbox
                for consumer in driver.group.pipes.outbox.feeds
            }
            receipts = {to: it.receipt_for(name) if it else None for to, it in inboxes.items()}
            driver.feed([events.Wired(None, receipts)])
        self._is_carrying = was_carrying
        self.carry()

    def post(self, sender: Driver, action: actions.PipeAction) -> None:
        """It is carried once its sender has carried out all of its actions."""
        if self._wired.get(name := sender.spec.name) is not sender:
            return
        match action:
            case actions.Deliver(consumer, delivery) if (name, consumer) in self._pipes:
                self._mail.append((self._wired[consumer], events.Delivered(delivery)))
            case actions.SendReceipt(producer, receipt) if (producer, name) in self._pipes:
                self._mail.append((self._wired[producer], events.Receipted(receipt)))
            case actions.StuckBehindInboxes():
                self._may_be_stuck = True

    def carry(self) -> None:
        if self._is_carrying:
            return
        self._is_carrying = True
        try:
            while self._mail or self._may_be_stuck:
                if self._mail:
                    driver, event = self._mail.popleft()
                    driver.feed([event])
                else:
                    self._look_for_deadlock()
        finally:
            self._is_carrying = False

    def _look_for_deadlock(self) -> None:
        self._may_be_stuck = False
        waits = {name: driver.group.stuck_behind for name, driver in self._wired.items()}
        if found := find_deadlock(waits):
            names, story = found
            cycle = [self._wired[name] for name in names]
            if untried := [it for it in cycle if not it.group.pipes.is_in_full_cycle]:
                self._mail += ((driver, events.InFullCycle()) for driver in untried)
            else:
                self._mail += ((driver, events.Abort(Error(story))) for driver in cycle)
            self._may_be_stuck = True


def _has_pipes(manifest: Manifest) -> bool:
    return bool(manifest.inbox or manifest.feeds)
