import json
import os
import shutil
import socket
import ssl
import subprocess
from contextlib import suppress

import msgspec
import numpy as np
import pytest

import meshd
from meshd.cluster import calls
from meshd.cluster.network import certs
from meshd.core.cluster.state import place_ranks
from support.clusters import Proxy, free_port, needs_etcd
from support.daemons import CHAIN, GOSSIP, cli, digests, gone, kill, pids, run_json, until


@needs_etcd
@pytest.mark.slow
def test_every_command_works_through_any_daemon(cluster, write_program, tmp_path):
    a = cluster.start("a", "--control", "127.0.0.1:0")  # before etcd
    until(lambda: "waiting: etcd is away" in a.log)
    cluster.start_etcd()
    b, c = cluster.start("b"), cluster.start("c")
    cluster.await_hosts("abc")
    assert [host["name"] for host in json.loads(c.cli("hosts", "--json").stdout)["hosts"]] == list(
        "abc"
    )

    b.client.load("train", n=5, steps=300, link="direct")
    status = c.client.wait("train")
    assert sorted(member["host"] for member in status["members"]) == list("aabbc")
    assert digests(status) == digests(run_json("train", "-n", 5, "--steps", 300))
    assert a.client.export("train", tmp_path / "out") and (tmp_path / "out/state.npz").exists()
    with socket.create_connection(("127.0.0.1", a.port("text port"))) as port:
        port.sendall(b"groups\n")
        assert b"train done step 300 hosts b," in port.recv(4096)

    c.client.load("infer")
    a.status_when("infer", lambda status: status["fields"]["train_step"] == 300)
    assert {m["host"] for m in a.client.load("hello", n=3)["members"]} == {"a"}
    assert c.client.task("hello", 0, 5)["result"] == 22

    step = (
        "async def step(self): self.v += await self.ctx.allreduce({}); print('rank', self.ctx.rank)"
    )
    old, new = (write_program(step.format(n), 'policy = "on_demand"') for n in (1, 100))
    a.client.load(old, n=3)
    b.client.advance("it", 2)
    assert c.client.upgrade("it", new)["view"] == "kept"
    kill(pids(b.client.advance("it", 1))[2])
    c.client.rollback("it")
    assert b.client.advance("it", 1)["step"] == 4 and c.client.get("it", "v", 2)["values"][0] == 309
    assert "rank 2" in [line["text"] for line in b.client.logs("it")["lines"]]
    workers = pids(c.client.reset("it"))
    with pytest.raises(meshd.InputError, match="a group named 'it' exists"):
        b.client.load(old)
    b.client.unload("it")
    until(lambda: all(map(gone, workers)))
    assert [group["name"] for group in a.client.status()["groups"]] == ["hello", "infer", "train"]

    b.client.shutdown()
    assert digests(a.client.wait("train")) == digests(status)


@needs_etcd
@pytest.mark.slow
def test_an_export_brings_every_ranks_files_to_the_client(cluster, write_program, tmp_path):
    body = """
        async def step(self): pass
        async def export(self, folder): (folder / f"rank{self.ctx.rank}").write_text(str(folder))
    """
    a, _, c = cluster.form()
    a.client.load(write_program(body), n=5, steps=1)
    for daemon, out in ((a, tmp_path / "direct"), (c, tmp_path / "forwarded")):
        (out / "replay").mkdir(parents=True)
        (out / "replay/replay.json").touch()  # of an earlier run
        daemon.client.export("it", out)
        assert not (out / "replay").exists()
        written = {(out / f"rank{rank}").read_text() for rank in range(5)}
        assert len(written) == 3  # each host has a folder of its own, as on real hosts
        assert not any(os.path.exists(folder) for folder in written - {str(out)})
    c.client.stop("it")
    odd = body.replace('f"rank', 'f"\\udce9')
    assert c.client.upgrade("it", write_program(odd))["leader"] == "a"
    with pytest.raises(meshd.InputError, match="its name is not UTF-8"):
        a.client.export("it", tmp_path / "odd")
    assert [it["text"] for it in c.client.logs("it")["lines"]].count("stop: done at step 1") == 1


@needs_etcd
@pytest.mark.slow
def test_an_odd_build_and_a_missing_file_are_reported_with_their_host(
    cluster, write_program, tmp_path
):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/table").write_text("1")
    hidden = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        'mount -t tmpfs x "$0" && exec "$@"',
    ]
    if subprocess.run([*hidden, tmp_path / "data", "true"]).returncode:
        pytest.skip("hiding a file from one daemon needs a mount namespace")
    feature = np.show_config(mode="dicts")["SIMD Extensions"]["found"][-1]
    cluster.start_etcd()
    a = cluster.start("a")
    cluster.start("b", prefix=[*hidden, tmp_path / "data"])
    cluster.start("c", env={"NPY_DISABLE_CPU_FEATURES": feature})
    cluster.await_hosts("abc")

    loaded = a.cli("load", CHAIN, "-n", 3, "--steps", 1)
    assert (
        f"host c gets no rank, since its bits could differ: CPU features differ in {feature}"
        in loaded.stderr
    )
    assert "host c" not in loaded.stdout and feature in a.cli("hosts").stdout
    folder = write_program("async def step(self): pass", 'paths = ["data"]\n[config]\ndata = ""')
    with pytest.raises(meshd.InputError, match=r"on host b: .*data/table .* is missing"):
        a.client.load(folder, n=2, set={"data": str(tmp_path / "data/table")})
    assert a.client.load(folder, steps=1)["name"] == "it"


ASK = msgspec.msgpack.encode(calls.GetView("chain"))


@needs_etcd
@pytest.mark.slow
def test_neither_a_host_short_of_memory_nor_an_emptied_etcd_ends_a_daemon(cluster, write_program):
    cluster.start_etcd()
    a = cluster.start("a")
    cluster.start("b", "--memory-mb", 40)
    cluster.await_hosts("ab")
    big = write_program("""
        def __init__(self, ctx): ctx.array("big", 20 << 20, np.uint8)
        async def step(self): pass
    """)
    with pytest.raises(meshd.InputError, match=r"on host b: the commit store needs"):
        a.client.load(big, n=2)
    assert a.client.load(CHAIN, n=2)["deputy"] == "b"

    cluster.stop_etcd()
    shutil.rmtree(cluster.folder / "etcd")
    cluster.start_etcd()
    until(lambda: "etcd has lost what it held" in a.log)
    step = a.client.task("chain", 3, 1)["step"]
    a.status_when("chain", lambda status: status["step"] > step)


@needs_etcd
@pytest.mark.slow
def test_dropped_connections_lose_nothing_and_strangers_get_nothing(cluster, tmp_path):
    port = free_port()
    with Proxy(port) as proxy:
        cluster.start_etcd()
        a = cluster.start("a")
        cluster.start("b", f"--peer-listen=127.0.0.1:{port}", f"--advertise=127.0.0.1:{proxy.port}")
        cluster.await_hosts("ab")
        step = a.client.load(CHAIN, n=2)["step"]
        for _ in range(5):
            step = a.status_when("chain", lambda status, s=step: status["step"] > s + 200)["step"]
            proxy.drop()
        step = a.status_when("chain", lambda status: status["step"] > step + 400)["step"]
        status = a.client.stop("chain")
        assert digests(status) == digests(run_json(CHAIN, "-n", 2, "--steps", status["step"]))

    certs.make(tmp_path / "other")
    for folder in (None, tmp_path / "other"):
        stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
        if folder:
            stranger.load_cert_chain(folder / "cert.pem", folder / "key.pem")
        plain = socket.create_connection(("127.0.0.1", port), 30)
        with stranger.wrap_socket(plain) as tls, suppress(ssl.SSLError, ConnectionError):
            tls.sendall(len(ASK).to_bytes(4, "little") + ASK)
            assert tls.recv(1) == b""


def test_ranks_stay_where_they_can_and_the_others_even_things_out():
    assert place_ranks([None] * 5, "b", ["c", "a"]) == tuple("bcabc")
    assert place_ranks("abcabc", "b", ["c"]) == tuple("bbccbc")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--etcd http://localhost:1", "also needs --host, --peer-listen, --tls"),
        ("--peer x", "--etcd"),
        ("--etcd localhost:1 --host a --peer-listen 127.0.0.1:0 --tls tls", "URLs like"),
        ("--etcd http://localhost:1 --host a --peer-listen 127.0.0.1:0 --tls .", "`meshd certs`"),
    ],
)
def test_wrong_flags_are_refused(flags, words, tmp_path):
    certs.make(tmp_path / "tls")
    done = cli("serve", *flags.split(), cwd=tmp_path)
    assert done.returncode == 2 and words in done.stderr


def test_certs_never_replace_a_folder_in_use(tmp_path):
    assert cli("certs", tmp_path / "tls").returncode == 0
    assert (tmp_path / "tls/key.pem").stat().st_mode & 0o077 == 0
    assert cli("certs", tmp_path / "tls").returncode == 2


@needs_etcd
@pytest.mark.slow
def test_messages_split_arrays_and_resizes_cross_hosts(cluster, write_program, tmp_path):
    a, b, c = cluster.form()
    a.client.load(GOSSIP, n=4, steps=200)
    kill(pids(b.status_when("gossip", lambda status: status["step"] > 20))[1])
    status = c.client.wait("gossip")
    assert status["link"] == "relay"
    assert status["digest"] == run_json(GOSSIP, "-n", 4, "--steps", 200)["digest"]

    a.client.load(write_program("async def step(self): await self.ctx.recv(0)"), n=3)
    assert "deadlock" in b.client.wait("it")["error"]

    a.client.load("heat", steps=10**9, set={"rows": 200, "columns": 50})
    assert {member["host"] for member in b.client.resize("heat", 5)["members"]} == set("abc")
    assert len(c.client.resize("heat", 2)["members"]) == 2
    a.kill()
    status = b.client.stop("heat")
    flags = "--steps", status["step"], "--set", "rows=200", "--set", "columns=50"
    expected = run_json("heat", *flags, "--out", tmp_path / "alone")
    assert (len(status["members"]), status["digest"]) == (2, expected["digest"])
    c.client.export("heat", tmp_path / "out")
    assert (tmp_path / "out/state.npz").read_bytes() == (tmp_path / "alone/state.npz").read_bytes()
