"""`run --chaos`: kills and pauses a group's own workers while it runs."""

import os
import random
import signal
from collections.abc import Callable

import trio

from meshd.core.status import State
from meshd.daemon.driver import Driver

_GAP_S = (0.05, 0.5)
_PAUSE_S = (0.02, 0.3)  # on both sides of a round's bound
_QUICK_RECOVERY_S = 1.0
_LOOK_S = 0.02


class Chaos:
    """The seed fixes the sequence of blows. Which steps they land on depends on timing."""

    def __init__(self, driver: Driver, seed: int, say: Callable[[str], None]) -> None:
        self.kills = 0
        self.pauses = 0
        self._host = driver
        self._random = random.Random(seed)
        self._say = say

    def kill(self) -> None:
        """Kill one member or, now and then, all of them. The group knows when this returns."""
        size = self._host.group.spec.size
        ranks = range(size) if self._random.random() < 0.1 else [self._random.randrange(size)]
        step, children = self._host.status().step, self._host.crew.children
        victims = {rank: children[rank, 0] for rank in ranks if (rank, 0) in children}
        for rank, child in victims.items():
            child.kill()
            self.kills += 1
            self._say(f"killed rank {rank} at step {step}")
        for child in victims.values():
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        self._host.poll()

    async def run(self) -> None:
        while True:
            began_s = trio.current_time()
            await self._await_progress()
            # A program that is slow to start again gets as long to work, or it would crawl.
            lost_s = max(0.0, trio.current_time() - began_s - _QUICK_RECOVERY_S)
            await trio.sleep(self._random.uniform(*_GAP_S) + lost_s)
            if self._random.random() < 0.6:
                self.kill()
            else:
                await self._pause()

    async def _await_progress(self) -> None:
        """Let the group keep some work between blows, or a slow one would never end."""
        before = self._host.status().committed_step
        while True:
            await trio.sleep(_LOOK_S)
            now = self._host.status()
            if now.state is State.RUNNING and (before is None or now.committed_step != before):
                return

    async def _pause(self) -> None:
        place = self._random.randrange(self._host.group.spec.size), 0
        pause_s, step = self._random.uniform(*_PAUSE_S), self._host.status().step
        if not (child := self._host.crew.children.get(place)):
            return
        os.kill(child.pid, signal.SIGSTOP)
        self.pauses += 1
        self._say(f"paused rank {place[0]} for {pause_s * 1000:.0f} ms at step {step}")
        try:
            await trio.sleep(pause_s)
        finally:
            if self._host.crew.children.get(place) is child:  # else the pid is no longer ours
                os.kill(child.pid, signal.SIGCONT)
