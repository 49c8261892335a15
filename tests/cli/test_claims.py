"""A run claims only what it has compared, and fails where it knows its result to be wrong."""

import json
import re

import pytest

from support.daemons import cli, run_json

COUNTS_IN_AN_ATTRIBUTE = """
    count = 0
    async def step(self):
        self.count += 1
        self.v += self.count
"""
SET_BY_INIT_ALONE = """
    scale = 1
    def init(self): self.scale = 5
    async def step(self): self.v += self.scale
"""
SWITCHES_EARLY_ON = """
    rate = 2
    async def step(self):
        if self.ctx.step == 3: self.rate = 1
        self.v += self.rate
"""
FINISHES_BY_AN_ATTRIBUTE = """
    count = 0
    async def step(self):
        self.count += 1
        if self.count == 20: self.ctx.finish()
"""


@pytest.mark.parametrize(
    ("body", "steps", "story"),
    [
        (COUNTS_IN_AN_ATTRIBUTE, 2, "from step 1, the program came to step 2 and had other bits"),
        (COUNTS_IN_AN_ATTRIBUTE, 10**9, "had other bits in array 'v'"),
        (SET_BY_INIT_ALONE, 40, "had other bits in array 'v'"),
        (SWITCHES_EARLY_ON, 40, "had other bits in array 'v'"),
        (FINISHES_BY_AN_ATTRIBUTE, 1000, "finished there in only one of the two runs"),
    ],
)
def test_chaos_fails_a_program_whose_result_a_restart_changes(write_program, body, steps, story):
    done = cli("run", write_program(body), "-n", 2, "--steps", steps, "--chaos", 1)
    assert done.returncode == 1 and story in done.stderr and "an attribute" in done.stderr
    assert "same bits" not in done.stdout


@pytest.mark.slow
def test_chaos_says_how_many_steps_it_has_compared(write_program):
    folder = write_program("async def step(self): self.v += self.ctx.step")
    status = run_json(folder, "--steps", 9, "--chaos", 1)
    assert status["compared_steps"] == 8
    assert status["digest"] == run_json(folder, "--steps", 9)["digest"]
    assert "no recovery was checked" in cli("run", folder, "--steps", 1, "--chaos", 1).stdout


def test_the_closing_lines_claim_nothing_about_local_arrays(write_program):
    def closing_lines(declarations):
        body = f"""
        def __init__(self, ctx): self.ctx = ctx; {declarations}
        async def step(self): self.own[0] += self.ctx.rank + 1
        """
        return cli("run", write_program(body), "-n", 2, "--steps", 3).stdout

    own = "self.own = ctx.array('own', 1, int, local=True)"
    only_local, mixed = closing_lines(own), closing_lines(f"{own}; ctx.array('both', 1, int)")
    assert "same bits" not in only_local
    assert len(set(re.findall(r"digest (\w+)", only_local))) == 3  # the group's, and each rank's
    assert "hold the same bits, apart from local and split arrays" in mixed


@pytest.mark.parametrize(
    ("statement", "call"),
    [
        ("self.ctx.allreduce(self.v, out=self.v)", "allreduce"),
        ("total = self.ctx.allreduce(self.v)", "allreduce"),
        ("self.v += self.ctx.allreduce(self.v)", "allreduce"),
        ("self.ctx.send(self.v, 1 - self.ctx.rank)", "send"),
        ("self.helper()", "helper"),
    ],
)
def test_a_call_that_is_never_awaited_fails_with_its_line(write_program, statement, call):
    folder = write_program(f"""
        import warnings; warnings.simplefilter("ignore")
        async def helper(self): await self.ctx.barrier()
        async def step(self):
            await self.ctx.allreduce(self.v)
            {statement}
    """)
    line = (folder / "program.py").read_text().splitlines().index(f"        {statement}") + 1
    done = cli("run", folder, "-n", 2, "--steps", 3)
    assert done.returncode == 1
    assert f"{call}() at {folder}/program.py:{line} was never awaited" in done.stderr


def test_the_simulator_finds_a_call_that_is_never_awaited(write_program):
    folder = write_program("async def step(self): self.ctx.barrier()")
    done = cli("sim", folder, "-n", 2, "--steps", 3, "--seed", 0)
    assert done.returncode == 1 and "was never awaited" in done.stdout


@pytest.mark.parametrize("call", ["asyncio.sleep(0)", "asyncio.sleep(1)", "trio.sleep(1)"])
def test_another_librarys_await_is_refused_at_its_line(write_program, call):
    library = call.partition(".")[0]
    folder = write_program(f"async def step(self):\n    import {library}\n    await {call}")
    done = cli("run", folder, "--steps", 1)
    assert done.returncode == 1 and f"await {call}" in done.stderr
    assert "can await only ctx's collectives" in done.stderr and "RuntimeError" not in done.stderr


def test_a_step_may_run_an_event_loop_of_its_own(write_program):
    body = "async def step(self): import asyncio; self.v += asyncio.run(asyncio.sleep(0, 7))"
    assert "v = [7, 7, 7, 7]" in cli("run", write_program(body), "--steps", 1).stdout


def test_a_load_says_that_a_beat_is_a_batch_and_status_shows_missed_beats(daemon, write_program):
    body, periodic = "async def step(self): time.sleep(0.001)", "policy = 'periodic'\nhz = 200\n"
    loaded = daemon.cli("load", write_program(body, periodic))
    assert (
        "up to 12,800 steps a second" in loaded.stdout and "`steps_per_task` = 1" in loaded.stdout
    )
    daemon.status_when("it", lambda status: status["missed"])
    assert re.search(r"missed [\d,]+ of [\d,]+ beats", daemon.cli("status", "it").stdout)
    one_step = write_program(body, periodic + "steps_per_task = 1")
    assert not json.loads(daemon.cli("load", one_step, "--name", "b", "--json").stdout)["warning"]
