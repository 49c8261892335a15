"""What the daemon asks of the machine that it runs on. The simulator offers another."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, TypeVar

import trio

from meshd.core.actions import Action
from meshd.core.events import Event
from meshd.core.group import Group
from meshd.core.pacing import CHECKPOINT_GAP_S
from meshd.daemon import disk
from meshd.daemon.child import Child
from meshd.daemon.crew import Crew, Supplies
from meshd.mailbox.region import Budget
from meshd.program.spec import Spec
from meshd.relay.links import Links

Result = TypeVar("Result")


class Machine:
    checkpoint_gap_s = CHECKPOINT_GAP_S

    def budget(self, limit_bytes: int | None) -> Budget:
        return Budget(limit_bytes)

    def start_child(self) -> Child:
        return Child()

    def make_links(
        self, spec: Spec, budget: Budget, last_round: int, ranks: Sequence[int]
    ) -> Links:
        return Links(spec.size, spec.link, budget, last_round, ranks)

    def make_crew(self, spec: Spec, supplies: Supplies, on_news: Callable[[], None]) -> Crew:
        """A crew that learns something other than by its descriptor calls `on_news`."""
        return Crew(spec, supplies)

    async def offload(self, chore: Callable[[], Result]) -> Result:
        """Run something that waits for the disk. It cannot be cancelled."""
        return await trio.to_thread.run_sync(chore)

    def replacing(self, path: Path, partial: Path) -> AbstractContextManager[BinaryIO]:
        return disk.replacing(path, partial, self.sync)

    def sync(self, path: Path) -> None:
        disk.sync(path)

    def witness(self, group: Group, heard: list[Event], decided: list[Action]) -> None:
        """Sees each of a core's turns, before its actions are carried out."""
