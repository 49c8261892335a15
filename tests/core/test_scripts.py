"""The snapshot protocol, in every order that a seed finds."""

import random

import pytest

from meshd.core import events
from meshd.core.kinds.script.snapshots import Snapshots
from meshd.script import messages
from support.model_script import RIGHT, SIZE, ModelScript


@pytest.mark.slow
def test_a_loss_at_every_moment_changes_nothing():
    states, keeps = set(), 0
    for seed in range(6):
        (calm := ModelScript(seed)).run({})
        keeps += calm.keeps
        for moment in range(calm.moves):
            for blows in ([ModelScript.lose_rank], [ModelScript.lose_copy, ModelScript.lose_rank]):
                model = ModelScript(seed)
                assert model.run({moment: blows}) == RIGHT, (seed, moment)
                assert not any(model.copies.values())
                states |= model.states_at_loss
    assert keeps > 6
    assert states >= {("joining", False), ("running", False), ("asking", False), ("asking", True)}


def test_losses_of_ranks_and_copies_in_a_row():
    for seed in range(400):
        dice = random.Random(seed)
        first = dice.randrange(200)
        kinds = ModelScript.lose_rank, ModelScript.lose_copy
        blows = {first + dice.randrange(60): [dice.choice(kinds)] for _ in range(6)}
        assert ModelScript(seed).run(blows) == RIGHT, seed


def test_the_model_notices_a_snapshot_that_leaves_messages_behind(monkeypatch):
    fork = Snapshots._fork

    def forgetful(self, attempt, now_s):
        for rank, counters in attempt.paused.items():
            attempt.paused[rank] = type(counters)(0, (0, 0, 0), counters.taken, counters.calls)
        fork(self, attempt, now_s)

    monkeypatch.setattr(Snapshots, "_fork", forgetful)
    with pytest.raises(AssertionError):
        test_losses_of_ranks_and_copies_in_a_row()


def test_a_mismatch_is_not_told_from_a_report_that_is_out_of_date():
    def hear(rank, message):
        model._feed([events.Said(rank, message, model._counters(rank))])

    def stalled(call, rounds):
        nothing, calls = (0,) * SIZE, ((call, "it.py:1"),)
        return messages.Stalled(
            nothing, nothing, rounds, calls, True, False, messages.Choice.NONE, 0, (), False,
            messages.History(),
        )  # fmt: skip

    model = ModelScript(0)
    for rank in range(SIZE):
        model._move(rank)
    model._feed(list(model.news))
    hear(0, stalled("Allreduce()", (1, 0, 0)))
    hear(1, messages.Mismatched("their calls differ"))
    for rank in 1, 2:
        hear(rank, stalled("Barrier()", (1, 1, 1)))
    assert not model.group.error
    hear(0, stalled("Allreduce() of 4 bytes", (1, 1, 1)))
    assert "rank 0 waits in Allreduce() of 4 bytes" in str(model.group.error)
