import pytest

import meshd
from meshd.testing import launch
from support.daemons import CHAIN
from support.scalar_chain import chain

ROUNDS = 125  # in each of a batch's 64 steps, so 125 batches are a million rounds


@pytest.mark.parametrize("batches", [4, pytest.param(125, marks=pytest.mark.soak)])
def test_no_round_is_stale_torn_or_lost_and_no_wake_up_is_missed(batches, link, write_program):
    """A missed wake-up would show as a timeout. So that a stall of the machine does not, this
    program waits for 20 s, not 100 ms."""
    folder = write_program("")
    (folder / "program.toml").write_text((CHAIN / "program.toml").read_text())
    patient = "from meshd.relay import exchange\nexchange.join.__kwdefaults__['bound_s'] = 20\n"
    (folder / "program.py").write_text((CHAIN / "program.py").read_text() + patient)

    with launch(folder, 2, link=link, config={"rounds": ROUNDS, "pause_every": 300}) as group:
        for member in group:
            member.call(meshd.OP_INIT)
        for _ in range(batches):
            tickets = [member.publish(meshd.OP_TASK) for member in group]
            assert [m.wait(ticket) for m, ticket in zip(group, tickets, strict=True)] == [64, 64]
        expected, _ = chain(2, 64 * batches, rounds=ROUNDS)
        for member in group:
            assert member.view[:8].view("u8")[0] == expected
            assert member.counters["timeouts"] == 0
