import os
import signal
import time

import psutil
import pytest
import trio

import meshd
from support.daemons import CHAIN, gone, kill, pids, until
from support.scalar_chain import check_chain

COUNTING = """
    async def step(self):
        self.v += await self.ctx.allreduce(1)
    def task(self, op, arg):
        if arg == 13: raise meshd.InputError("unlucky")
        self.v[0] = arg
        return self.ctx.rank + 100
"""


@pytest.mark.parametrize("size", [1, 2, 3, 8])
async def test_groups_of_both_links_run_side_by_side(daemon, size):
    async def run(link):
        await client.load(CHAIN, n=size, steps=500, link=link, name=link)
        await client.wait(link)

    async with meshd.AsyncClient(daemon.socket) as client, trio.open_nursery() as nursery:
        for link in ("relay", "direct"):
            nursery.start_soon(run, link)
    for link in ("relay", "direct"):
        check_chain(daemon.client, link)


@pytest.mark.slow
def test_the_largest_group_runs(client):
    client.load("train", n=64, steps=20)
    status = client.wait("train")
    assert status["state"] == "done" and len({m["digest"] for m in status["members"]}) == 1


def test_stop_commits_and_start_goes_on(daemon, client):
    assert client.load(CHAIN, n=2)["state"] == "running"
    stopped = client.stop("chain")
    assert stopped["step"] == stopped["committed_step"]
    check_chain(client)
    with pytest.raises(meshd.InputError, match="not running"):
        client.task("chain", 3)
    client.start("chain")
    daemon.status_when("chain", lambda status: status["step"] > stopped["step"])
    client.unload("chain")
    assert all(map(gone, pids(stopped))) and client.status() == {"groups": []}


def test_an_on_demand_program_steps_only_when_asked(client, write_program):
    client.load(write_program(COUNTING, "policy = 'on_demand'"), n=2, steps=100)
    assert client.advance("it", 10)["step"] == 10
    assert client.task("it", 3, 5) == {"result": 100, "step": 10}
    with pytest.raises(meshd.InputError, match=r"^unlucky$"):
        client.task("it", 3, 13)
    assert client.get("it", "v", 1)["values"].tolist() == [5, 20, 20, 20]
    assert client.task("it", 0) == {"result": 54, "step": 64}
    assert client.task("it", 255)["result"] == meshd.R_BAD_OP
    client.advance("it", 1000)
    assert client.wait("it")["step"] == 100


def test_finish_ends_the_group_after_that_step(client, write_program):
    body = """
        async def step(self):
            if self.ctx.step == 776: self.ctx.finish()
            self.v += await self.ctx.allreduce(1)
    """
    client.load(write_program(body), n=2)
    assert (client.wait("it")["state"], client.get("it", "v")["values"][0]) == ("done", 2 * 777)


def test_init_may_use_collectives(client, write_program):
    body = "async def init(self): self.v[:] = await self.ctx.broadcast(self.ctx.rank + 5, 2)"
    client.load(write_program(body), n=3)
    assert client.get("it", "v")["values"][0] == 7


@pytest.mark.parametrize("body", [COUNTING, "def task(self, op, arg): self.v += 1"])
def test_periodic_beats_are_dropped_not_made_up_after_a_pause(daemon, client, write_program, body):
    earliest = time.monotonic()
    client.load(write_program(body, "policy = 'periodic'\nhz = 50\nsteps_per_task = 1"))
    latest = time.monotonic()
    daemon.status_when("it", lambda status: status["published"] >= 3)
    daemon.process.send_signal(signal.SIGSTOP)
    time.sleep(0.5)  # the pause under test
    daemon.process.send_signal(signal.SIGCONT)
    before = time.monotonic()
    status = client.status("it")
    beats = status["published"] + status["missed"]
    assert int((before - latest) * 50) <= beats <= (time.monotonic() - earliest) * 50
    assert status["missed"] >= 20
    assert client.stop("it")["published"] == client.get("it", "v")["values"][1]


def test_continuous_beats_fan_out_with_their_index(daemon, client, write_program):
    body = "def task(self, op, arg): self.v[arg] += 1"
    client.load(write_program(body, "policy = 'continuous'\nfanout = 3\nnodes = 2"))
    daemon.status_when("it", lambda status: status["published"] >= 50)
    beats = client.stop("it")["published"]
    assert client.get("it", "v")["values"].tolist() == [beats, beats, beats, 0]


@pytest.mark.parametrize(
    ("step", "shown"),
    [
        ("await ctx.allreduce(np.zeros([(2, 6), (3, 4)][ctx.rank]))", ["(2, 6)", "(3, 4)"]),
        ("ctx.rank and await ctx.barrier()", ["collectives do not match", "rank 1"]),
        ("ctx.rank and ctx.finish()", ["ctx.finish()", "rank 1"]),
    ],
)
@pytest.mark.slow
def test_ranks_that_make_different_calls_fail_with_nothing_committed(
    client, write_program, link, step, shown
):
    body = f"async def step(self):\n    ctx = self.ctx\n    self.v += 1\n    {step}"
    client.load(write_program(body), n=2, link=link, steps=50)
    status = client.wait("it")
    assert status["state"] == "failed" and all(text in status["error"] for text in shown)
    if "finish" not in step:
        assert client.get("it", "v")["values"].tolist() == [0] * 4
    assert client.load("hello")["state"] == "running"


@pytest.mark.parametrize(
    ("body", "manifest", "size"),
    [
        ("pass", "view_bytes = 200_000_000", "200,000,000 bytes"),
        ("def __init__(self, ctx): ctx.array('a', 2**28, 'B')", "", "256 MiB"),
        ("def __init__(self, ctx): ctx.array('a', 2**40, 'B')", "", "1,099,511,627,776 bytes"),
        ("def __init__(s, c): c.array('a', 2**25, 'B')\nasync def step(s): pass", "", "32 MiB"),
    ],
)
def test_too_little_shared_memory_is_a_refusal_at_load(serve, write_program, body, manifest, size):
    client = serve("--memory-mb", 64).client
    with pytest.raises(meshd.InputError, match=size):
        client.load(write_program(body, manifest))
    assert client.load(write_program("pass", "view_bytes = 60_000_000"))["state"] == "running"


def test_a_bad_load_harms_nothing_else(client, write_program):
    client.load("hello")
    with pytest.raises(meshd.InputError, match="'hello' exists"):
        client.load("hello")
    with pytest.raises(meshd.Error, match=r'(?s)program0/program.py", line.*ZeroDivisionError'):
        client.load(write_program("def init(self): 1 / 0"))
    with pytest.raises(meshd.InputError, match="no `step`"):
        client.load("hello", name="other", steps=5)
    assert [group["name"] for group in client.status()["groups"]] == ["hello"]
    assert client.task("hello", 0, 5)["result"] == 22


def test_a_worker_that_scribbles_on_its_mailbox_cannot_harm_the_daemon(client, write_program):
    body = """
        async def step(self):
            import ctypes
            for line in open("/proc/self/maps"):
                if "meshd control" in line or "meshd exchange" in line:
                    start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
                    ctypes.memmove(start, np.random.default_rng(0).bytes(end - start), end - start)
            os.write(int(sys.argv[1]), b"nonsense")
            time.sleep(1000)
    """
    client.load("hello")
    client.load(write_program(body), n=2)
    assert client.wait("it")["state"] == "failed"
    assert client.task("hello", 0, 5)["result"] == 22


def wake_ups(processes):
    return [process.num_ctx_switches().voluntary for process in processes]


@pytest.mark.slow
def test_at_rest_nothing_wakes_and_no_worker_is_killed(daemon, client):
    """Eleven seconds, because a pool thread of trio's retires after ten."""
    client.load("hello")
    client.load("train", n=2)
    before = pids(client.stop("train"))
    parent = psutil.Process(daemon.process.pid)
    until(lambda: len(parent.children(recursive=True)) == 11)  # with spares and fork servers
    workers = [psutil.Process(pid) for pid in before]
    until(lambda: all(worker.status() == psutil.STATUS_SLEEPING for worker in workers))
    counts = wake_ups([parent, *workers])
    time.sleep(11)
    after = wake_ups([parent, *workers])
    assert all(b - a <= 5 for a, b in zip(counts, after, strict=True))
    assert pids(client.status("train")) == before


@pytest.mark.slow
def test_a_member_waiting_for_a_late_one_sleeps_once_for_each_bound(daemon, client, link):
    waiter, late = pids(client.load("train", n=2, link=link))
    kill(late, signal.SIGSTOP)

    def timeouts(status):
        return status["members"][0]["counters"]["timeouts"]

    first = timeouts(daemon.status_when("train", lambda status: status["waiting_for"] == [1]))
    (before,) = wake_ups([psutil.Process(waiter)])
    until(lambda: wake_ups([psutil.Process(waiter)])[0] >= before + 8)
    assert timeouts(client.status("train")) - first >= 4


def test_only_direct_members_that_fill_the_cores_evenly_are_bound_to_them(serve):
    cores = sorted(os.sched_getaffinity(0))[:2]
    client = serve(prefix=["taskset", "-c", ",".join(map(str, cores))]).client

    def allowed(n, link):
        members = pids(client.load("train", n=n, link=link, steps=0, name=f"{link}{n}"))
        return [sorted(os.sched_getaffinity(pid)) for pid in members]

    assert allowed(4, "direct") == [[cores[rank % len(cores)]] for rank in range(4)]
    assert allowed(3, "direct") == [cores] * 3
    assert allowed(2, "relay") == [cores] * 2
