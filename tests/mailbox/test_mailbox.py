import mmap
import os
from contextlib import closing

import pytest

import meshd
from meshd import native
from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.region import Budget, Region


def node_of(mailbox, index=0):
    return native.Node(mailbox.control.map(), index, mailbox.next_ticket % 2**32, -1, False)


def door():
    return mmap.mmap(-1, mmap.PAGESIZE), 0


def test_ticket_numbers_wrap():
    with closing(Mailbox(1, 0, Budget(), door(), spin=False, first_ticket=2**32 - 100)) as mailbox:
        node = node_of(mailbox)
        for arg in range(200):
            assert node.claim() is None
            ticket = mailbox.publish(3, arg)
            assert mailbox.collect(ticket) is None
            number, _, taken, _ = node.claim()
            node.complete(number, taken + 1, 0)
            assert mailbox.collect(ticket) == (arg + 1, 0)


def test_a_full_ring_refuses_and_says_so():
    with closing(Mailbox(1, 0, Budget(), door(), spin=False)) as mailbox:
        for _ in range(64):
            mailbox.publish(0, 0)
        with pytest.raises(meshd.Error, match="64 open tickets"):
            mailbox.publish(0, 0)


def test_a_dead_node_loses_only_the_tickets_that_it_took():
    with closing(Mailbox(2, 0, Budget(), door(), spin=False)) as mailbox:
        nodes = node_of(mailbox, 0), node_of(mailbox, 1)
        tickets = [mailbox.publish(0, 0) for _ in range(3)]
        assert [node.claim()[0] for node in nodes] == tickets[:2]
        assert mailbox.forget_node(1) == [tickets[1]]
        assert nodes[0].claim()[0] == tickets[2]


def test_a_region_is_reserved_sealed_and_accounted_for():
    budget = Budget(1 << 20)
    with closing(Region("view", 1 << 19, budget)) as region:
        assert os.fstat(region.fd).st_blocks * 512 >= 1 << 19
        with pytest.raises(PermissionError):
            os.ftruncate(region.fd, 0)
        with pytest.raises(meshd.InputError, match="view needs 600,000 bytes"):
            Region("view", 600_000, budget)
    assert budget.used_bytes == 0
