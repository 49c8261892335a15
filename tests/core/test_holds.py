"""Holds on request, and telling a deadlock from a message on its way."""

import pytest

from meshd.core import actions, events
from meshd.core.actions import TaskResult
from meshd.core.kinds.grants import MAX_TASKS_PER_HOLD
from meshd.mailbox.tickets import TicketKind, TicketStatus
from meshd.program.manifest import Policy
from meshd.relay.stall import Letter, Stall, WaitingCall
from support.model_group import SIZE, TAKEN, ModelGroup


def running(seed=0):
    """With two long grants open, in the first of which each member has just begun."""
    world = ModelGroup(seed, policy=Policy.CONTINUOUS)
    while not (
        world.members[0].step > 1000
        and len({(member.step, len(member.ring)) for member in world.members}) == 1
        and len(limits(world)) == 2
        and world.members[0].step + 20 < limits(world)[0]
    ):
        world.work()
    return world


def limits(world):
    tickets = (order.ticket for order in world.members[0].ring)
    return [ticket.limit for ticket in tickets if ticket.kind is TicketKind.GRANT]


def hold_at(world, steps):
    for rank, step in enumerate(steps):
        member = world.members[rank]
        member.held = True
        world._unheard.remove(rank)
        decided = world.feed(events.Held((rank,), step))
    return decided


def test_a_task_runs_at_the_highest_step_that_any_member_has_begun():
    world = running()
    step = world.members[0].step
    call = world.ask(events.RunTask, TAKEN, 1)
    assert actions.EndHold(step + 9) in hold_at(world, [step + 2, step + 9, step])
    world.work(200)
    assert world.replies[call] == TaskResult(0, step + 9)


@pytest.mark.parametrize("claimed", [0, 2**63])
def test_no_member_can_move_a_hold_outside_the_open_grants(claimed):
    world = running()
    for member in world.members:
        member.step = member.granted_from or member.step
    reached, limit = world.group.kind.furthest_step, limits(world)[-1]
    world.ask(events.RunTask, TAKEN, 1)
    assert actions.EndHold(limit if claimed else reached) in hold_at(world, [claimed] * SIZE)


def test_a_stop_does_not_wait_for_the_open_grants():
    world = running()
    step = world.members[0].step
    world.ask(events.SetRunning, False)
    hold_at(world, [step + 1] * SIZE)
    world.work(300)
    assert (world.group.state, world.group.commit.step) == ("stopped", step + 1)


def test_neither_tasks_nor_steps_starve():
    world = running()
    calls = []
    for _ in range(3000):
        while len(calls) - len(world.replies) < 100:
            calls.append(world.ask(events.RunTask, TAKEN, 0))
        world.work()
    steps = [reply.step for reply in world.replies.values()]
    assert len(steps) > 3 * MAX_TASKS_PER_HOLD
    assert max(map(steps.count, steps)) <= MAX_TASKS_PER_HOLD


def waiting(seen=(0, 0, 0), released=(0, 0, 0), letters=()):
    call = WaitingCall("recv(source=0, tag=0)", "program.py:7")
    return Stall(call, "step 3", 0, released, seen, letters, False)


def test_members_that_all_wait_are_no_deadlock_while_something_is_on_its_way():
    world = running()
    stalls = [waiting(released=(0, 64, 0)), waiting(), waiting()]
    world.feed(*map(events.Stuck, range(SIZE), stalls))
    assert world.group.error is None
    world.feed(events.Stuck(1, waiting(seen=(64, 0, 0))))
    assert "each of ranks 0, 1, 2 waits in recv(source=0, tag=0)" in str(world.group.error)


def test_a_member_at_a_hold_is_stuck_only_if_it_has_no_ticket_left():
    world = running()
    resting = Stall(None, "step 2", 1, (0, 0, 0), (0, 0, 0), (), False)
    world.feed(events.Stuck(0, resting), events.Stuck(1, waiting()), events.Stuck(2, waiting()))
    assert world.group.error is None


def test_a_commit_does_not_count_unless_each_pair_agrees_on_its_messages():
    world = ModelGroup(0, policy=Policy.ON_DEMAND)
    world.work(100)
    first = world.group.commit
    world.ask(events.RunSteps, 1)
    for rank, member in enumerate(world.members):
        while member.ring[0].ticket.kind is not TicketKind.COMMIT:
            world._run_member(rank)
    for rank, member in enumerate(world.members):
        order = member.ring.popleft()
        snapshot = world._perform(rank, order.ticket)[3]
        traffic = ((0, 0, 1), (0, 0, 0)) if rank == 0 else ((), ())
        world.feed(
            events.Completed(rank, order.number, 0, TicketStatus.OK, "", snapshot, traffic=traffic)
        )
    world.work(100)
    assert world.group.commit is first and world.group.wake_at_s > world.now_s
    letter = Letter(0, "a message with tag 5", "step 0", True, False)
    world.feed(events.Stuck(2, waiting(letters=(letter,))))
    assert "rank 0 sent rank 2 a message with tag 5" in str(world.group.error)
