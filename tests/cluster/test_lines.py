"""What members on different hosts send each other has the bits that it has on one host."""

import os
import sys

import pytest

from support.clusters import Proxy, free_port, needs_etcd
from support.daemons import digests, kill, pids, run_json, until

pytestmark = [needs_etcd, pytest.mark.slow]

EVERY_SIZE = """
    async def step(self):
        ctx = self.ctx
        draw = np.random.default_rng([ctx.rank, ctx.step]).standard_normal
        count = (3, 5_000, 70_001, 1_300_000)[ctx.step % 4]
        parts = [await ctx.allreduce(draw(count, np.float32))]
        parts.append(await ctx.sendrecv(draw(count), (ctx.rank + 1) % 5, (ctx.rank - 1) % 5))
        parts.append(await ctx.allgather(draw(count // 3)))
        parts.append(await ctx.broadcast(draw(count), ctx.step % 5))
        own = sum(int(np.frombuffer(it.tobytes(), np.uint32).sum()) for it in parts)
        self.v[:] = (self.v * 3 + await ctx.allreduce(own * (ctx.rank + 1))) % 2**50
"""


@pytest.mark.parametrize("flags", [(), ("--unencrypted",)])
def test_sums_and_messages_of_every_size_come_through_a_kill(cluster, write_program, flags):
    a, _, c = cluster.form("abc", *flags)
    a.client.load(program := write_program(EVERY_SIZE), n=5, steps=24)
    kill(pids(a.status_when("it", lambda status: status["step"] > 4))[1])
    status = c.client.wait("it")
    assert digests(status) == digests(run_json(program, "-n", 5, "--steps", 24))


@pytest.mark.parametrize(("flags", "is_plain"), [("ab", True), ("a", False), ("", False)])
def test_data_is_plain_only_if_both_hosts_allow_it_and_crosses_once(
    cluster, write_program, flags, is_plain
):
    body = """
        async def step(self):
            await self.ctx.broadcast(np.frombuffer(b"a secret" * 125_000, np.uint8))
    """
    with Proxy(port := free_port()) as proxy:
        cluster.start_etcd()
        plain = {name: ["--unencrypted"] * (name in flags) for name in "ab"}
        a = cluster.start("a", *plain["a"])
        listen = f"--peer-listen=127.0.0.1:{port}", f"--advertise=127.0.0.1:{proxy.port}"
        cluster.start("b", *listen, *plain["b"])
        cluster.await_hosts("ab")
        a.client.load(write_program(body), n=6, steps=3)
        assert a.client.wait("it")["state"] == "done"
        assert (b"a secret" in proxy.carried) == is_plain
        assert 3_000_000 < len(proxy.carried) < 4_000_000  # b has three members


def test_a_pipeline_comes_through_the_loss_of_a_stages_host(cluster, write_program):
    inbox, fold = (
        'inbox = "16:8"\ninbox_type = "n"',
        """
        def consume(self, record):
            number = int.from_bytes(record, "little")
            self.v[:2] = self.v[0] + 1, (self.v[1] * 31 + number) % 2**50
    """,
    )
    count = "async def step(self): self.ctx.push(np.int64(self.ctx.step))"
    a, b, c = cluster.form()
    b.client.load(write_program(fold, inbox), name="sink", n=2)
    a.client.load(write_program(count, 'feeds = ["sink:n"]'), name="source", steps=1500)
    c.status_when("sink", lambda status: status["pipes"]["consumed"] > 100)
    b.kill()
    assert c.client.wait("source")["state"] == "done"
    until(lambda: c.client.get("sink", "v")["values"][0] >= 1500)
    total = 0
    for number in range(1500):
        total = (total * 31 + number) % 2**50
    assert c.client.get("sink", "v")["values"][:2].tolist() == [1500, total]
    c.client.stop("sink")
    a.client.load(write_program(count, 'feeds = ["sink:n"]'), name="late", steps=3)
    c.status_when("sink", lambda status: status["pipes"]["in_inbox"] == 3)
    assert "3 records that were waiting in sink" in c.client.unload("sink")["warnings"][0]


def run_script(daemon, scripts, source, *prelude, n):
    scripts.write(source, *prelude)
    environment = [os.fsencode(f"{name}={value}") for name, value in scripts.environment.items()]
    command = [os.fsencode(sys.executable)], [b"it.py"], os.fsencode(scripts.folder)
    daemon.client.exec(*command, environment=environment, n=n, name="it")
    status = daemon.client.wait("it")
    lines = daemon.client.logs("it")["lines"]
    return status, sorted(line["text"] for line in lines if line["rank"] is not None)


def test_a_script_wakes_from_its_snapshot_on_every_host(cluster, scripts):
    source = """
        x = np.random.default_rng(rank).random(400_000)
        for turn in range(6):
            world.Allreduce(MPI.IN_PLACE, x)
            x = np.sin(world.sendrecv(x + rank, (rank + 1) % size))
            if turn == 2: snapshot()
            if turn == 4: die_once(rank=1)
        print(rank, x.sum().hex())
    """
    status, printed = run_script(cluster.form("ab")[0], scripts, source, n=3)
    assert [member["host"] for member in status["members"]] == list("aba")
    assert (status["state"], status["recoveries"]) == ("done", 1)
    assert printed == sorted(scripts.run(source, n=3).splitlines())


def test_ddp_has_the_weights_of_one_host_and_its_store_is_refused(cluster, scripts):
    pytest.importorskip("torch")
    source = """
        import contextlib, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(700, 700))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.rand(4, 700)).square().mean().backward()
            optimizer.step()
        print(model.module.weight.double().sum().item().hex())
        dist.barrier()
        dist.distributed_c10d._get_default_store().add("count", 1)
    """
    status, printed = run_script(cluster.form("ab")[0], scripts, source, "", n=2)
    assert "no torch.distributed store across hosts" in status["error"]
    assert scripts.run(source, prelude="").split()[0] in printed
