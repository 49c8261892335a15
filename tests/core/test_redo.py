"""Trials and comparisons, against the model. Its program may hide a count of its steps."""

import pytest

from meshd.core import events
from meshd.core.origin import Persistence
from meshd.program.manifest import Policy
from support.model_group import SIZE, TAKEN, ModelGroup

ON_DISK = Persistence(True, True, checkpoint_gap_s=1000)


def work_until(world, condition):
    for _ in range(20_000):
        if condition():
            return
        world.work()
    raise AssertionError("it is stuck")


def answer(world, *command):
    call = world.ask(*command)
    work_until(world, lambda: call in world.replies)
    return world.replies[call]


def started(seed, steps, hides_state, **options):
    world = ModelGroup(seed, paused=True, **options)
    world.default_steps, world.hides_state = steps, hides_state
    answer(world, events.Await, events.Milestone.LOADED)
    return world


@pytest.mark.parametrize("hides_state", [False, True])
def test_a_trial_finds_hidden_state_and_nothing_else_wherever_a_member_is_lost(hides_state):
    for seed in range(300):
        steps = [2, 3, 10, 100][seed % 4]
        world = started(seed, steps, hides_state, policy=Policy.CONTINUOUS)
        trial = world.ask(events.RunTrial, 0.1, 0.2, seed % 3 / 3)
        if seed % 5 == 0 and steps > 10:
            world.work(world.random.randrange(40))
            world.kill(seed % SIZE)
        work_until(world, lambda world=world, trial=trial: trial in world.replies)
        if not world.group.error:
            tried = world.replies[trial]
            assert 0 < world.group.commit.step == tried.step - tried.result < tried.step
            world.kill(0)
        work_until(world, lambda world=world: world.group.state in ("done", "failed"))
        if hides_state:
            assert "other bits in array 'history'" in str(world.group.error)
        else:
            assert world.group.state == "done"
            assert tried.result <= world.group.kind.compared_steps < steps


def test_a_run_of_one_step_has_no_trial():
    world = started(0, 1, True, policy=Policy.CONTINUOUS)
    assert answer(world, events.RunTrial, 0.1) is None


@pytest.mark.parametrize("seed", range(30))
def test_a_stop_ends_a_trial(seed):
    world = started(seed, None, False, policy=Policy.CONTINUOUS)
    trial = world.ask(events.RunTrial, 1000)
    world.work(seed * 3)
    answer(world, events.SetRunning, False)
    assert world.replies[trial] is None and world.group.state == "stopped"


def test_a_recovery_compares_with_a_commit_that_only_some_members_completed():
    world = started(0, None, True, policy=Policy.CONTINUOUS)
    world.feed(events.Resume())

    def is_partly_committed():
        tickets = world.group.kind.tickets.open.values()
        return any(one.snapshot for it in tickets for one in it.completions.values())

    work_until(world, lambda: world.group.commit.step > 0 and is_partly_committed())
    world.kill(0)
    work_until(world, lambda: world.group.error)
    assert "a restart changes the result" in str(world.group.error)


@pytest.mark.parametrize("hides_state", [False, True])
def test_the_next_daemon_compares_with_the_digest_in_the_journal(hides_state):
    world = started(0, None, hides_state, policy=Policy.ON_DEMAND, persistence=ON_DISK)
    world.feed(events.Resume())
    answer(world, events.RunSteps, 3)
    answer(world, events.SetRunning, False)  # which saves
    answer(world, events.SetRunning, True)
    answer(world, events.RunTask, TAKEN, 1)
    answer(world, events.RunSteps, 4)
    digest = world.group.commit.digest
    world.crash()
    assert world.group.commit.step == 3
    work_until(world, lambda: world.group.error or world.group.commit.step == 7)
    if hides_state:
        assert f"where it had had {digest}" in str(world.group.error)
    else:
        assert (world.group.commit.digest, world.group.kind.compared_steps) == (digest, 4)
