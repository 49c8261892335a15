import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd.core import journal, pacing
from meshd.core.events import Sample
from meshd.core.faults import MAX_LOSSES_WITHOUT_PROGRESS, BackOff, Fault, RetryBudget
from meshd.core.kinds.beats import Beats
from meshd.core.watchdog import Watchdog
from meshd.errors import Error


@given(st.lists(st.tuples(st.integers(1, 4000), st.booleans()), min_size=1))
def test_beats_keep_their_phase_and_are_all_accounted_for(wakes):
    beats, now = Beats(8), 100.0
    beats.take(now, running=True, ready=True)
    for gap, ready in wakes:
        now += gap / 1024
        published = beats.published
        assert beats.take(now, running=True, ready=ready) == beats.published - published <= ready
        due = int((now - 100) * 8)
        assert beats.published + beats.missed == due
        assert beats.next_s == 100 + (due + 1) / 8


def test_back_off_doubles_to_a_cap_and_is_forgotten_after_good_health():
    back_off, now, delays = BackOff(), 0.0, []
    for _ in range(9):
        delays.append(back_off.schedule((0, 0), now))
        assert back_off.take_due(now) == []
        now += delays[-1]
        assert back_off.take_due(now) == [(0, 0)]
    assert delays == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    assert back_off.schedule((0, 0), now + 11) == 0.05


def test_kills_from_outside_count_only_while_nothing_moves():
    retries, kill = RetryBudget(), Fault(0, 5, False, "was killed")
    for step in range(1, 100):
        retries.progressed([Sample(0, step, (), {}, {})])
        retries.spend(kill, ends_epoch=True)
    for _ in range(MAX_LOSSES_WITHOUT_PROGRESS - 2):
        retries.spend(kill, ends_epoch=True)
    with pytest.raises(Error, match="25 times with no progress"):
        retries.spend(kill, ends_epoch=True)


def test_a_chore_that_costs_much_is_still_done_once_a_minute():
    spacing = pacing.checkpoint_spacing(1.0)
    spacing.done(cost_s=0.5, now_s=100)
    assert spacing.next_s == 110
    spacing.done(cost_s=500, now_s=100)
    assert spacing.next_s == 160


def watched(rounds, times):
    watch = Watchdog()
    for now in times:
        members = [Sample(round, 0, (1,), {}, {}, now * (round - min(rounds))) for round in rounds]
        watch.observe(members, [1] * len(rounds), set(), now)
    return watch


def test_only_the_ranks_that_others_wait_for_are_late_and_on_the_clock():
    watch = watched([5, 4, 5, 4], [0, 0.125, 0.25])
    assert (watch.late, watch.waited_s) == ([1, 3], 0.25)
    assert list(watch.busy_s().values()) == [0, 0.25, 0, 0.25]


def test_time_that_the_daemon_was_away_counts_against_nobody():
    assert watched([5, 4], [0, 0.125, 500]).busy_s()[1, 0] == 0.125


def test_the_journal_counts_only_the_bytes_that_it_holds(monkeypatch):
    monkeypatch.setattr(journal, "MAX_DATA_BYTES", 10)
    kept = journal.TaskLog(journal.Progress(entries=(journal.Entry(1, 0, 2, 0, bytes(6)),)), None)
    failed = kept.add(0, 2, 0, bytes(6))
    assert kept.full
    kept.drop(failed.serial)
    assert not kept.full
    kept.trim(1)
    kept.add(0, 2, 0, bytes(9))
    assert not kept.full
