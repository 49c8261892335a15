"""`--trace` and `--tensorboard`. Event files are read by TensorBoard itself."""

import json
from collections import Counter

import pytest

from support.daemons import cli, run_json

TALKS = """
    async def step(self):
        c = self.ctx
        if c.step == 20 and c.rank and first_time("kill"): os.kill(os.getpid(), 9)
        await c.allreduce(self.v)
        await c.sendrecv(self.v, 1 - c.rank, 1 - c.rank)
        c.metric("shared", c.step / 4)
        c.metric("own", c.rank)
"""


def spans_in(path):
    """Those of one thread must nest."""
    spans = [it for it in json.loads(path.read_text())["traceEvents"] if it["ph"] == "X"]
    ends = {}
    for span in sorted(spans, key=lambda it: (it["ts"], -it["dur"])):
        stack = [end for end in ends.get(span["tid"], []) if end > span["ts"] + 1e-4]
        assert span["dur"] >= 0 and all(span["ts"] + span["dur"] <= end + 1e-4 for end in stack)
        ends[span["tid"]] = [*stack, span["ts"] + span["dur"]]
    return spans


def scalars_in(folder):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reading.EventAccumulator(str(folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(it.step, it.value) for it in events.Scalars(tag)] for tag in tags}


def test_a_run_through_a_kill(write_program, tmp_path):
    trace, events = tmp_path / "trace.json", tmp_path / "events"
    flags = "-n", 2, "--steps", 300, "--trace", trace, "--tensorboard", events
    assert run_json(write_program(TALKS), *flags)["recoveries"] == 1
    spans = spans_in(trace)
    for pid in (1, 2):
        own = [it for it in spans if it["pid"] == pid]
        assert {it["args"]["step"] for it in own if it["name"] == "step"} == set(range(300))
        counts = Counter(it["name"] for it in own)
        assert counts["allreduce"] >= counts["sendrecv"] >= 300 and counts["launch"] == 2
    assert "recovering" in {it["name"] for it in spans if it["pid"] == 0}
    assert scalars_in(events)["shared"] == [(step, step / 4) for step in range(300)]
    assert scalars_in(events / "rank-1") == {"own": [(step, 1) for step in range(300)]}


def test_a_traced_program_in_c_keeps_its_bits(tmp_path):
    run = "train-c", "-n", 2, "--steps", 50
    assert run_json(*run, "--trace", tmp_path / "trace")["digest"] == run_json(*run)["digest"]
    assert Counter(it["name"] for it in spans_in(tmp_path / "trace"))["step"] == 100


def test_a_script_has_a_span_for_each_call(scripts, tmp_path):
    source = "x = np.ones(1)\nfor _ in range(30): world.Allreduce(MPI.IN_PLACE, x)\nprint(x[0])"
    flags = "--trace", tmp_path / "trace", "--tensorboard", tmp_path / "events"
    assert scripts.run(source, *flags).split() == [str(2.0**30)] * 2
    calls = [it for it in spans_in(tmp_path / "trace") if it["name"] == "Allreduce"]
    assert len(calls) == 60 and calls[0]["args"]["detail"].endswith("it.py:3")
    assert scalars_in(tmp_path / "events")["meshd/calls"][-1][1] >= 30


@pytest.mark.parametrize("flag", ["--trace", "--tensorboard", "--http"])
def test_a_bad_place_is_refused_before_the_run(flag):
    refused = cli("run", "train", flag, "/dev/null/x")
    assert refused.returncode == 2 and "/dev/null/x" in refused.stderr
