"""The reference's bits, whatever happens to a host, the network or etcd."""

import shutil
import signal

import pytest

import meshd
from support.clusters import Cluster, needs_etcd
from support.daemons import CHAIN, gone, kill, pids, until
from support.scalar_chain import check_chain

pytestmark = needs_etcd


@pytest.fixture(params=["loopback", "namespaces"])
def cluster(request, tmp_path):
    with Cluster(tmp_path, namespaces=request.param == "namespaces") as cluster:
        yield cluster


class Run:
    """Four members of `chain`, led by host a, and the tasks that were acknowledged."""

    def __init__(self, daemon):
        self.tasks = []
        assert hosts(daemon.client.load(CHAIN, n=4)) == ["a", "b", "c", "a"]

    def task(self, daemon):
        self.tasks.append((daemon.client.task("chain", 3, arg := len(self.tasks) + 1)["step"], arg))

    def goes_on(self, daemon, without=None):
        status = daemon.status_when("chain", lambda status: without not in hosts(status))
        return daemon.status_when("chain", lambda now: now["step"] > status["step"] + 20)

    def check(self, daemon):
        daemon.client.stop("chain")
        check_chain(daemon.client, tasks=self.tasks)


def hosts(status):
    return [member["host"] for member in status["members"]]


@pytest.mark.slow
def test_a_killed_leader_and_a_paused_host_that_wakes_while_etcd_restarts(cluster):
    a, b, c = cluster.form()
    run = Run(a)
    run.goes_on(c)
    run.task(c)
    a.kill()
    status = run.goes_on(c, without="a")
    assert status["recoveries"] >= 1 and sorted(hosts(status)) == list("bbcc")
    run.task(c)

    cluster.stop_etcd()
    run.task(b)
    run.goes_on(c)
    with pytest.raises(meshd.Error, match="nothing can be changed just now: etcd is away"):
        c.client.load("hello")
    cluster.start_etcd()
    until(lambda: c.cli("load", "hello").returncode == 0)

    stale = pids(b.client.status("chain"))[0]
    b.process.send_signal(signal.SIGSTOP)  # which is the leader now
    run.goes_on(c, without="b")
    run.task(c)
    b.process.send_signal(signal.SIGCONT)
    until(lambda: gone(stale))
    cluster.await_hosts("bc")
    run.task(b)
    run.check(b)


@pytest.mark.slow
def test_a_leader_that_is_cut_off_affects_nothing_and_a_lost_member_is_moved(tmp_path):
    with Cluster(tmp_path, namespaces=True) as cluster:
        a, _, c = cluster.form()
        run = Run(a)
        run.task(a)
        cluster.plug("a", plugged=False)
        with meshd.Client(a.socket, timeout=1) as impatient, pytest.raises(TimeoutError):
            impatient.task("chain", 3, 999)
        run.goes_on(c, without="a")
        run.task(c)
        cluster.plug("a", plugged=True)
        cluster.await_hosts("abc")
        run.task(a)

        c.kill()
        assert "was lost with host c" in run.goes_on(a, without="c")["last_fault"]
        run.check(a)


@pytest.mark.slow
def test_a_cluster_that_is_shut_down_comes_back_from_its_state(tmp_path):
    with Cluster(tmp_path) as cluster:
        a, b, c = cluster.form("abc", "--state", "state")
        run = Run(a)
        run.task(b)
        for daemon in (a, b, c):
            daemon.kill()
        b = cluster.start("b", "--state", "state")
        until(b.answers)
        run.goes_on(b, without="a")
        run.check(b)


@pytest.mark.parametrize("cluster", ["loopback"], indirect=True)
@pytest.mark.slow
def test_large_and_empty_arrays_follow_their_ranks_from_host_to_host(cluster, write_program):
    body = """
        def __init__(self, ctx):
            self.ctx, self.shared = ctx, ctx.array("shared", 300_000, np.int64)
            self.own = ctx.array("own", 300_001, np.int64, local=True)
            self.alike = ctx.array("alike", 5000, np.int64, local=True)
            ctx.array("empty", 0, np.int64, local=True)
        async def step(self):
            self.own += np.arange(len(self.own)) * self.ctx.rank
            self.shared += await self.ctx.allreduce(self.own[1])
            self.alike -= 1
    """
    a, b, c = cluster.form()
    status = a.client.load(write_program(body, "policy = 'on_demand'"), n=5)
    for blow in (lambda: kill(pids(status)[1]), a.kill):
        c.client.advance("it", 2)
        c.client.get("it", "own")
        blow()
        c.status_when("it", lambda now: now["state"] == "running" and pids(now) != pids(status))
    c.status_when("it", lambda now: "a" not in hosts(now) and now["state"] == "running")
    b.client.advance("it", 1)
    for rank in range(5):
        own = c.client.get("it", "own", rank)["values"]
        assert own.tolist() == [5 * rank * index for index in range(300_001)]
        assert set(b.client.get("it", "shared", rank)["values"]) == {150}
        assert set(b.client.get("it", "alike", rank)["values"]) == {-5}


@pytest.mark.parametrize("cluster", ["loopback"], indirect=True)
@pytest.mark.slow
def test_files_deleted_on_the_leader_do_not_cost_the_deputy_its_copy(cluster):
    a, b = cluster.form("ab", "--state", "state")
    a.client.load(CHAIN, n=2)
    tasks = [(a.client.task("chain", 3, 5)["step"], 5)]
    a.client.stop("chain")
    shutil.rmtree(cluster.folder / "a/state.cluster")
    a.client.get("chain", "hash")
    a.kill()
    b.status_when("chain", lambda status: status["state"] == "stopped")
    check_chain(b.client, tasks=tasks)


@pytest.mark.parametrize("cluster", ["loopback"], indirect=True)
@pytest.mark.slow
def test_a_job_comes_through_the_loss_of_a_worker_and_of_its_leader(
    cluster, write_program, tmp_path
):
    a, b, c = cluster.form()
    body = """
        def item(self, item):
            if item == 7: os.abort()
            time.sleep(0.002)
            return item, os.urandom(4)
    """
    assert hosts(a.client.load(write_program(body, 'policy = "job"'), n=3)) == ["a", "b", "c"]
    (items := tmp_path / "items.jsonl").write_text("\n".join(map(str, range(4000))))
    job = b.client.job_submit("it", items)["job"]
    kill(pids(b.client.status("it"))[2])
    until(lambda: c.client.job_status(job)["done"] > 500)
    seen = c.client.job_results(job)["results"]
    a.kill()
    assert (status := c.client.job_wait(job))["failed"] == 1 and status["done"] == 3999
    rows = b.client.job_results(job)["results"]
    assert [row["item"] for row in rows] == list(range(4000)) and "SIGABRT" in rows[7]["error"]
    assert all(rows[row["item"]] == row for row in seen)
    assert [it["job"] for it in b.client.jobs()["jobs"]] == [job]
    assert next(b.client.watch("it"))["state"] == "running"
