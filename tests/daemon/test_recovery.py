import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import meshd
from support.daemons import CHAIN, digests, gone, kill, pids, until
from support.scalar_chain import check_chain


def recovered(daemon, name, before):
    """The status once the group is stepping again, after more restarts than in `before`."""

    def restarts(status):
        return sum(member["restarts"] for member in status["members"])

    def over(status):
        assert status["state"] != "failed", status["error"]
        return restarts(status) > restarts(before) and status["state"] != "recovering"

    return daemon.status_when(name, over)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.slow
def test_kills_at_random_moments_change_no_bit_and_undo_no_task(daemon, client, link, size):
    rng, tasks = random.Random(size), []
    status = client.load(CHAIN, n=size, link=link)
    for turn in range(8):
        tasks.append((client.task("chain", 3, turn)["step"], turn))
        for pid in rng.sample(pids(status), rng.randint(1, size)):
            kill(pid)
        if turn % 2:  # and again, during the recovery
            kill(rng.choice(pids(client.status("chain"))))
        status = recovered(daemon, "chain", status)
    assert client.stop("chain")["recoveries"] >= 4
    check_chain(client, tasks=tasks)


# Each is appended to `chain`, and has rank 1 kill itself once, at one point of the runtime.
TRAP = """
import os, signal
from pathlib import Path
from meshd.relay import rounds
from meshd.worker import commit, device, session

MARK = {mark!r}

def die(now):
    mark = Path(MARK)
    if now and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)

def trap(owner, name, condition, after=False):
    original = getattr(owner, name)
    def wrapper(*args):
        die(not after and condition(*args))
        result = original(*args)
        die(after and condition(*args))
        return result
    setattr(owner, name, wrapper)

here = lambda ctx, step=100: ctx.rank == 1 and ctx.step >= step
plain_step = Chain.step
"""
PHASES = {
    "before a round": "trap(meshd.Context, 'allreduce', lambda ctx, _: here(ctx))",
    "released and waiting": """
async def step(self):
    if self.ctx.step == 100 and self.ctx.rank == 0: time.sleep(0.3)
    await plain_step(self)
Chain.step = step
trap(rounds, 'park', lambda: True)""",
    "after a fold": "trap(meshd.Context, 'count', lambda ctx, *_: here(ctx))",
    "in init": "Chain.init = lambda self: die(self.ctx.rank == 1)",
    "in the constructor": "trap(Chain, '__init__', lambda p, ctx: ctx.rank == 1)",
    "before a commit": "trap(device.Device, 'snapshot', lambda d: here(d.ctx, 1))",
    "in the first commit": "trap(device.Device, 'snapshot', lambda d: here(d.ctx, 0), True)",
    "with a piece half written": """
commit._INLINE_BYTES = 0
write_from = commit.write_from
def torn(fd, data, offset):
    if Chain.made.ctx.step >= 1 and not Path(MARK).exists() and Chain.made.ctx.rank == 1:
        os.pwrite(fd, b'torn', offset)
        die(True)
    write_from(fd, data, offset)
commit.write_from = torn
trap(Chain, '__init__', lambda p, ctx: setattr(Chain, 'made', p))""",
    "with a commit sent, not completed": (
        "trap(session.WorkerSession, '_commit', lambda r, d, _: here(d.ctx, 1), True)"
    ),
    "in the last commit": "trap(device.Device, 'snapshot', lambda d: here(d.ctx, 300), True)",
}


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.slow
def test_a_kill_in_any_phase_changes_no_bit(client, write_program, tmp_path, link, phase):
    folder = write_program("")
    (folder / "program.toml").write_text((CHAIN / "program.toml").read_text())
    trap = TRAP.format(mark=str(tmp_path / "died")) + PHASES[phase]
    (folder / "program.py").write_text((CHAIN / "program.py").read_text() + trap)
    client.load(folder, n=2, steps=300, link=link)
    status = client.wait("chain")
    assert sum(member["restarts"] for member in status["members"]) == 1
    check_chain(client)


def test_random_draws_metric_history_and_finally_blocks_go_back_too(
    client, write_program, tmp_path
):
    body = """
        async def step(self):
            ctx = self.ctx
            if ctx.config["die"] and (ctx.step, ctx.rank) == (1500, 1) and first_time("died"):
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                self.v += await ctx.allreduce(ctx.rng().integers(1000, size=4))
            finally:
                self.v[0] += 1
            ctx.metric("v", self.v[1])
    """
    folder, results = write_program(body, "[config]\ndie = false"), []
    for name, die in (("calm", False), ("rough", True)):
        client.load(folder, n=2, steps=3000, name=name, set={"die": die})
        status = client.wait(name)
        client.export(name, tmp_path / name)
        results.append((digests(status), (tmp_path / name / "metrics.csv").read_text()))
        assert status["recoveries"] == die
    assert results[0] == results[1]


@pytest.mark.parametrize("steps", [None, 50])
def test_a_stopped_or_done_group_recovers_to_where_it_was(daemon, client, steps):
    client.load(CHAIN, n=2, steps=steps)
    before = client.wait("chain") if steps else client.stop("chain")
    kill(pids(before)[0])
    after = recovered(daemon, "chain", before)
    assert (after["state"], after["step"]) == (before["state"], before["step"])
    check_chain(client)


def test_divergence_names_the_array_the_ranks_and_the_steps(client, write_program):
    body = "async def step(self): self.v[2] += (self.ctx.step, self.ctx.rank) == (25, 1)"
    client.load(write_program(body, "policy = 'on_demand'"), n=3)
    client.advance("it", 25)
    with pytest.raises(meshd.Error) as raised:
        client.advance("it", 1)
    assert "between steps 25 and 26: array 'v' differs between ranks 0, 2 and rank 1" in str(
        raised.value
    )
    assert client.status("it")["state"] == "failed"


def test_status_names_exactly_the_late_ranks(daemon, client, link):
    late = pids(client.load(CHAIN, n=3, link=link))[1]
    kill(late, signal.SIGSTOP)
    status = daemon.status_when("chain", lambda status: status["waited_s"] >= 0.5)
    assert (status["waiting_for"], status["state"]) == ([1], "running")
    assert "waiting for rank 1 for" in daemon.cli("status").stdout
    kill(late, signal.SIGCONT)
    daemon.status_when("chain", lambda status: not status["waiting_for"])
    assert client.stop("chain")["recoveries"] == 0
    check_chain(client)


def test_a_hung_member_is_dead_before_its_successor_starts(daemon, client, write_program, tmp_path):
    body = """
        def __init__(self, ctx):
            self.ctx = ctx
            if (TMP / "hung").exists():
                assert not Path("/proc", (TMP / "hung").read_text()).exists()
        async def step(self):
            if (self.ctx.step, self.ctx.rank) == (20, 1) and not (TMP / "hung").exists():
                (TMP / "hung").write_text(str(os.getpid()))
                time.sleep(1000)
            await self.ctx.barrier()
    """
    client.load(write_program(body, "task_ms = 700"), n=3, steps=40)
    status = client.wait("it")
    assert [member["restarts"] for member in status["members"]] == [0, 1, 0]
    assert status["state"] == "done" and "passed its deadline" in status["last_fault"]


def test_a_paused_daemon_condemns_nobody_on_waking(daemon, client, write_program):
    client.load(
        write_program("async def step(self): await self.ctx.barrier()", "task_ms = 700"), n=2
    )
    daemon.process.send_signal(signal.SIGSTOP)
    time.sleep(1.5)  # the pause under test
    daemon.process.send_signal(signal.SIGCONT)
    step = client.status("it")["step"]
    status = daemon.status_when("it", lambda status: status["step"] > step + 1000)
    assert status["recoveries"] == 0


@pytest.mark.parametrize(
    ("deed", "report"),
    [
        ("1 / 0", ["rank 1 raised an exception at step 7", "program.py", "ZeroDivisionError"]),
        ("sys.exit(0)", ["rank 1 exited with status 0 at step 7", "last words"]),
        ("os.abort()", ["rank 1 was killed by signal 6 (SIGABRT) at step 7", "last words"]),
        ("time.sleep(1000)", ["rank 1 passed its deadline (`task_ms` is 700)", "last words"]),
        ("np.ones(2**30)", ["MemoryError", "`mem_mb` is 900"]),
    ],
)
@pytest.mark.slow
def test_a_step_that_keeps_failing_fails_the_group_with_its_own_report(
    client, write_program, deed, report
):
    body = f"""
        async def step(self):
            if (self.ctx.step, self.ctx.rank) == (7, 1):
                print("last words")
                {deed}
            await self.ctx.barrier()
    """
    loaded = client.load(write_program(body, "task_ms = 700\nmem_mb = 900"), n=2)
    status = client.wait("it")
    assert status["state"] == "failed" and status["error"].startswith("rank 1")
    assert all(text in status["error"] for text in report), status["error"]
    assert all(map(gone, filter(None, pids(loaded))))


def test_a_replacement_that_cannot_start_stops_the_group_with_the_reason(
    client, write_program, tmp_path
):
    body = """
        def __init__(self, ctx): assert not (TMP / "broken").exists(), "the data has gone"
        async def step(self): pass
    """
    status = client.load(write_program(body))
    (tmp_path / "broken").touch()
    kill(pids(status)[0])
    assert "the data has gone" in client.wait("it")["error"]


def test_an_input_that_changed_is_reported_at_the_recovery(client, write_program, tmp_path):
    (tmp_path / "data.csv").write_text("1")
    folder = write_program("async def step(self): pass", "paths = ['data']\n[config]\ndata = ''")
    status = client.load(folder, set=["data=data.csv"], cwd=tmp_path)
    (tmp_path / "data.csv").write_text("2")
    kill(pids(status)[0])
    assert "data.csv (the setting 'data') has changed" in client.wait("it")["error"]


TASKS = """
    async def step(self): await self.ctx.barrier()
    def task(self, op, arg):
        self.v += 1
        if self.ctx.rank == 1:
            if op == 4: 1 / 0
            if op == 5: os._exit(3)
            if op == 6 and first_time("died"): os.kill(os.getpid(), signal.SIGKILL)
        return self.v[0]
    async def export(self, folder):
        if self.ctx.rank == 0: raise meshd.InputError("nothing to export")
        await self.ctx.barrier()
"""


def test_a_task_takes_effect_once_or_the_caller_learns_that_it_was_rolled_back(
    client, write_program
):
    client.load(write_program(TASKS), n=2)
    for op, cause in ((4, "ZeroDivisionError"), (5, "exited with status 3")):
        with pytest.raises(meshd.Error, match=f"(?s)rolled back.*{cause}"):
            client.task("it", op)
    assert client.task("it", 6)["result"] == 1
    assert client.task("it", 3)["result"] == 2
    assert client.get("it", "v", 1)["values"][0] == 2


def test_an_export_that_one_rank_refuses_costs_the_group_nothing(client, write_program, tmp_path):
    client.load(write_program(TASKS), n=2)
    with pytest.raises(meshd.InputError, match="nothing to export"):
        client.export("it", tmp_path / "out")
    assert client.stop("it")["state"] == "stopped"


def test_other_programs_keep_their_view_and_lose_only_the_open_ticket(
    daemon, client, write_program, tmp_path
):
    body = """
        def task(self, op, arg):
            self.v += 1
            if op == 3 and first_time("busy"): time.sleep(1000)
            return self.v[0]
    """
    status = client.load(write_program(body))
    with ThreadPoolExecutor() as pool, meshd.Client(daemon.socket) as other:
        lost = pool.submit(other.task, "it", 3)
        until((tmp_path / "busy").exists)
        kill(pids(status)[0])
        with pytest.raises(meshd.Error, match=r"SIGKILL.*may have run in part"):
            lost.result()
    assert client.task("it", 0)["result"] == 2
    assert client.status("it")["members"][0]["restarts"] == 1


def test_unload_does_not_wait_for_a_back_off(daemon, client, write_program, tmp_path):
    body = "def __init__(self, ctx): (TMP / 'broken').exists() and os._exit(1)"
    status = client.load(write_program(body))
    (tmp_path / "broken").touch()
    kill(pids(status)[0])
    until(lambda: "restarting in 0.8 s" in daemon.log)
    assert client.status("it")["state"] == "recovering"
    client.unload("it")
    assert client.status() == {"groups": []}


def test_every_member_runs_the_programs_module_anew(client, write_program):
    body = """
        shared = np.random.default_rng(0)
        def __init__(self, ctx):
            self.ctx, self.v, self.data = ctx, ctx.array("v", 1, int), self.shared.integers(2**30)
        async def step(self):
            if (self.ctx.step, self.ctx.rank) == (5, 1) and first_time("died"):
                os.kill(os.getpid(), signal.SIGKILL)
            self.v += await self.ctx.allreduce(self.data)
    """
    folder = write_program(body)
    for name in ("rough", "calm"):
        client.load(folder, n=2, steps=10, name=name)
        client.wait(name)
    assert digests(client.status("rough")) == digests(client.status("calm"))


def test_one_task_that_ends_every_rank_in_turn_is_one_failure(client, write_program):
    body = """
        async def step(self): pass
        def task(self, op, arg):
            time.sleep(self.ctx.rank / 10)
            os._exit(1)
    """
    client.load(write_program(body), n=5)
    with pytest.raises(meshd.Error, match="rolled back"):
        client.task("it", 3)
    assert client.stop("it")["state"] == "stopped"


@pytest.mark.slow
def test_an_idle_group_outlives_any_number_of_kills(daemon, client):
    client.load(CHAIN, steps=1)
    status = client.wait("chain")
    for _ in range(27):
        kill(pids(status)[0])
        status = recovered(daemon, "chain", status)
    check_chain(client)


def test_calls_are_answered_while_a_worker_is_down(daemon, client, write_program, tmp_path):
    body = """
        def __init__(self, ctx): assert not (TMP / "broken").exists()
        def task(self, op, arg): os._exit(1)
    """
    client.load(write_program(body))
    with pytest.raises(meshd.Error, match="may have run in part"):
        client.task("it", 3)
    client.export("it", tmp_path / "out")
    (tmp_path / "broken").touch()
    with pytest.raises(meshd.Error, match="may have run in part"):
        client.task("it", 3)
    with pytest.raises(meshd.Error, match="did not run"):
        client.task("it", 3)
    client.stop("it")
