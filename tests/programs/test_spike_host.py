import re
import threading
from pathlib import Path

import numpy as np
import pytest

import meshd
from meshd.programs.spike import Chips, Network
from support.daemons import kill, pids

PAGE = (Path(__file__).parents[2] / "docs/guides/spike.md").read_text()
(EXAMPLE,) = re.findall(r'^```python title="learn.py"\n(.*?)^```', PAGE, re.MULTILINE | re.DOTALL)


def small(spikes=()):
    network, rng = Network(), np.random.default_rng(0)
    network.add_input("in", 4, spikes)
    for name in "ab":
        network.add_block(name, 6, bias=0.9)
        network.connect("in", name, rng.normal(0.005, 0.01, (4, 6)))
    network.connect("a", "b", rng.normal(0, 0.01, (6, 6)), learning_rate=1e-3)
    network.probe("v", "b", "voltage")
    network.probe("smooth", "b", weights=rng.random((6, 2)), tau_s=0.01)
    return network


def test_input_gives_the_same_whether_known_beforehand_or_sent_each_step(daemon):
    spikes = [(step, step % 4) for step in range(1, 301, 3)]
    with Chips(small(spikes), socket=daemon.socket) as chips:
        chips.run(300, blocking=False)
        chips.wait()
    expected = {name: chips.read(name) for name in ("v", "smooth")}
    assert expected["smooth"].shape == (300, 2) and expected["smooth"].any()

    with Chips(small(), 3, socket=daemon.socket) as chips:
        pieces = []
        for step in range(1, 81):
            chips.step({"in": [index for at, index in spikes if at == step]})
            pieces.append(chips.read("smooth"))
        np.testing.assert_array_equal(np.concatenate(pieces), expected["smooth"][:80])
        np.testing.assert_array_equal(chips.read("v"), expected["v"][:80])
    assert daemon.client.status() == {"groups": []}


@pytest.mark.slow
def test_the_example_learns_and_a_killed_member_changes_nothing_that_the_host_sees(daemon):
    exec(EXAMPLE, example := {"__name__": "example"})
    with Chips(example["network"], 2, socket=daemon.socket) as chips:
        calm = np.array(list(example["learn"](chips, example["STEPS"])))
    first, last = (np.sqrt(np.mean(part**2)) for part in (calm[:500], calm[-500:]))
    assert last < first / 5

    with Chips(example["network"], 3, socket=daemon.socket) as chips:
        for step, error in enumerate(example["learn"](chips, 200)):
            assert error == calm[step]
            if step in (60, 130):
                kill(pids(daemon.client.status(chips.name))[step % 3])
        assert daemon.client.status(chips.name)["recoveries"] == 2


def test_spikes_past_the_limit_are_dropped_counted_and_warned_of(daemon):
    with Chips(small(), max_spikes_per_step=5, socket=daemon.socket) as chips:
        with pytest.warns(UserWarning, match="max_spikes_per_step"):
            chips.step({"in": range(4)})  # each goes to two cores
        assert daemon.client.status(chips.name)["members"][0]["counters"]["dropped_spikes"] == 3
        for call, words in (
            (lambda: chips.step({"in": [4]}), "indices from 0 to 3"),
            (lambda: chips.step(errors={"b": [1.0]}), "learns from 3 numbers"),
            (lambda: chips.read("w"), "no probe 'w'"),
            (lambda: daemon.client.req(chips.name, b"abc"), "int32"),
        ):
            with pytest.raises(meshd.InputError, match=words):
                call()
        assert chips.steps == 1


def test_connecting_is_retried_until_a_daemon_is_there(serve, tmp_path):
    with pytest.raises(meshd.Error), Chips(small(), socket=tmp_path / "sock", connect_s=0.1):
        pass
    starter = threading.Thread(target=serve)
    starter.start()
    with Chips(small(), socket=tmp_path / "sock", connect_s=60) as chips:
        chips.run(3)
    starter.join()
    assert len(chips.read("v")) == 3


@pytest.mark.parametrize(
    ("count", "words"), [(0, "there are none"), (1, "there is 'p0'"), (99, "'p8', ..., 'p96'")]
)
def test_an_unknown_name_is_answered_with_a_few_known_ones(count, words):
    (network := Network()).add_block("a", 1)
    for number in range(count):
        network.probe(f"p{number}", "a")
    with pytest.raises(meshd.InputError, match=re.escape(words)):
        Chips(network).read("absent")


def test_a_step_whose_reply_cannot_fit_is_refused_and_changes_nothing(daemon):
    network = Network()
    network.add_input("in", 1)
    network.add_block("a", 1024)
    network.connect("in", "a", np.full((1, 1024), 0.01))
    for number in range(256):
        network.probe(f"p{number}", "a", "current")
    with Chips(network, socket=daemon.socket) as chips:
        with pytest.raises(meshd.InputError, match=r"262,143 probed neurons, .* has 262,144"):
            chips.step({"in": [0]})
        chips.run(3)
    assert chips.steps == 3 and not chips.read("p0").any()
