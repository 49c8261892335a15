"""The snapshot protocol, in every order that a seed finds."""

import random

import pytest

from meshd.core.kinds.script.snapshots import Snapshots
from support.model_script import RIGHT, ModelScript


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
