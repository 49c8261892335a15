"""The core against a model, with no process and no clock, in orders drawn from a seed."""

import pytest

from meshd.core import actions, events, journal
from meshd.core.actions import TaskResult, Ticket
from meshd.core.group import Group
from meshd.core.origin import Origin, Persistence
from meshd.core.tickets import Tickets
from meshd.errors import Code, Error, InputError
from meshd.mailbox.tickets import TicketStatus
from meshd.program.kinds import ProgramKind
from meshd.program.manifest import Policy
from support.model_group import (
    RAISES_ON_ONE,
    REFUSED_BY_ALL,
    REFUSED_BY_ONE,
    SIZE,
    TAKEN,
    Files,
    ModelGroup,
)

IN_MEMORY, ON_DISK = Persistence(), Persistence(True, True, checkpoint_gap_s=0.3)
ON_TWO_HOSTS = Persistence(True, True, True, 0.1)
PERSISTENCES = [IN_MEMORY, Persistence(checkpoints=True), ON_DISK, ON_TWO_HOSTS]


def loaded(*args, **options):
    world = ModelGroup(*args, **options)
    call = world.ask(events.Await, events.Milestone.LOADED)
    while call not in world.replies:
        world.work()
    return world


def storm(world, *, crashes):
    """Returns each task's op by its call, which is its argument too."""
    ops, draw = {}, world.random
    for turn in range(1500):
        chance = draw.random()
        if turn % 60 == 0 and chance < 0.5:
            world.kill(draw.randrange(SIZE))
        elif turn % 200 == 100 and chance < 0.5 and crashes:
            world.crash()
        elif chance < 0.04:
            op = draw.choice([TAKEN] * 6 + [REFUSED_BY_ALL, REFUSED_BY_ONE, RAISES_ON_ONE])
            ops[world.ask(events.RunTask, op, world.calls + 1)] = op
        elif chance < 0.05:
            world.ask(events.SetRunning, draw.random() < 0.8)
        elif chance < 0.06:
            world.ask(events.RunSteps, draw.randrange(200))
        elif chance < 0.07:
            world.ask(events.Await, events.Milestone.FRESH)
        elif chance < 0.073:
            world.ask(events.RunExport, "folder")
        elif chance < 0.076:
            world.ask(events.Confirm)
        else:
            world.work()
    world.failing_share = 0.0
    world.work(300)
    world.ask(events.SetRunning, False)
    for _ in range(100):
        world.work(200)
        if world.group.state == "stopped" and not world.chores:
            break
    assert world.group.state == "stopped"
    assert world.replies.keys() | world.cut_off == set(range(1, world.calls + 1))
    return ops


@pytest.mark.parametrize("seed", range(100))
def test_exactly_the_acknowledged_tasks_survive_and_every_call_is_answered_once(seed, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(journal, "MAX_ENTRIES", 4)
    world = loaded(seed, persistence=PERSISTENCES[seed % 4])
    world.failing_share = 0.1 if seed % 5 == 0 else 0.0
    ops = storm(world, crashes=world.persistence.journal)

    (history,) = {member.history for member in world.members}
    step_of = {call: step for step, call in history}
    assert len(step_of) == len(history), "a task ran twice"
    for call, op in ops.items():
        reply = world.replies.get(call)
        if isinstance(reply, TaskResult):
            assert op == TAKEN and step_of[call] == reply.step
        elif op in (REFUSED_BY_ONE, RAISES_ON_ONE) or (
            reply and reply.code in (Code.WRONG_STATE, Code.BUSY)
        ):
            assert call not in step_of
        elif isinstance(reply, InputError):
            assert op == REFUSED_BY_ALL and call in step_of
    assert any(isinstance(world.replies.get(call), TaskResult) for call in ops)


@pytest.mark.parametrize("seed", range(20))
def test_a_program_without_steps_runs_each_task_once_and_in_order(seed):
    world = loaded(seed, ProgramKind.TASK, PERSISTENCES[2 * (seed % 2)])
    ops = storm(world, crashes=False)
    ran = [call for call in ops if getattr(world.replies[call], "code", 0) != Code.WRONG_STATE]
    assert ran and all([call for _, call in member.history] == ran for member in world.members)
    for call in ran:
        assert isinstance(world.replies[call], TaskResult) == (ops[call] == TAKEN)


def resting(persistence):
    world = loaded(0, persistence=persistence, policy=Policy.ON_DEMAND)
    world.work(500)
    return world


def run_members_alone(world):
    """The disk and the deputy stand still."""
    for turn in range(60):
        world._run_member(turn % SIZE)


def end_chore(world, kind):
    (chore,) = [chore for chore in world.chores if isinstance(chore[0], kind)]
    world.chores.remove(chore)
    world._end_chore(*chore)
    return chore[0]


def test_a_reply_waits_for_the_journal_and_then_for_the_deputy():
    world = resting(ON_TWO_HOSTS)
    call = world.ask(events.RunTask, TAKEN, 1)
    run_members_alone(world)
    end_chore(world, actions.Append)
    assert call not in world.replies
    end_chore(world, actions.Replicate)
    assert world.replies[call] == TaskResult(0, 0)


def test_tasks_that_end_during_a_write_share_the_next():
    world = resting(ON_DISK)
    for arg in range(5):
        world.ask(events.RunTask, TAKEN, arg)
    run_members_alone(world)
    batches = [end_chore(world, actions.Append).batch for _ in range(2)]
    assert [[task.arg for task in batch.tasks] for batch in batches] == [[0], [1, 2, 3, 4]]


def test_a_full_journal_forces_a_checkpoint_and_refuses_only_while_that_fails(monkeypatch):
    monkeypatch.setattr(journal, "MAX_ENTRIES", 2)
    world = resting(Persistence(True, True, checkpoint_gap_s=1e9))
    calls = [world.ask(events.RunTask, TAKEN, arg) for arg in range(10)]
    world.work(2000)
    assert all(isinstance(world.replies[call], TaskResult) for call in calls)

    world.failing_share = 1.0
    refused = world.ask(events.RunTask, TAKEN, 10)
    world.work(200)
    assert world.replies[refused].code is Code.BUSY
    world.failing_share = 0.0
    taken = world.ask(events.RunTask, TAKEN, 11)
    world.work(200)
    assert isinstance(world.replies[taken], TaskResult)


def test_after_its_files_are_deleted_nothing_is_acknowledged_until_all_is_saved_again():
    world = resting(Persistence(True, True, checkpoint_gap_s=1e9))
    world.ask(events.RunTask, TAKEN, 1)
    world.work(200)
    world.files = Files()
    world.feed(events.FilesLost())
    call = world.ask(events.RunTask, TAKEN, 2)
    while call not in world.replies:
        world.work()
    world.crash()
    world.work(200)
    assert world.members[0].history == ((0, 1), (0, 2))


def test_a_pause_during_a_save_is_not_taken_for_its_cost():
    world = resting(Persistence(checkpoints=True))
    for pause_s in (3.0, 0.0):
        world.ask(events.RunSteps, 1)
        began_s = world.now_s
        while not world.chores:
            world.work()
        assert world.now_s - began_s < 1.1
        world.now_s += pause_s
        end_chore(world, actions.Save)


def test_a_ticket_for_some_ranks_closes_without_the_others():
    published = []
    tickets = Tickets(3, published)
    tickets.publish("for two", Ticket.task(TAKEN, 0, None), (0, 2))
    assert published[0].ranks == (0, 2) and tickets.owed == [1, 0, 1]
    assert tickets.complete(events.Completed(2, 0, 0, TicketStatus.OK)) is None
    with pytest.raises(AssertionError, match="a rank completes each of its tickets once"):
        tickets.complete(events.Completed(1, 0, 0, TicketStatus.OK))
    assert tickets.complete(events.Completed(0, 0, 0, TicketStatus.OK)).purpose == "for two"


def test_a_restarted_leader_asks_its_deputy_even_if_the_call_changes_nothing():
    world = resting(ON_TWO_HOSTS)
    world.ask(events.SetRunning, False)
    end_chore(world, actions.Append)
    world.crash(restarts=True)
    call = world.ask(events.Await, events.Milestone.LOADED)
    while call not in world.replies:
        world.work()
    assert not world.deputys_files.batches[-1].running


def test_an_inherited_view_outlives_a_worker_that_dies_as_the_last_one_joins():
    world = resting(IN_MEMORY)
    origin = Origin(commit=world.group.commit, inherited_from=ProgramKind.TASK)
    group = Group(world.spec, origin, IN_MEMORY)
    group.handle([], 0.0)
    joined = [events.Ready((rank, 0), ProgramKind.TASK, 1) for rank in range(SIZE)]
    decided = group.handle([*joined, events.Exited((0, 0), -9, "")], 0.0)
    assert [it.commit for it in decided if isinstance(it, actions.Launch)] == [origin.commit]


def test_steps_that_were_acknowledged_are_run_again_past_the_new_codes_default():
    world = resting(IN_MEMORY)
    world._start(Origin(paused=True, commit=world.group.commit, progress=journal.Progress(120)))
    world.default_steps = 50
    call = world.ask(events.Await, events.Milestone.SETTLED)
    world.work(500)
    assert world.replies[call] is None and world.group.commit.step == 120


def test_each_restart_of_a_worker_gets_the_whole_of_its_time():
    world = loaded(0, ProgramKind.TASK, policy=Policy.ON_DEMAND)
    sampled = events.Sampled((events.Sample(0, 0, (0,), {}, {}),) * SIZE)
    for _ in range(30):
        world.kill(0)
        for _ in range(30):
            world.now_s += 0.2
            assert not any(isinstance(action, actions.Kill) for action in world.feed(sampled))


def test_a_group_that_fails_answers_everybody_who_waits():
    world = resting(IN_MEMORY)
    calls = [world.ask(events.RunTask, TAKEN, 1), world.ask(events.RunSteps, 5)]
    world.feed(events.Abort(Error("the end")))
    assert [str(world.replies[call]) for call in calls] == ["the end"] * 2
