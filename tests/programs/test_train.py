import time

import numpy as np
import pytest

import meshd
from meshd.testing import launch
from support.daemons import until
from support.scalar_train import ScalarTrain, bits, sample

PARAMS, LR, PER_TASK, INV, NEXT, X, Y, LOSS = 0x00, 0x10, 0x14, 0x18, 0x1C, 0x100, 0x500, 0x900


def words(member, offset, count=1):
    return member.view[offset : offset + 4 * count].view(np.uint32).tolist()


def spelled(values):
    return " ".join(f"{value:08x}" for value in values)


def drive(group, steps):
    """Give each member tasks, on its own, until it has reached `steps`."""
    while behind := [member for member in group if words(member, NEXT)[0] < steps]:
        tickets = [member.publish(meshd.OP_TASK, words(member, NEXT)[0]) for member in behind]
        for member, ticket in zip(behind, tickets, strict=True):
            member.wait(ticket)


def test_alone_it_follows_the_scalar_reference(link):
    reference = ScalarTrain(1)
    with launch("train", link=link) as (member,):
        assert member.call(meshd.OP_INIT) == 0
        assert len(member.view) == 0x1000
        x, y = words(member, X, 256), words(member, Y, 256)
        assert list(zip(x, y, strict=True)) == [tuple(map(bits, sample(i))) for i in range(256)]
        assert spelled(x[i] for i in (0, 1, 128, 255)) == "bf800000 bf7dfdfe 3b808100 3f800000"
        assert spelled(y[i] for i in (0, 1, 128, 255)) == "00000000 bcc9d479 3c49d92e 00000000"
        assert words(member, LR, 3) == [bits(0.005), 64, bits(1 / 32)]

        for task in range(6):
            assert member.call(meshd.OP_TASK, 64 * task) == 64
            assert words(member, PARAMS, 4) == list(map(bits, reference.run(64).params))
        assert words(member, LOSS, 256) == list(map(bits, reference.loss))
        assert words(member, NEXT, 5) == [384, 0, 0, 0, 0]
        assert member.counters == {"steps": 384, "timeouts": 0, "inits": 1}

        assert member.call(3, bits(0.25)) == 0
        assert words(member, LR) == [bits(0.25)]
        member.call(meshd.OP_TASK)
        assert spelled(words(member, PARAMS, 4)) == "bc11978e 3fc6d39c bc0ee3e8 bf8d124a"
        assert member.call(4) == meshd.R_BAD_OP


def test_subnormals_are_flushed(link):
    with launch("train", link=link) as (member,):
        member.call(meshd.OP_INIT)
        member.call(3, 0x00D9C7DD)
        member.call(meshd.OP_TASK)
        assert spelled(words(member, PARAMS, 4)) == "00000000 038a184e 00000000 00000000"


@pytest.mark.parametrize("late", [False, True])
def test_two_members_agree_with_the_reference_even_when_one_is_late(link, late):
    reference = ScalarTrain(2).run(384)
    with launch("train", 2, link=link) as group:
        for member in group:
            member.call(meshd.OP_INIT)
        if late:
            began = time.monotonic()
            assert [group[0].call(meshd.OP_TASK) for _ in range(2)] == [0, 0]
            assert time.monotonic() - began >= 0.2
            assert words(group[0], NEXT, 5) == [0, 1, 1, 1, 0]
            # They take turns: each finishes the round that the other has released, and times out.
            assert [group[rank].call(meshd.OP_TASK) for rank in (1, 0, 1)] == [1, 2, 2]
            assert group[0].counters["timeouts"] == 3
        drive(group, 384)
        for member in group:
            assert words(member, NEXT, 3) == [384, 0, 0]
            assert member.counters["steps"] == 384
            assert words(member, PARAMS, 4) == list(map(bits, reference.params))
            assert words(member, LOSS, 256) == list(map(bits, reference.loss))


@pytest.mark.parametrize(
    ("size", "steps", "params", "loss"),
    [
        (1, 1, "36622c64 3b4f5638 365b0141 3aa203f4", 0x3EFF022F),
        (1, 384, "b9a67170 3f22aece b9a5e63e 3dedea98", 0x3E70FA98),
        (2, 384, "b91e8262 3f22aed1 b91df764 3dedeaae", 0x3E7064F4),
        (3, 384, "b8ddda05 3f22aee9 b8dd0a2b 3dedebb9", 0x3E6FEE66),
        (2, 20000, "3806f56a 40276355 3808699f c0314e7f", 0x3BA196AA),
    ],
)
async def test_known_answers_through_a_daemon(daemon, link, size, steps, params, loss):
    async with meshd.AsyncClient(daemon.socket) as client:
        await client.load("train", n=size, steps=steps, link=link)
        status = await client.wait("train")
        assert (status["state"], status["step"]) == ("done", steps)
        assert bits(status["metrics"]["loss"]) == loss
        for rank in range(size):
            got = await client.get("train", "params", rank)
            assert spelled(got["values"].view(np.uint32)) == params


async def test_eight_members_follow_the_scalar_reference(daemon, link):
    async with meshd.AsyncClient(daemon.socket) as client:
        await client.load("train", n=8, steps=100, link=link)
        status = await client.wait("train")
        assert len({member["digest"] for member in status["members"]}) == 1
        got = await client.get("train", "params", 7)
    assert got["values"].tolist() == ScalarTrain(8).run(100).params


def test_a_task_reports_the_step_at_which_it_changed_the_rate(client):
    client.load("train", n=2)
    step = client.task("train", 3, 0)["step"]  # a rate of 0 freezes the parameters
    until(lambda: client.status("train")["committed_step"] > step)
    client.load("train", n=2, steps=step, name="again")
    client.wait("again")
    frozen, again = (client.get(name, "params")["values"] for name in ("train", "again"))
    assert frozen.tobytes() == again.tobytes()
