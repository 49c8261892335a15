import json
import random
import shutil
from pathlib import Path

import msgspec
import nir
import numpy as np
import pytest

import meshd
from meshd.programs.spike import Network, form, picture
from meshd.programs.spike.conventions import Conventions, Findings
from meshd.programs.spike.messages import Address, pack, unpack
from meshd.programs.spike.network_file import read_form
from meshd.programs.spike.stimulus_file import add_spikes
from meshd.programs.spike.wiring import Wiring
from meshd.testing import simulate
from support.daemons import cli, run_json
from support.scalar_spike import traces
from support.spike_chips import run_in_process

RELEASED = Path(__file__).parent / "released" / "spike"
DATA = Path(__file__).parents[3] / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the recorded traces are not at hand")


def random_network(rng):
    scale = rng.choice([2**10, 2**17, 2**22])

    def numbers(count, share=1.0):
        return [rng.randint(-scale, scale) * (rng.random() < share) for _ in range(count)]

    blocks = [
        {
            "name": f"b{number}", "size": (size := rng.choice([1, 3, 7, 7, 130])),
            "decay_u": rng.choice([0, 4095, rng.randrange(4096)]),
            "decay_v": rng.choice([0, 4096, rng.randrange(4096)]),
            "threshold": rng.randint(1, scale), "refractory": rng.randrange(4),
            "vmin": rng.choice([0, -scale, 1 - 2**23]), "vmax": rng.choice([scale, 2**23 - 1]),
            "bias": numbers(size), "bias_u": numbers(size, rng.choice([0, 1])),
            "reset": rng.choice(["zero", "zero", "subtract", "subtract_late", "multispike"]),
            "start": rng.choice([1, 1, 4]), "initial_v": rng.choice([0, scale // 2]),
        }
        for number in range(rng.randint(1, 3))
    ]  # fmt: skip
    spikes = [[rng.randint(1, 12), rng.randrange(4)] for _ in range(30)]
    inputs = [{"name": "in", "size": 4, "spikes": spikes}]
    connections = [
        {
            "from": a["name"],
            "to": b["name"],
            "weights": [numbers(b["size"], share) for _ in range(a["size"])],
        }
        for a in inputs + blocks
        for b in blocks
        if (share := rng.choice([0, 0.1, 1])) and a["size"] * b["size"] < 1000
    ]
    keys = "current", "voltage", "spiked"
    probes = [
        {"name": f"{b['name']} {k}", "block": b["name"], "key": k} for b in blocks for k in keys
    ]
    return {"inputs": inputs, "blocks": blocks, "connections": connections, "probes": probes}


@pytest.mark.slow
def test_random_networks_follow_the_scalar_rules_on_any_number_of_chips():
    overflowing = 0
    for seed in range(80):
        network = random_network(rng := random.Random(seed))
        expected, overflows = traces(network, 14)
        for c in network["connections"][::2]:
            sources, targets = np.nonzero(weights := np.array(c["weights"]))
            c.update(sources=sources.tolist(), targets=targets.tolist())
            c["weights"] = weights[sources, targets].tolist()
        got, counted = run_in_process(msgspec.convert(network, form.Form), 14, rng.randint(1, 4))
        assert {tuple(name.split()): it.tolist() for name, it in got.items()} == expected, seed
        assert counted == overflows
        overflowing += overflows > 0
    assert 10 < overflowing < 70


@needs_data
@pytest.mark.parametrize(
    "flags",
    [["-n1"], ["-n2"], ["-n3", "--chaos=1"], ["-n2", "--set=allocator=fill", "--chaos=2"]],
    ids=" ".join,
)
@pytest.mark.slow
def test_the_recorded_traces(flags, tmp_path):
    config = {"network": str(DATA / "spike-network.json")}
    status = run_json("spike", f"--set=network={config['network']}", *flags, "--out", tmp_path)
    with np.load(tmp_path / "probes.npz") as got, np.load(DATA / "spike-network.npz") as recorded:
        assert sorted(got) == sorted(recorded)
        for name in recorded:
            np.testing.assert_array_equal(got[name], recorded[name], strict=True)
    if flags == ["-n2"]:  # the digest covers every probe's history
        report = simulate("spike", 3, steps=300, seeds=8, config=config)
        assert report.digest == status["members"][0]["digest"]


@pytest.mark.slow
def test_the_built_in_network_runs_and_survives_the_simulator(tmp_path):
    status = run_json("spike", "--out", tmp_path)
    assert status["step"] == 300 and status["members"][0]["counters"]["spikes"] > 100
    assert (tmp_path / "raster.png").read_bytes().startswith(b"\x89PNG")
    simulate("spike", 2, steps=40, seeds=20)


def test_the_closing_line_gives_the_total_of_spikes(tmp_path):
    blocks = [block("a", threshold=9, decay_u=4095), block("b", 1, threshold=3, decay_u=4095)]
    network = {
        "inputs": [{"name": "in", "size": 1, "spikes": [[1, 0], [5, 0]]}],
        "blocks": [blocks[0], blocks[1] | {"reset": "multispike"}],
        "connections": [
            {"from": "in", "to": "a", "weights": [[10, 10]]},
            {"from": "in", "to": "b", "weights": [[9]]},
        ],
    }
    (path := tmp_path / "n.json").write_text(json.dumps(network))
    done = cli("run", "spike", "-n2", f"--set=network={path}")
    assert "spike: done at step 100, spikes 10\n" in done.stdout


@pytest.mark.parametrize(
    ("kind", "spikes", "digest"),
    [
        ("json", 72, "b14cb3abcbe6774b660b01ae269292dd"),
        ("nir", 50, "26e70f21021a6b4e5156e9792b7ceced"),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_of_the_release_ends_as_the_release_does(kind, spikes, digest, tmp_path):
    """meshd 0.1.0 wrote the checkpoints at step 25, and the results of unbroken runs."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    settings = f"network=network.{kind}", "input=input.csv", "history=60"
    flags = "-n2", "--steps=60", f"--checkpoints={kind}", "--out=.", "--json"
    done = cli("run", "spike", *flags, *(f"--set={it}" for it in settings), cwd=tmp_path)
    assert "resuming from the checkpoint of step 25" in done.stderr
    status = json.loads(done.stdout)
    assert (status["metrics"]["spikes"], status["members"][0]["digest"]) == (spikes, digest)

    network, findings = read_form(RELEASED / f"network.{kind}", Conventions())
    add_spikes(network, RELEASED / "input.csv", findings)
    with np.load(RELEASED / f"{kind}-probes.npz") as old, np.load(tmp_path / "probes.npz") as new:
        for probes in new, run_in_process(network, 60)[0]:
            assert list(probes) == old.files
            for name in old.files:
                np.testing.assert_allclose(probes[name], old[name], 1e-12, 1e-12)


def test_a_raster_needs_no_extra(tmp_path, monkeypatch):
    from matplotlib.image import imread

    monkeypatch.setattr(picture, "find_spec", lambda name: None)
    picture.draw(tmp_path / "r.png", np.array([[True, False], [False, False]]), 1, [0, 0], ["a"])
    assert np.argwhere(imread(tmp_path / "r.png") == 0).tolist() == [[2, 1]]


def test_the_rasters_labels_do_not_overlap():
    cores = np.repeat([0, 1, 2], [400, 10, 1])
    assert picture._labels(cores, ["a", "b", "c"]) == {410: "c", 199.5: "a"}


@needs_data
def test_one_lif_neuron_from_nir_spikes_within_a_step_of_the_exact_times(tmp_path):
    settings = f"network={DATA}/one-lif.nir", f"input={DATA}/one-lif-exact.csv", "dt=1e-4"
    done = cli("run", "spike", *(f"--set={it}" for it in settings), "--out", tmp_path)
    assert "quantisation errors" in done.stdout
    exact = np.flatnonzero(np.loadtxt(DATA / "one-lif-exact.csv", delimiter=",")[:, 2])
    with np.load(tmp_path / "probes.npz") as probes:
        assert np.abs(np.flatnonzero(probes["output"]) - exact).max() <= 1


def graph(path, middle):
    nodes = {"in": nir.Input(np.array([2])), **middle, "out": nir.Output(np.array([1]))}
    edges = list(zip(nodes, list(nodes)[1:], strict=False))
    nir.write(path, nir.NIRGraph(nodes, edges, type_check=False))
    return path


def test_a_cuba_neuron_behind_two_matrices_spikes_as_its_equations_do(tmp_path):
    one = np.ones(1)
    middle = {
        "a": nir.Linear(np.array([[1.0, 2.0], [0.5, 0.0]])),
        "b": nir.Affine(np.array([[2.0, 1.0]]), 0.2 * one),
        "n": nir.CubaLIF(0.005 * one, 0.02 * one, 2 * one, 0.1 * one, one, w_in=1.5 * one),
    }
    network, findings = read_form(graph(tmp_path / "g.nir", middle), Conventions())
    network.inputs[0].spikes = [(step, step % 2) for step in range(1, 200, 7)]
    i, v, expected = 0.0, 0.0, []
    for step in range(1, 201):
        drive = 0.2 + sum((2.5, 4.0)[n] for t, n in network.inputs[0].spikes if t == step - 1)
        i += (1.5 * drive - i) * -np.expm1(-0.2)
        v += (0.1 + 2 * i - v) * -np.expm1(-0.05)
        if v > 1:
            v = 0
            expected.append(step - 1)
    got = np.flatnonzero(run_in_process(network, 200)[0]["out"])
    assert len(expected) > 10 and abs(len(got) - len(expected)) <= 1
    assert max(findings.errors.values()) < 0.01


def block(name, size=2, **more):
    return {"name": name, "size": size, "decay_u": 0, "decay_v": 0, "threshold": 1, **more}


def wide(source, target):
    return {"from": source, "to": target, "weights": [[0]] * 1024}


FIVE = [f"w{n}" for n in range(5)]
REFUSALS = {
    "block 'a' has 1025 neurons, and a core holds 1 to 1024": {"blocks": [block("a", 1025)]},
    "block 'a' needs 5120 input axons, and a core has 4096": {
        "blocks": [block("a", 1), *(block(name, 1024) for name in FIVE)],
        "connections": [wide(name, "a") for name in FIVE],
    },
    "block 'a' needs 5120 output axons": {
        "blocks": [block("a", 1024), *(block(name, 1) for name in FIVE)],
        "connections": [wide("a", name) for name in FIVE],
    },
    "block 'b128' finds no core: a chip has 128 cores": {
        "blocks": [block(f"b{n}") for n in range(129)]
    },
    r"'a' to 'a': weights must have the shape \(2, 2\), not \(1, 2\)": {
        "blocks": [block("a")],
        "connections": [{"from": "a", "to": "a", "weights": [[1, 2]]}],
    },
    r"block 'a': bias must have the shape \(2,\)": {"blocks": [block("a", bias=[1])]},
    "block 'a': decay_u must be from 0 to 4095, not 5000": {"blocks": [block("a", decay_u=5000)]},
    "probe 'p': no block 'b'": {
        "blocks": [block("a")],
        "probes": [{"name": "p", "block": "b", "key": "spiked"}],
    },
    "the reset 'subtract' needs thresholds above 0": {
        "blocks": [block("a", threshold=0, reset="subtract")]
    },
    "probe 'p': scale needs 2 numbers, not 1": {
        "blocks": [block("a")],
        "probes": [{"name": "p", "block": "a", "key": "voltage", "scale": [1]}],
    },
    "no input or block 'j'; there are 'i', 'a'": {
        "blocks": [block("a")],
        "inputs": [{"name": "i", "size": 2}],
        "connections": [wide("j", "a")],
    },
    "unknown field `treshold`": {"blocks": [block("a", treshold=1)]},
    "a name of its own": {"blocks": [block("a"), block("a")]},
    r"has the spike \[1, 2\]": {
        "blocks": [block("a")],
        "inputs": [{"name": "i", "size": 2, "spikes": [[1, 2]]}],
    },
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_network_that_does_not_fit_is_refused(words, tmp_path):
    (path := tmp_path / "n.json").write_text(json.dumps(REFUSALS[words]))
    with pytest.raises(meshd.InputError, match=words):
        Wiring(read_form(path, Conventions())[0]).allocate(1, "fill")


def test_an_unsupported_node_is_refused_before_anything_runs(tmp_path):
    path = graph(tmp_path / "g.nir", {"late": nir.Delay(np.ones(2))})
    done = cli("run", "spike", f"--set=network={path}")
    assert done.returncode == 2 and "node 'late' is a Delay" in done.stderr and not done.stdout


def test_the_allocators():
    wiring = Wiring(msgspec.convert({"blocks": [block(f"b{n}") for n in range(130)]}, form.Form))
    assert wiring.allocate(3, "round_robin")[:5] == [0, 1, 2, 0, 1]
    assert wiring.allocate(3, "fill") == [0] * 128 + [1, 1]


def test_messages_are_packed_as_the_chip_wants_them():
    message = pack([Address(3, 17, 32, 5)], {4: [-127, 9]})
    assert np.frombuffer(message, "<i4").tolist() == [1, 196625, 2097157, 4, 2, -127, 9]
    assert unpack(message) == ([Address(3, 17, 32, 5)], {4: [-127, 9]})
    for words in (
        [2, 0, 0],
        [-1],
        [1, 4096, 0],
        [1, 0, 33 << 16],
        [0, 4],
        [0, 4, 2, 1],
        [0, 4, 1, 128],
    ):
        with pytest.raises(meshd.InputError):
            unpack(np.array(words, "<i4").tobytes())


@pytest.mark.parametrize(
    "text", ["0,1\n1,0\n", "\ufeffSpikes\r\na;b\r\n0,0;1\r\n\r\n1;0;7\r\n", '"0"\t"1"\n1\t0']
)
def test_input_spikes_are_read_as_people_save_them(text, tmp_path):
    (path := tmp_path / "in.csv").write_text(text)
    network = form.Form([], [form.Input("in", 2)])
    assert add_spikes(network, path, findings := Findings()) == 2
    assert network.inputs[0].spikes == [(1, 1), (2, 0)]
    assert bool(findings.warnings) == ("7" in text)  # a column that no input takes


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda it: it.connect("a", "a", [[2.0]]), "the largest that fits is 1.81"),
        (lambda it: it.connect("a", "a", [[1], [1, 2]]), "rows of one length"),
        (lambda it: it.add_input("x", 2, [1, 0]), "the spikes of input 'x' cannot have the shape"),
        (lambda it: it.add_block("b", 1, tau_mem_s=20), "which is in seconds"),
        (lambda it: it.probe("p", "a", weights=2), "probe 'p': weights"),
    ],
)
def test_the_builder_names_a_mistake(mistake, words):
    (network := Network()).add_block("a", 1)
    with pytest.raises(meshd.InputError, match=words):
        mistake(network)


def test_strong_inputs_from_nir_add_up_without_wrapping(tmp_path):
    one = np.ones(1)
    middle = {"w": nir.Linear(np.full((1, 2), 100.0)), "n": nir.LIF(0.01 * one, one, 0 * one, one)}
    network, _ = read_form(graph(tmp_path / "g.nir", middle), Conventions())
    network.inputs[0].spikes = [(1, 0), (1, 1)]
    probes, overflows = run_in_process(network, 2)
    assert probes["out"].ravel().tolist() == [0, 1] and not overflows


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((5, 3, 2)), r"a step's input has \(2, 3\)"),
        (np.zeros((5, 4, 2, 3)), "the inputs need steps of 6 columns"),
        (np.full((5, 6), 2), "step 1, column 1 is 2, not 0 or 1"),
        (np.full((5, 6), 0.5), "is 0.5, not 0 or 1"),
    ],
)
def test_an_array_that_is_no_input_of_the_network_is_refused(array, words, tmp_path):
    np.save(path := tmp_path / "in.npy", array)
    with pytest.raises(meshd.InputError, match=words):
        add_spikes(form.Form([], [form.Input("in", 6)]), path, Findings(input_shapes=[(2, 3)]))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,b\nn/a,1\n1,0\n", "line 2 has a cell that is no number: 'n/a'"),
        ("0,1,2\n1,0,0\n", "line 1 numbers the columns"),
        (",0,1\n0,1,0\n", "line 1 numbers the columns"),
    ],
)
def test_a_first_row_that_may_be_a_header_or_spikes_is_refused(text, words, tmp_path):
    (path := tmp_path / "in.csv").write_text(text)
    with pytest.raises(meshd.InputError, match=words):
        add_spikes(form.Form([], [form.Input("in", 2)]), path, Findings())


def test_a_neuron_built_from_time_constants_has_the_rate_of_its_equation(tmp_path):
    network = Network(dt=1e-4)
    network.add_block("a", 1, tau_mem_s=0.01, refractory_s=0.002, bias=2.0)
    network.probe("spikes", "a")
    network.save(tmp_path / "n.json")
    spiked = run_in_process(Network.load(tmp_path / "n.json")._form, 1000)[0]["spikes"]
    period_s = np.diff(np.flatnonzero(spiked)).mean() * 1e-4
    assert period_s == pytest.approx(0.002 + 0.01 * np.log(2), rel=0.02)
