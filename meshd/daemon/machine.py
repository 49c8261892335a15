"""What the daemon asks of the machine that it runs on. The simulator offers another."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from meshd.core.actions import Action
from meshd.core.events import Event
from meshd.core.group import Group
from meshd.daemon.storage.disk import Disk
from meshd.daemon.workers.fork_servers import open_fork_servers
from meshd.daemon.workers.interface import Spawner
from meshd.mailbox.region import Budget
from meshd.program.spec import Spec
from meshd.relay.links import Links
from meshd.worker.process import Interpreter


class Machine:
    def __init__(
        self, disk: Disk | None = None, started: Interpreter | None = None, *, warms_up: bool = True
    ) -> None:
        """`started` is a fork server that has had a head start, and only a daemon with one group
        has one. Unless the machine `warms_up`, none starts before a program needs it."""
        self.disk = disk or Disk()
        self._started = started
        self.warms_up = warms_up

    def budget(self, limit_bytes: int | None) -> Budget:
        return Budget(limit_bytes)

    def open_spawner(self) -> AbstractAsyncContextManager[Spawner]:
        return open_fork_servers(self._started, warms_up=self.warms_up)

    def make_links(
        self, spec: Spec, budget: Budget, last_round: int, ranks: Sequence[int]
    ) -> Links:
        return Links(spec.size, spec.link, budget, last_round, ranks)

    def witness(self, group: Group, heard: list[Event], decided: list[Action]) -> None:
        """Sees each of a core's turns, before its actions are carried out."""
