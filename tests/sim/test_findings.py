"""Each mistake that an author can make is found within 30 seeds, and named."""

import json
import shlex

import pytest

from support.daemons import cli

STEP = """
async def step(self):
    ctx = self.ctx
    self.v += await ctx.allreduce(np.int64({}))
"""

MISTAKES = {
    "on self": (
        "calls = 0\ndef more(self):\n    self.calls += 1\n    return self.calls"
        + STEP.format("self.more()"),
        "hidden_state",
        "in self.calls.",
    ),
    "set in init": (
        "def init(self): self.scale = 3" + STEP.format("self.scale"),
        "hidden_state",
        "self.scale",
    ),
    "in a module": (
        STEP.format("__import__('sibling').bump()"),
        "hidden_state",
        "SEEN, a global of sibling.py",
    ),
    "in a generator": (
        "numbers = (n for n in range(10**6))" + STEP.format("next(self.numbers)"),
        "hidden_state",
        "It.numbers (a generator)",
    ),
    "in a kept rng": (
        "def __init__(self, ctx):\n    self.ctx, self.v = ctx, ctx.array('v', 4, np.int64)\n"
        "    self.rng = ctx.rng(step=0)" + STEP.format("self.rng.integers(99)"),
        "hidden_state",
        "self.rng (a generator)",
    ),
    "in numpy's global generator": (
        "np.random.seed(1)" + STEP.format("np.random.randint(99)"),
        "hidden_state",
        "global generator of np.random",
    ),
    "in a cached function": (
        STEP.format("next(__import__('sibling').numbers())"),
        "hidden_state",
        "numbers, a global of sibling.py",
    ),
    "in a copy": (
        STEP.format(1) + "    self.v = self.v + 1",
        "hidden_state",
        "self.v was an array",
    ),
    "behind a metric, beside a timer": (
        "n = 0"
        + STEP.format(1)
        + "    self.n += 1; ctx.metric('n', self.n); ctx.metric('t', time.time())",
        "hidden_state",
        "metric 'n'",
    ),
    "set by a request": (
        "gain = 1\ndef request(self, body):\n    self.gain = 7\n    return body"
        + STEP.format("self.gain"),
        "hidden_state",
        "self.gain",
    ),
    "the constructor": (
        "def __init__(self, ctx):\n    self.ctx, self.v = ctx, ctx.array('v', 4, np.int64)\n"
        "    self.v[:] = 1" + STEP.format(1),
        "constructor",
        "array 'v'",
    ),
    "the clock": (STEP.format("time.time()"), "clock", "time.time() at program.py, line 15"),
    "a timeout": (
        "began = time.monotonic()" + STEP.format("time.monotonic() - self.began > 5"),
        "clock",
        "time.monotonic()",
    ),
    "datetime": (
        STEP.format("__import__('datetime').datetime.now().microsecond"),
        "nondeterminism",
        "clock",
    ),
    "default_rng": (STEP.format("np.random.default_rng().integers(99)"), "randomness", "line 15"),
    "random": (STEP.format("__import__('random').randrange(99)"), "randomness", "randrange()"),
    "divergence": (
        STEP.format(1) + "    self.v[2] += ctx.step == 17 and ctx.rank == 2",
        "divergence",
        "in step 17: between rank 2 and rank 0, array 'v' differs at index [2]: 55 and 54",
    ),
    "another shape": (
        STEP.format(1) + "    await ctx.allreduce(np.ones(1 + (ctx.step == 9 and ctx.rank == 1)))",
        "mismatch",
        "rank 1 called allreduce(float64 (2,), op='sum') in step 9",
    ),
    "one call more": (
        STEP.format(1) + "    if ctx.step == 39 and ctx.rank == 0: await ctx.barrier()",
        "mismatch",
        "collectives do not match",
    ),
    "an exception": (STEP.format("1 // (ctx.step - 5)"), "failure", "ZeroDivisionError"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.slow
def test_it_is_found_and_named(mistake, write_program):
    body, kind, words = MISTAKES[mistake]
    folder = write_program(body)
    (folder / "sibling.py").write_text(
        "SEEN = []\ndef bump():\n    SEEN.append(1)\n    return len(SEEN)\n"
        "import functools\nnumbers = functools.cache(lambda: iter(range(999)))"
    )
    seeds = 30 if "request" in mistake else 8
    done = cli("sim", folder, "-n", 3, "--steps", 40, "--seeds", seeds, "--json")
    assert done.returncode == 1, done.stderr
    (finding,) = json.loads(done.stdout)["findings"]
    assert finding["kind"] == kind and words in finding["message"], finding
    usually = int(kind in ("hidden_state", "constructor"))
    assert len(finding["faults"]) == {"in a copy": 0, "set by a request": 2}.get(mistake, usually)


@pytest.mark.slow
def test_a_replay_shows_the_same_finding_and_stops_at_a_breakpoint(write_program):
    body = MISTAKES["on self"][0] + "    if ctx.step == 3 and ctx.rank == 1: breakpoint()"
    folder = write_program(body, "[config]\nx = ''")
    found = cli("sim", folder, "-n", 2, "--steps", 40, "--seeds", 12, "--set", "x=a b", "--json")
    (finding,) = json.loads(found.stdout)["findings"]

    command = shlex.split(finding["replay"])[1:]
    replay = cli(*command, "--json", input="p 'calls', self.calls, ctx.config['x']\n" + "c\n" * 9)
    assert json.loads(replay.stdout)["findings"] == [finding]
    assert "('calls', 4, 'a b')" in replay.stderr and finding["faults"][0] in replay.stderr
    assert cli(*command, input="q\n").returncode == 130


def test_what_changes_no_result_is_no_finding(write_program):
    folder = write_program("""
        async def step(self):
            began = time.perf_counter()
            time.sleep(np.random.rand())
            self.scratch = self.v + self.ctx.step
            self.v += await self.ctx.allreduce(self.scratch % 5)
            self.ctx.metric("seconds", time.perf_counter() - began)
            print("chatter")
            if self.ctx.step == 30: self.ctx.finish()
    """)
    done = cli("sim", folder, "-n", 2, "--seeds", 30)
    assert done.returncode == 0, done.stdout
    assert "31 steps: no findings" in done.stdout and "chatter" not in done.stdout + done.stderr
