"""NIR graphs, written as each library writes them, against that library's step in floats."""

import itertools

import h5py
import nir
import numpy as np
import pytest

import meshd
from meshd.programs.spike import Chips, Network
from meshd.programs.spike.conventions import Conventions
from meshd.programs.spike.network_file import read_form
from meshd.programs.spike.stimulus_file import add_spikes
from support.daemons import cli, run_json
from support.spike_chips import run_in_process

STEPS = 60
ONE = np.ones(6)


def weights(*shape, seed=0):
    """In 64ths, which a chip holds exactly."""
    return np.random.default_rng(seed).integers(-30, 45, shape) / 64


def spikes(*shape, steps=STEPS):
    return np.random.default_rng(1).random((steps, *shape)) < 0.4


def chain(takes, layers, gives, more_edges=()):
    nodes = {"in": nir.Input(np.array(takes))} | {f"n{at}": it for at, it in enumerate(layers)}
    nodes["out"] = nir.Output(np.array(gives))
    return nir.NIRGraph(nodes, [*itertools.pairwise(nodes), *more_edges], type_check=False)


@pytest.fixture
def read(tmp_path):
    def read(graph, **settings):
        nir.write(tmp_path / "g.nir", graph, compression=None)
        return read_form(tmp_path / "g.nir", Conventions(**settings))

    return read


@pytest.fixture
def run(read, tmp_path):
    def run(graph, x, **settings):
        network, findings = read(graph, **settings)
        np.save(tmp_path / "x.npy", x)
        add_spikes(network, tmp_path / "x.npy", findings)
        probes, overflows = run_in_process(network, len(x) + findings.lag, chips=2)
        assert not overflows and not findings.warnings
        return probes["out"][findings.lag :]

    return run


def assert_same_spikes(got, expected):
    assert expected.sum() > 20 and np.mean(got != expected) < 0.02


def snntorch_node(alpha, beta):
    with np.errstate(divide="ignore"):
        tau_syn, tau_mem = 1e-4 / (ONE - alpha), 1e-4 / (ONE - beta)
    if not alpha:
        return nir.LIF(tau_mem, tau_mem / 1e-4, 0 * ONE, ONE)
    return nir.CubaLIF(tau_syn, tau_mem, tau_mem / 1e-4, 0 * ONE, ONE, w_in=tau_syn / 1e-4)


def snntorch_steps(currents, alpha, beta, reset, back=None):
    u, v, fired, rows = 0, 0, 0 * ONE, []
    for current in currents:
        u = alpha * u + current + (0 if back is None else back @ fired)
        if reset == "auto":
            v = beta * v + u - fired
        elif reset == "subtract":
            v = beta * (v - fired) + u
        elif alpha or back is not None:
            v = (1 - fired) * (beta * v + u)
        else:
            v = (1 - fired) * beta * v + u
        rows.append(fired := 1.0 * (v > 1))
    return np.array(rows)


@pytest.mark.parametrize("reset", ["auto", "zero", "subtract"])
@pytest.mark.parametrize(("alpha", "beta"), [(0, 0.875), (0.5, 0.75), (0, 1)])
def test_snntorchs_neurons_with_a_nested_recurrent_layer(run, alpha, beta, reset):
    first, back, second = weights(6, 12), weights(6, 6, seed=1) / 2, weights(6, 6, seed=2)
    recurrent = chain([6], [snntorch_node(alpha, beta)], [6], [("n0", "back"), ("back", "n0")])
    recurrent.nodes["back"] = nir.Linear(back)
    layers = [
        nir.Flatten({"input": np.array([3, 4])}, 0), nir.Affine(first, ONE / 128), recurrent,
        nir.Affine(second, ONE * 0.1), snntorch_node(alpha, beta),
    ]  # fmt: skip
    x = spikes(3, 4)
    hidden = snntorch_steps(x.reshape(-1, 12) @ first.T + 1 / 128, alpha, beta, reset, back)
    got = run(chain([3, 4], layers, [6]), x, exporter="snntorch", reset=reset)
    assert_same_spikes(got, snntorch_steps(hidden @ second.T + 0.1, alpha, beta, reset))


@pytest.mark.parametrize("written_dt", [0.001, 1])
def test_norses_neurons_with_a_batch_axis_and_a_voltage_as_output(run, written_dt):
    first, second, x = 2 * weights(6, 12), weights(6, 6, seed=2), spikes(12)
    tau_syn, tau_mem = written_dt * np.array(0.004), written_dt * np.array(0.008)
    one = np.array(1.0)
    layers = [
        nir.Linear(first), nir.CubaLIF(tau_syn, tau_mem, one, one / 4, one),
        nir.Linear(second), nir.LI(tau_mem, one, one / 2),
    ]  # fmt: skip
    u, v, out, expected = 0, 0.25, 0.5, []
    for row in x:
        u = u + first @ row
        v, u = v + (0.25 - v + u) / 8, u * 0.75
        fired = v > 1
        v = v * ~fired
        expected.append(out := out + (0.5 - out + second @ fired) / 8)
    got = run(chain([1, 12], layers, [1, 6]), x, exporter="norse")
    assert np.ptp(expected) > 0.3
    np.testing.assert_allclose(got, expected, atol=1e-3)


def convolve(x, weight, stride=1, padding=0, dilation=1, groups=1):
    """`x` is `[step][channel][row][column]`."""
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    reach = [dilation * (n - 1) + 1 for n in weight.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    parts = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum("tcyxij,ocij->toyx", *part) for part in parts], 1)


def sinabs_steps(currents):
    v, rows = 0, []
    for current in currents:
        rows.append(np.floor(v := v + current).clip(0))
        v = v - rows[-1]
    return np.array(rows)


def integrating(*shape):
    return nir.IF(np.ones(shape), np.ones(shape))


def sinabs_cnn():
    """Its input is wider than a core's axons, and its first layer than a core's neurons."""
    first, second, x = weights(3, 2, 3, 3), weights(4, 3 * 12 * 11) / 16, spikes(2, 48, 44, steps=9)
    layers = [
        nir.Conv2d((48, 44), first, 2, 1, 1, 1, np.arange(3) / 8), integrating(3, 24, 22),
        nir.SumPool2d(np.array([2, 2]), np.array([2, 2]), np.array([0, 0])),
        nir.Flatten({"input": np.array([3, 12, 11])}, 0), nir.Linear(second), integrating(4),
    ]  # fmt: skip
    hidden = sinabs_steps(convolve(x, first, 2, 1) + np.arange(3)[:, None, None] / 8)
    pooled = hidden.reshape(-1, 3, 12, 2, 11, 2).sum((3, 5)).reshape(len(x), -1)
    return chain([2, 48, 44], layers, [4]), x, sinabs_steps(pooled @ second.T)


def test_sinabss_convolutional_network_gives_its_counts_of_spikes(tmp_path):
    graph, x, expected = sinabs_cnn()
    nir.write(tmp_path / "g.nir", graph)
    np.save(tmp_path / "x.npy", x[None])
    settings = "network=g.nir", "input=x.npy", "exporter=sinabs"
    run_json("spike", "-n2", *(f"--set={it}" for it in settings), "--out=.", cwd=tmp_path)
    with np.load(tmp_path / "probes.npz") as probes:
        np.testing.assert_array_equal(probes["out"][2:], expected)
    assert expected.max() > 1


def test_a_host_reaches_a_wide_input_that_feeds_several_blocks(daemon, tmp_path):
    graph, x, expected = sinabs_cnn()
    nir.write(tmp_path / "g.nir", graph)
    network = Network.load(tmp_path / "g.nir", exporter="sinabs")
    assert network._dt == 1  # Sinabs's, for whatever is added to it
    with Chips(network, max_spikes_per_step=5000, socket=daemon.socket) as chips:
        for row in x:
            chips.step({"in": np.flatnonzero(row)})
    np.testing.assert_array_equal(chips.read("out")[2:], expected[:-2])


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"),
    [(1, 0, 1, 1), (2, 2, 1, 2), (3, 1, 2, 4), (1, "same", 2, 1), (1, "valid", 1, 2)],
)
def test_a_convolution_into_neurons_that_only_add_up(run, stride, padding, dilation, groups):
    weight, x = weights(12, 4 // groups, 3, 3), spikes(4, 13, 9, steps=3)
    padded = {"same": dilation, "valid": 0}.get(padding, padding)
    expected = convolve(x, weight, stride, padded, dilation, groups).cumsum(0)
    shape = expected.shape[1:]
    convolution = nir.Conv2d((13, 9), weight, stride, padding, dilation, groups, np.zeros(12))
    got = run(chain([4, 13, 9], [convolution, nir.I(np.ones(shape))], shape), x, dt=1)
    np.testing.assert_allclose(got[1:], expected.reshape(3, -1)[:-1], atol=1e-3)


def test_a_convolution_of_one_axis_an_average_and_a_scale(run):
    weight, x, pair = weights(4, 2, 3), spikes(2, 10, steps=5), np.array([2, 2])
    layers = [
        nir.Conv1d(10, weight, 1, 0, 1, 1, np.zeros(4)), nir.AvgPool2d(pair, pair, 0 * pair),
        nir.Scale(np.full((2, 4), 3.0)), nir.I(np.ones((2, 4))),
    ]  # fmt: skip
    means = convolve(x[:, :, None], weight[:, :, None]).reshape(5, 2, 2, 4, 2).mean((2, 4))
    got = run(chain([2, 10], layers, [2, 4]), x, dt=1)
    np.testing.assert_allclose(got[1:], 3 * means.reshape(5, 8).cumsum(0)[:-1], atol=1e-3)


@pytest.mark.parametrize(("rule", "lost"), [("euler", 0.5), ("exact", 1 - np.exp(-0.5))])
def test_the_rule_says_how_much_decays_in_a_step(run, rule, lost):
    got = run(chain([6], [nir.LI(0.002 * ONE, ONE, 0 * ONE)], [6]), np.ones((5, 6)), rule=rule)
    np.testing.assert_allclose(got[:, 0], 1 - (1 - lost) ** np.arange(5), atol=1e-3)


def lif(tau):
    return nir.LIF(tau * ONE, ONE, 0 * ONE, ONE)


@pytest.mark.parametrize(
    ("node", "settings", "words"),
    [
        (snntorch_node(0, 0.999), {}, "looks like snnTorch's"),
        (snntorch_node(0, 0.9), {"dt": 1e-4}, "dt=0.0001 is near the time constant 0.001"),
        (lif(1e-5), {}, "dt=0.001 is longer than the time constant 1e-05 of node 'n0'"),
        (lif(10), {}, "decays so little in a step"),
        (integrating(6), {}, "takes in only 0.001 of each weight"),
        (snntorch_node(0, 0.9), {"exporter": "norse"}, "'n0' is not as norse writes its neurons"),
        (integrating(6), {"exporter": "snntorch"}, "'n0' is not as snntorch writes its neurons"),
        (lif(0.02), {}, None),
        (snntorch_node(0, 0.9), {"dt": 1e-4, "rule": "euler"}, None),
    ],
)
def test_settings_that_the_graph_was_not_made_for_are_warned_of(read, node, settings, words):
    warnings = read(chain([6], [node], [6]), **settings)[1].warnings
    assert any(words in it for it in warnings) if words else not warnings


def test_a_graph_that_is_run_without_input_says_so(tmp_path):
    nir.write(tmp_path / "g.nir", chain([6], [lif(0.02)], [6]))
    done = cli("run", "spike", "--set=network=g.nir", cwd=tmp_path)
    assert done.returncode == 0 and "warning: the graph is given no input spikes" in done.stdout


def test_a_file_that_was_left_half_written_is_refused(tmp_path):
    nir.write(path := tmp_path / "g.nir", chain([6], [lif(0.02)], [6]))
    with h5py.File(path, "a") as file:
        del file["node/nodes/n0/type"]
    with pytest.raises(meshd.InputError, match="no whole NIR graph"):
        read_form(path, Conventions())


def test_a_connection_that_skips_a_layer_is_warned_of(read):
    graph = chain([6], [integrating(6), integrating(6)], [6], [("in", "n1")])
    (warning,) = read(graph, exporter="sinabs")[1].warnings
    assert "the spikes of node 'n0' reach 'n1' 1 step late" in warning


@pytest.mark.parametrize(
    ("layers", "settings", "words"),
    [
        ([lif(1e-4)], {"rule": "euler"}, "needs dt to be at most the time constant 0.0001"),
        ([lif(1)], {"exporter": "snntorch", "dt": 0.01}, "for dt=0.0001, not 0.01"),
        ([lif(1)], {"reset": "soft"}, "reset cannot be 'soft': it takes 'auto', 'zero'"),
        ([snntorch_node(0, 1)], {}, "set exporter=snntorch"),
        ([nir.I(ONE), lif(1)], {}, "'n1' reads the voltage of the I node 'n0'"),
        ([nir.Linear(np.ones((6, 5))), lif(1)], {}, "node 'n0': it takes 5 values"),
        ([nir.Linear(np.full((6, 6), np.nan)), lif(1)], {}, "its weight must be finite"),
        ([nir.Linear(np.ones((6, 6)))], {}, "output 'out' must read one node of neurons"),
    ],
)
def test_a_graph_that_cannot_run_is_refused(read, layers, settings, words):
    with pytest.raises(meshd.InputError, match=words):
        read(chain([6], layers, [6]), **settings)
