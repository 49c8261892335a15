"""Messages between real workers: through crashes, and when the program is mistaken."""

import textwrap

import numpy as np
import psutil
import pytest

import meshd
from meshd.testing import launch
from support.daemons import GOSSIP, cli, kill, pids, run_json


def stepping(write_program, body, manifest="", method="step(self)"):
    head = f"async def {method}:\n    ctx, rank = self.ctx, self.ctx.rank\n"
    others = "" if method.startswith("step") else "\nasync def step(self): pass"
    return write_program(head + textwrap.indent(textwrap.dedent(body), "    ") + others, manifest)


def test_the_bits_depend_on_neither_the_link_nor_timing_nor_kills(daemon, client):
    client.load(GOSSIP, n=3, steps=400, name="calm")
    expected = client.wait("calm")
    assert expected["link"] == "direct"
    for link in ("direct", "relay"):
        client.load(GOSSIP, n=3, steps=400, name=link, link=link, set={"pause_every": 3})
        for rank, step in enumerate((50, 150)):
            kill(pids(daemon.status_when(link, lambda it, step=step: it["step"] >= step))[rank])
        status = client.wait(link)
        assert status["recoveries"] and status["digest"] == expected["digest"]


@pytest.mark.slow
def test_nor_on_chaos(link):
    flags = GOSSIP, "-n", 5, "--steps", 1500
    status = run_json(*flags, "--link", link, "--chaos", 3)
    assert status["recoveries"] and status["digest"] == run_json(*flags)["digest"]


MISTAKES = {
    "both receive first": (
        "await ctx.recv(1 - rank, tag=4)",
        "deadlock",
        "rank 0 waits in recv(source=1, tag=4) in step 0, at {program}:14",
        "rank 1 waits in recv(source=0, tag=4) in step 0, at {program}:14",
    ),
    "nobody sends": (
        "if rank and ctx.step == 2:\n    await ctx.sendrecv(self.v, None, 0)",
        "deadlock",
        "rank 0 has finished step ",
        "rank 1 waits in sendrecv(int64 (4,), to=None, source=0, tag=0) in step 2, at {program}:15",
    ),
    "the tags differ": (
        "await ctx.sendrecv(1, 1 - rank, 1 - rank, tag=rank)",
        "deadlock",
        "rank 1 sent rank 0 a message with tag 1 in step 0, which has not been received",
    ),
    "a receive meets a collective": (
        "await (ctx.recv(0) if rank else ctx.allreduce(self.v))",
        "deadlock",
        "rank 0 waits in allreduce(int64 (4,), op='sum')",
        "collectives do not match",
    ),
    "nobody receives": (
        "if rank and ctx.step == 3:\n    time.sleep(0.05)\n"
        "    await ctx.send(np.ones(10**6), 0, tag=9)",
        "left over: rank 1 sent rank 0 a message with tag 9 in step 3",
    ),
    "nobody receives in the last step": (
        "if rank and ctx.step == 4:\n    time.sleep(0.05)\n    await ctx.send(1, 0, tag=9)",
        "left over: rank 1 sent rank 0 a message with tag 9 in step 4",
    ),
    "it is received a step late": (
        "await ctx.send(1, 0) if rank else ctx.step and await ctx.recv(1)",
        "left over: rank 1 sent rank 0 a message with tag 0 in step 0",
    ),
    "a rank out of range": (
        "await ctx.send(1, rank + 1)",
        "`to` must be a rank from 0 to 1, not 2",
        'File "{program}", line 14',
    ),
    "an out that does not fit": (
        "await ctx.sendrecv(np.ones(3), 1 - rank, 1 - rank, out=self.v)",
        "it is int64 (4,), and the message is float64 (3,)",
    ),
    "subgroups in other orders": (
        "await ctx.subgroup([rank, 1 - rank]).allreduce(1)",
        "deadlock",
        "rank 1 waits in subgroup([1, 0]).allreduce(",
        "disagree about a subgroup",
    ),
    "each is the root of its subgroup": (
        "await ctx.subgroup([rank, 1 - rank]).broadcast(1)",
        "its part of broadcast() of another subgroup",
        "disagree about a subgroup",
    ),
    "a flood before any receive": (
        "for _ in range(300):\n    await ctx.send(np.empty(1 << 20, 'B'), 1 - rank)",
        "deadlock",
        "fill the inbox of ranks 0, 1, whose limit is 268,435,456 bytes",
    ),
}


def test_mistakes_are_named(client, write_program, link):
    programs = {name: stepping(write_program, body) for name, (body, *_) in MISTAKES.items()}
    for name, folder in programs.items():
        client.load(folder, n=2, steps=5, link=link)
        status = client.wait("it")
        assert status["state"] == "failed" and status["committed_step"] < 5, name
        for text in MISTAKES[name][1:]:
            assert text.format(program=folder / "program.py") in status["error"], name
        client.unload("it")


@pytest.mark.parametrize(
    ("body", "method", "size", "shown"),
    [
        ("await ctx.recv(0)", "step(self)", 1, "deadlock"),
        ("await ctx.recv(0)", "init(self)", 2, "waits in recv(source=0, tag=0) in init"),
        ("await ctx.send(1, 0, tag=3)", "init(self)", 1, "a message with tag 3 in init"),
    ],
)
def test_they_exit_with_status_1(write_program, body, method, size, shown):
    done = cli("run", stepping(write_program, body, method=method), "-n", size, "--steps", 3)
    assert done.returncode == 1 and shown in done.stderr


@pytest.mark.parametrize(
    ("body", "shown"),
    [("rank or await ctx.recv(1)", "deadlock"), ("await ctx.send(1, 0)", "never received")],
)
def test_a_mistake_in_an_export_fails_only_that(client, write_program, tmp_path, body, shown):
    folder = stepping(write_program, body, 'policy = "on_demand"', "export(self, folder)")
    client.load(folder, n=2)
    with pytest.raises(meshd.Error, match=shown):
        client.export("it", tmp_path / "out")
    assert client.advance("it", 3)["committed_step"] == 3


def test_a_slow_peer_is_no_deadlock_and_is_the_one_that_is_late(
    daemon, client, write_program, tmp_path
):
    body = """
        while rank == 2 and not (TMP / "go").exists():
            time.sleep(0.01)
        await ctx.sendrecv(1, rank - 1 if rank else None, None)
        await ctx.sendrecv(1, None, rank + 1 if rank < 2 else None)
        await ctx.barrier()
    """
    client.load(stepping(write_program, body), n=3, steps=2)
    status = daemon.status_when("it", lambda status: status["waited_s"] >= 0.5)
    assert status["waiting_for"] == [2]
    (tmp_path / "go").touch()
    assert client.wait("it")["state"] == "done"


def test_the_deadline_strikes_the_rank_that_hangs_and_not_those_that_wait(client, write_program):
    body = """
        while rank == 1 and first_time("hang"):
            time.sleep(100)
        await (ctx.send(1, 0) if rank else ctx.recv(1))
    """
    client.load(stepping(write_program, body, "task_ms = 400"), n=2, steps=2)
    status = client.wait("it")
    assert status["state"] == "done" and [it["restarts"] for it in status["members"]] == [0, 1]


def test_a_fast_sender_is_held_back_by_a_slow_receiver(client, write_program):
    body = """
        x = np.ones(1 << 20, "B")
        if rank == 1:
            for _ in range(700):
                await ctx.send(x, 0)
        elif rank == 2:
            time.sleep(1.5)
            await ctx.send(1, 0)
        else:
            await ctx.recv(2)
            self.v[0] = sum([(await ctx.recv(1, out=x))[-1].item() for _ in range(700)])
            status = Path("/proc/self/status").read_text()
            ctx.metric("peak", int(status.split("VmHWM:")[1].split()[0]))
        self.v[:] = await ctx.broadcast(self.v)
    """
    client.load(stepping(write_program, body), n=3, steps=1)
    status = client.wait("it")
    assert client.get("it", "v")["values"][0] == 700
    resting_kib = psutil.Process(pids(status)[2]).memory_info().rss >> 10
    assert status["metrics"]["peak"] - resting_kib < 280 << 10


def test_a_program_without_steps_is_told_that_it_has_no_messages(client, write_program):
    with pytest.raises(meshd.InputError, match="need a step program"):
        client.load(write_program("async def init(self): await self.ctx.gather(1)"), n=2)


# In the harness.


def test_a_member_at_a_hold_takes_in_what_is_sent_to_it(write_program, link):
    body = (
        "self.v[0] = (await ctx.recv(0)).sum() if rank else await ctx.send(np.ones(10**6), 1) or 0"
    )
    with launch(stepping(write_program, body, "steps_per_task = 2"), 2, link=link) as group:
        for member in group:
            member.call(meshd.OP_INIT)
            while member.counters["steps"] < 2:
                member.call(meshd.OP_TASK)
        assert group[1].view[:8].view(np.int64)[0] == 10**6


@pytest.mark.parametrize(
    ("body", "shown"),
    [("await ctx.recv(1 - rank)", "deadlock"), ("await ctx.send(1, 1 - rank)", "left over")],
)
def test_the_harness_names_mistakes_too(write_program, body, shown):
    with launch(stepping(write_program, body), 2, link="auto") as group:
        for member in group:
            member.call(meshd.OP_INIT)
        with pytest.raises(meshd.Error, match=shown):
            for member in group * 5:
                member.call(meshd.OP_TASK)


# A seccomp filter under which process_vm_readv fails, as it does in many containers.
FORBID_BORROWING = """
import ctypes, errno, platform, struct
number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
load_number, jump_if_equal, give = 0x20, 0x15, 0x06
rules = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, number)]
rules += [(give, 0, 0, 0x50000 | errno.EPERM), (give, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
assert prctl(set_seccomp, 2, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
"""


def test_long_messages_arrive_even_where_a_rank_may_not_read_anothers_memory(write_program):
    body = f"""
if rank == 1 and ctx.step == 1:
{textwrap.indent(FORBID_BORROWING, "    ")}
def part(source, to):
    return np.arange(100_000) * (source + 1) + to + ctx.step
received = await ctx.alltoall([part(rank, to) for to in range(3)])
assert all((received[source] == part(source, rank)).all() for source in range(3))
"""
    status = run_json(stepping(write_program, body), "-n", 3, "--steps", 4)
    assert (status["step"], status["recoveries"]) == (4, 0)
