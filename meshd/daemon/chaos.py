"""`--chaos`: kills and pauses a group's own workers while it runs."""

import itertools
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
        self._seed = seed
        self._kills = 0
        self._pauses = 0
        self._unit = "call" if driver.spec.script else "step"
        self._driver = driver
        self._random = random.Random(seed)
        self._say = say

    def tally(self) -> dict[str, int]:
        return {"seed": self._seed, "kills": self._kills, "pauses": self._pauses}

    def kill(self) -> None:
        """Kill one member or, now and then, all of them. The group knows when this returns."""
        size = self._driver.spec.size
        ranks = range(size) if self._random.random() < 0.1 else [self._random.randrange(size)]
        step, pids = self._driver.status().step, self._driver.pids()
        victims = {rank: pids[rank] for rank in ranks if rank in pids}
        for rank, pid in victims.items():
            os.kill(pid, signal.SIGKILL)
            self._kills += 1
            self._say(f"killed rank {rank} at {self._unit} {step}")
        for pid in victims.values():
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        self._driver.poll()

    async def run(self) -> None:
        for blow in itertools.count():
            began_s = trio.current_time()
            await self._await_progress(is_first=not blow)
            # A program that is slow to start again gets as long to work, or it would crawl.
            lost_s = max(0.0, trio.current_time() - began_s - _QUICK_RECOVERY_S)
            await trio.sleep(self._random.uniform(*_GAP_S) + lost_s)
            if self._random.random() < 0.6:
                self.kill()
            else:
                await self._pause()

    async def _await_progress(self, *, is_first: bool) -> None:
        """Let the group keep some work between blows, or a slow one would never end."""
        before = self._driver.status().committed_step
        is_due = before is None and (
            is_first or not self._driver.spec.script
        )  # it may never commit
        while True:
            await trio.sleep(_LOOK_S)
            now = self._driver.status()
            if now.state is State.RUNNING and (is_due or now.committed_step != before):
                return

    async def _pause(self) -> None:
        rank = self._random.randrange(self._driver.spec.size)
        pause_s, step = self._random.uniform(*_PAUSE_S), self._driver.status().step
        if not (pid := self._driver.pids().get(rank)):
            return
        os.kill(pid, signal.SIGSTOP)
        self._pauses += 1
        self._say(f"paused rank {rank} for {pause_s * 1000:.0f} ms at {self._unit} {step}")
        try:
            await trio.sleep(pause_s)
        finally:
            if self._driver.pids().get(rank) == pid:  # else the pid is no longer ours
                os.kill(pid, signal.SIGCONT)
