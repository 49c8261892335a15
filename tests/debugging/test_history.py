"""Curves that keep their extremes, and `meshd diff`."""

import json
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshd import native
from meshd.mailbox.gauges import Gauges, control_bytes
from meshd.program.curves import Curves
from support.daemons import cli, run_json


def curves(saved=None):
    return Curves(Gauges(mmap.mmap(-1, control_bytes(1)), 0), saved or {})


def points_of(it):
    return [(step, repr(value)) for step, value, _ in it.save()["m"].points()]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([0.0, 1.0, 2.0, -np.inf, np.nan]) | st.floats(), min_size=1), st.data()
)
def test_what_stays_depends_only_on_the_points(values, data):
    cut = data.draw(st.integers(0, len(values)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "MAX_HISTORY_POINTS", 4)
        straight, resumed = curves(), curves()
        for step, value in enumerate(values):
            straight.record("m", step, value)
        resumed.record_many("m", np.arange(cut), np.array(values[:cut]))
        resumed = curves(resumed.save())
        resumed.record_many("m", np.arange(cut, len(values)), np.array(values[cut:]))
    kept, all_points = points_of(straight), list(enumerate(map(repr, values)))
    assert points_of(resumed) == kept == sorted(set(kept) & set(all_points))
    assert (kept[0], kept[-1]) == (all_points[0], all_points[-1])
    assert len(values) > 4 or kept == all_points
    heights = np.nan_to_num(values, nan=np.inf, posinf=np.inf, neginf=-np.inf)
    assert {heights.min(), heights.max()} <= {heights[step] for step, _ in kept}


def test_each_spike_of_a_long_run_stays():
    values, spikes = (
        np.random.default_rng(0).random(1_000_000),
        {3: 9.0, 412_345: -5.0, 999_998: 7.0},
    )
    values[list(spikes)] = list(spikes.values())
    (it := curves()).record_many("m", np.arange(len(values)), values)
    kept = {step: value for step, value, _ in it.save()["m"].points()}
    assert spikes.items() <= kept.items() and len(kept) <= native.MAX_HISTORY_POINTS + 4


@pytest.mark.slow
def test_diff_shows_settings_code_and_the_step_where_curves_part(write_program, tmp_path):
    body = "async def step(self): self.ctx.metric('=m', self.ctx.step > self.ctx.config['at'])"
    program, a, b = write_program(body, "[config]\nat = 30"), tmp_path / "a", tmp_path / "b"
    run_json(program, "-n", 2, "--steps", 50, "--out", a)
    (program / "program.py").write_text((program / "program.py").read_text() + "\n# changed\n")
    run_json(program, "-n", 2, "--steps", 60, "--set", "at=16", "--out", b)
    shown = cli("diff", a, b).stdout
    for words in ("at: 30 -> 16", "+# changed", "versions: the same", "they part at step 17"):
        assert words in shown
    assert "=m on rank 0, step 17: 0.0 -> 1.0" in shown
    assert json.loads(cli("diff", a, a, "--json").stdout)["first_step"] is None
    refused = cli("diff", a, tmp_path)
    assert refused.returncode == 2 and "has no run.json" in refused.stderr
