"""What stays the same from a group's load to its unload, while its driver is replaced."""

from dataclasses import dataclass, field

import trio

from meshd.daemon.driver import Driver
from meshd.daemon.jobs import Jobs
from meshd.daemon.latency import Latencies
from meshd.daemon.storage.images import KeptImage
from meshd.daemon.storage.state_file import Listed


@dataclass(eq=False)
class GroupEntry:
    number: int
    driver: Driver
    previous: KeptImage | None = None  # for `rollback`
    listed: Listed | None = None  # what the state file should say, once its load is acknowledged
    is_wired: bool = False  # records may come and go, since no crash can undo its load
    changing: trio.Lock = field(default_factory=trio.Lock)  # held while its driver is replaced
    pausing: trio.CancelScope = field(default_factory=trio.CancelScope)
    resets_waiting: int = 0  # they overtake an upgrade that waits for a hold
    unlisting: trio.Lock = field(default_factory=trio.Lock)
    latencies: Latencies = field(default_factory=Latencies)

    def __post_init__(self) -> None:
        self.jobs.on_change = lambda: self.driver.feed([])

    @property
    def jobs(self) -> Jobs:
        return self.driver.jobs  # which each driver passes on to the next
