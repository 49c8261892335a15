"""What happens to a cluster in its life: restores, pauses, restarts and broken links."""

import json
import re
import shutil
import signal
import subprocess
import time
from collections import Counter

import httpx
import pytest

from meshd.core.cluster.state import even_out
from support.clusters import Cluster, needs_etcd
from support.daemons import CHAIN, MESHD, until
from support.scalar_chain import check_chain

pytestmark = [needs_etcd, pytest.mark.slow]


def hosts(status):
    return [member["host"] for member in status["members"]]


def test_a_group_that_a_restored_etcd_does_not_know_is_set_aside(cluster, serve, tmp_path):
    a, b = cluster.form("ab", "--state", "state")
    cluster.stop_etcd()
    shutil.copytree(tmp_path / "etcd", tmp_path / "backup")
    cluster.start_etcd()
    until(lambda: a.cli("load", "train", "-n", 2, "--steps", 50).returncode == 0)
    digest = a.client.wait("train")["digest"]
    a.client.load("hello")
    a.client.unload("hello")
    until(lambda: len(list(tmp_path.glob("a/state.cluster/groups/*/*"))) == 1)
    for part in (a.close, b.close, cluster.stop_etcd):
        part()
    shutil.rmtree(tmp_path / "etcd")
    (tmp_path / "backup").rename(tmp_path / "etcd")
    cluster.start_etcd()
    a = cluster.start("a", "--state", "state")
    (state,) = until(lambda: re.findall(r"`meshd serve --state (\S+)`", a.log))
    assert serve("--state", state).client.wait("train")["digest"] == digest


def test_a_pause_of_etcd_moves_nothing(cluster):
    a, *_ = cluster.form()
    before = hosts(a.client.load(CHAIN, n=6))
    cluster.etcd.send_signal(signal.SIGSTOP)
    time.sleep(8)  # the pause under test: twice a lease
    cluster.etcd.send_signal(signal.SIGCONT)
    until(lambda: a.cli("load", "hello").returncode == 0)
    time.sleep(4)  # a move would come within this
    status = a.client.status("chain")
    assert (hosts(status), status["recoveries"]) == (before, 0)


def test_ranks_even_out_after_a_rolling_restart_and_onto_a_new_host(cluster):
    def await_shares(*shares):
        cluster.hosts["a"].status_when(
            "chain", lambda it: sorted(Counter(hosts(it)).values()) == list(shares)
        )

    cluster.form("ab", "--state", "state")[0].client.load(CHAIN, n=6)
    for name in "ab":
        cluster.hosts[name].close()
        cluster.start(name, "--state", "state")
        cluster.await_hosts("ab")
        await_shares(3, 3)
    c = cluster.start("c")
    await_shares(2, 2, 2)
    c.client.stop("chain")
    check_chain(c.client, tasks=[])


def test_evening_out_moves_few_ranks_and_never_rank_0():
    assert even_out("aaaabb", "abc") == tuple("aaccbb")
    assert even_out("ab", "abc") == tuple("ab")


def test_two_hosts_that_lose_only_each_other_are_named_and_ranks_move(tmp_path):
    with Cluster(tmp_path, namespaces=True) as cluster:
        a, *_ = cluster.form()
        a.client.load(CHAIN, n=3)
        cluster.cut_link("b", "c")
        status = a.status_when("chain", lambda it: not {"b", "c"} <= set(hosts(it)))
        status = a.status_when("chain", lambda it: it["step"] > status["step"] + 20)
        assert re.search(r"host b .*host c|host c .*host b|hosts b and c", a.log), a.log
        assert "deadline" not in a.log
        a.client.stop("chain")
        check_chain(a.client, tasks=[])


def test_logs_status_and_metrics_are_whole_through_any_daemon(cluster, write_program):
    body = "async def step(self): print('step', self.ctx.step)"
    a, _, c = cluster.form("abc", "--http", "127.0.0.1:0")
    a.client.load(write_program(body, 'policy = "on_demand"'))
    command = [*MESHD, "--socket", c.socket, "logs", "it", "-f"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        try:
            for step in range(3):
                c.client.advance("it", 1)
                assert any(line.endswith(f"step {step}\n") for line in follower.stdout)
                if not step:
                    a.kill()
                    c.status_when("it", lambda it: hosts(it) != ["a"])
        finally:
            follower.kill()
    for daemon in (cluster.hosts["b"], c):
        pages = [
            httpx.get(f"http://127.0.0.1:{daemon.port('HTTP')}/{page}", trust_env=False).text
            for page in ("status", "metrics")
        ]
        assert all('"it"' in page for page in pages)
        assert "step 0" in [line["text"] for line in daemon.client.logs("it")["lines"]]


def test_another_version_of_a_library_is_pointed_out(cluster, tmp_path):
    (info := tmp_path / "site/gymnasium-0.1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: gymnasium\nVersion: 0.1\n")
    (a,) = cluster.form("a")
    cluster.start("b", env={"PYTHONPATH": str(info.parent)})
    until(lambda: "host b has joined, and its gymnasium is 0.1, not" in a.log)
    assert "gymnasium is 0.1" in json.dumps(a.client.hosts())
