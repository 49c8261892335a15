import numpy as np

import meshd
from meshd.testing import launch


def test_it_answers_and_counts():
    with launch("hello") as (member,):
        member.call(meshd.OP_INIT)
        assert bytes(member.view[:4]) == b"HELO"
        assert member.call(0, 0xFFFFFFFF) == 4
        assert member.call(0, 5) == 22
        assert member.view[4:12].view(np.uint32).tolist() == [5, 22]
        assert {member.call(op) for op in (2, 3, 254, 255, 2**32 - 1)} == {meshd.R_BAD_OP}
        assert (member.counters["tasks"], member.counters["inits"]) == (2, 1)


def test_two_nodes_run_each_ticket_exactly_once():
    with launch("hello") as (member,):
        member.call(meshd.OP_INIT)
        for first in range(0, 6400, 64):
            tickets = {arg: member.publish(0, arg) for arg in range(first, first + 64)}
            assert all(member.wait(ticket) == 3 * arg + 7 for arg, ticket in tickets.items())
        assert member.counters["tasks"] == 6400
