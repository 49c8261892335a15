"""`--chaos`: kills and pauses a group's own workers while it runs.

Each kill of a step program follows a trial (`core/trial.py`), so its recovery is checked.
A script's ranks check their own (`script/redo.py`).
"""

import itertools
import math
import os
import random
import signal
from collections.abc import Callable

import trio

from meshd.core.actions import Kill
from meshd.core.events import RunTrial
from meshd.core.status import State
from meshd.daemon.driver import Driver
from meshd.errors import Error

_GAP_S = (0.05, 0.5)
_PAUSE_S = (0.02, 0.3)  # on both sides of a round's bound
_FIRST_TRIAL_S = 0.5  # so a short program is first run to its end without a fault
_TRIAL_S = (0.02, 0.2)
_SECOND_TRIAL_SHARE = (0.3, 0.7)
_QUICK_RECOVERY_S = 1.0
_LOOK_S = 0.02
_FAR_KILL_S = 5.0  # for another host to report that it has killed a rank


class Chaos:
    """The seed fixes the sequence of blows. Which steps they land on depends on timing."""

    def __init__(self, driver: Driver, seed: int, say: Callable[[str], None]) -> None:
        self._seed = seed
        self._kills = 0
        self._pauses = 0
        self._is_script = driver.spec.script is not None
        self._unit = "call" if self._is_script else "step"
        self._driver = driver
        self._random = random.Random(seed)
        self._say = say

    def tally(self) -> dict[str, int]:
        return {"seed": self._seed, "kills": self._kills, "pauses": self._pauses}

    async def begin(self) -> None:
        """Deal the blows that even the shortest run gets. A paused group goes on."""
        could_try = not self._is_script and await self._run_trial(_FIRST_TRIAL_S)
        await self._kill()
        share = self._random.uniform(*_SECOND_TRIAL_SHARE)
        if could_try and await self._run_trial(_FIRST_TRIAL_S, _GAP_S[1], share):
            await self._kill()

    async def _run_trial(self, length_s: float, within_s: float = 0, share: float = 0) -> bool:
        try:
            steps = await self._driver.ask(lambda call: RunTrial(call, length_s, within_s, share))
        except Error:
            return False  # the group has failed, which its owner will report
        return steps is not None

    async def _kill(self, *, everyone: bool = False) -> None:
        """Kill one member or, now and then, all of them. The group knows when this returns."""
        kills_all, choice = self._random.random() < 0.1 or everyone, self._random.random()
        place, pids = self._place(), sorted(self._driver.pids().items())
        victims = dict(pids if kills_all or not pids else [pids[int(choice * len(pids))]])
        own = self._driver.own_pids()
        for rank, pid in victims.items():
            if rank in own:
                os.kill(pid, signal.SIGKILL)
            else:
                self._driver.workers.carry_out(Kill((rank, 0)))
            self._kills += 1
            self._say(f"killed rank {rank}{place}")
        for rank in victims.keys() & own.keys():
            os.waitid(os.P_PID, own[rank], os.WEXITED | os.WNOWAIT)
        self._driver.poll()
        with trio.move_on_after(_FAR_KILL_S):
            while victims.items() & self._driver.pids().items() and not victims.keys() & own.keys():
                await trio.sleep(_LOOK_S)

    def _place(self) -> str:
        step = self._driver.status().step
        if jobs := self._driver.jobs.queue.jobs.values():
            return f" after {sum(job.done + job.failed for job in jobs)} items"
        return f" at {self._unit} {step}"

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._deal_blows)
            if self._is_script and await self._run_trial(math.inf):
                await self._kill(
                    everyone=True
                )  # one of them waits for this, and others may be exiting

    async def _deal_blows(self) -> None:
        for blow in itertools.count():
            began_s = trio.current_time()
            await self._await_progress(is_first=not blow)
            # A program that is slow to start again gets as long to work, or it would crawl.
            lost_s = max(0.0, trio.current_time() - began_s - _QUICK_RECOVERY_S)
            await trio.sleep(self._random.uniform(*_GAP_S) + lost_s)
            if self._random.random() < 0.6:
                if not self._is_script:
                    await self._run_trial(self._random.uniform(*_TRIAL_S))
                if not self._driver.jobs.queue.is_near_giving_up:
                    await self._kill()
            else:
                await self._pause()

    async def _await_progress(self, *, is_first: bool) -> None:
        """Let the group keep some work between blows, or a slow one would never end."""
        before = self._driver.status().committed_step
        is_due = before is None and (is_first or not self._is_script)  # it may never commit
        while True:
            await trio.sleep(_LOOK_S)
            now = self._driver.status()
            if now.state is State.RUNNING and (is_due or now.committed_step != before):
                return

    async def _pause(self) -> None:
        rank = self._random.randrange(self._driver.spec.size)
        pause_s, place = self._random.uniform(*_PAUSE_S), self._place()
        if not (pid := self._driver.own_pids().get(rank)):
            return
        os.kill(pid, signal.SIGSTOP)
        self._pauses += 1
        self._say(f"paused rank {rank} for {pause_s * 1000:.0f} ms{place}")
        try:
            await trio.sleep(pause_s)
        finally:
            if self._driver.own_pids().get(rank) == pid:  # else the pid is no longer ours
                os.kill(pid, signal.SIGCONT)
