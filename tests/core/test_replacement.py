"""Every way that a reset, an upgrade, a rollback or a resize can go."""

import copy

import pytest

from meshd.core.replacement import TRANSITIONS, Outcome, Phase, Replacement, ViewFate
from meshd.program.manifest import Manifest

STARTS = {Phase.INHERIT, Phase.START_FRESH}


def courses(replacement, so_far=()):
    if replacement.over:
        yield replacement, so_far
    for outcome in Outcome:
        if (replacement.phase, outcome) in TRANSITIONS:
            assert len(so_far) < len(Phase), "it goes round in circles"
            (next_one := copy.copy(replacement)).advance(outcome)
            yield from courses(next_one, (*so_far, (replacement.phase, outcome)))


@pytest.mark.parametrize("fate", ViewFate)
def test_it_ends_with_one_group_and_that_is_the_one_on_disk(fate):
    ends = list(courses(Replacement(Manifest("it"), Manifest("it"), fate)))
    assert {end.phase for end, _ in ends} == {Phase.REPLACED, Phase.FAILED}
    for end, course in ends:
        tried = [phase for phase, _ in course]
        done = [phase for phase, outcome in course if outcome is Outcome.DONE]
        if end.phase is Phase.REPLACED:
            assert done[-3:] == [Phase.LIST, Phase.REPLICATE, Phase.SWITCH] and done[-4] in STARTS
            assert end.kept_view == (Phase.INHERIT in done) <= (Phase.PAUSE in done)
            assert (fate is ViewFate.KEPT) <= end.kept_view <= (fate is not ViewFate.ZEROED)
        else:
            assert done[-1] is Phase.ABANDON and Phase.SWITCH not in done
            assert Phase.LIST not in tried or {Phase.UNLIST, Phase.SWITCH} & set(tried)


def test_code_for_another_layout_never_pauses_the_old_group():
    replacement = Replacement(Manifest("it"), Manifest("it", view_abi=9), ViewFate.KEPT_IF_POSSIBLE)
    replacement.advance(Outcome.DONE)
    assert replacement.phase is Phase.START_FRESH


def test_an_outcome_that_the_table_lacks_is_a_broken_invariant():
    replacement = Replacement(Manifest("it"), Manifest("it"), ViewFate.ZEROED)
    replacement.advance(Outcome.DONE)
    with pytest.raises(AssertionError, match="START_FRESH cannot end as"):
        replacement.advance(Outcome.VIEW_UNUSABLE)
