"""The mathematics of `rans`, and what it reads, in this process."""

import tomllib
from pathlib import Path

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from matplotlib.figure import Figure

import meshd
from meshd.programs import rans
from meshd.programs.kit.weights import in_memory
from meshd.programs.rans.equations import Equations
from meshd.programs.rans.flows import KOVASZNAY, Flow, kovasznay, open_flow
from meshd.programs.rans.grids import COLUMNS, read_grid
from meshd.programs.rans.model import FlowModel
from meshd.programs.rans.objective import Objective
from meshd.programs.rans.picture import draw
from meshd.programs.rans.scaling import Scaling
from meshd.programs.rans.schedule import Schedule
from meshd.programs.rans.settings import read_settings

MANIFEST = Path(rans.__file__).with_name("program.toml").read_text()
GRID = np.random.default_rng(0).random((14, 22, 8), np.float32)


def settings(**tables):
    config = tomllib.loads(MANIFEST)["config"]
    return read_settings(config | {name: config[name] | table for name, table in tables.items()})


def flow_of(path, **data):
    data = settings(data={"data_path": str(path), **data}).data
    return open_flow(data, np.random.default_rng(0))


@pytest.mark.parametrize("residual", [False, True])
def test_the_loss_and_its_gradient_are_autograds(residual):
    rng, nu, rho, weight = np.random.default_rng(1), 0.3, 1.7, 2.5
    grid = GRID * np.arange(1.0, 9)
    grid[..., 4] = grid[::2, :, 6] = np.nan  # no pressure, and gaps in a stress
    flow = Flow(grid, KOVASZNAY, rng.random(grid.shape[:2]) < 0.3)
    shape = settings(model={"layers": 3, "neurons": 5, "residual": residual}).model
    model = FlowModel(in_memory, shape, scaling := Scaling.of(flow), np.float64)
    model.weights.vector[:] = rng.normal(0, 0.6, model.weights.size)
    objective = Objective(model, flow, Equations(nu, rho), weight, batch_size=7)
    batch = objective.draw(rng)
    labelled, (x, y) = flow.labelled[batch[:, 0]], flow.points[flow.unlabelled[batch[:, 1]]].T

    def fields(vector, x, y):
        w0, b0, w1, b1, w2, b2 = model.weights.split(vector).values()
        a = anp.tanh((anp.stack([x, y], 1) - scaling.centre) * scaling.stretch @ w0 + b0)
        a = anp.tanh(a @ w1 + b1 + residual * a)
        return (a @ w2 + b2) * scaling.deviation + scaling.mean

    def loss(vector):
        def at(name, by=""):
            def field(x, y):
                return fields(vector, x, y)[:, COLUMNS.index(name) - 2]

            for axis in by:
                field = autograd.elementwise_grad(field, "xy".index(axis))
            return field(x, y)

        residuals = [at("u", "x") + at("v", "y")]
        for f, axis, first, second in (("u", "x", "uu", "uv"), ("v", "y", "uv", "vv")):
            residuals.append(
                at("u") * at(f, "x") + at("v") * at(f, "y") + at("p", axis) / rho
                - nu * (at(f, "xx") + at(f, "yy")) + at(first, "x") + at(second, "y")
            )  # fmt: skip
        truth = flow.truth[labelled]
        error = fields(vector, *flow.points[labelled].T) - np.nan_to_num(truth)
        on_labels = anp.sum((error / scaling.deviation * ~np.isnan(truth)) ** 2) / (7 * 5)
        return on_labels + weight * sum(anp.mean(r**2) for r in residuals)

    parts = np.zeros((2, model.weights.size))
    losses = np.add(*map(objective, (batch[:3], batch[3:]), map(model.weights.split, parts)))
    value, gradient = autograd.value_and_grad(loss)(model.weights.vector)
    assert losses @ [1, weight] == pytest.approx(value, rel=1e-12)
    np.testing.assert_allclose(parts.sum(0), gradient, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(model(flow.points), fields(model.weights.vector, *flow.points.T))


def test_kovasznay_flow_obeys_the_equations():
    f = kovasznay(201, 151).astype(np.float64).transpose(2, 0, 1)[2:]
    f_y, f_x = np.gradient(f, 0.01, axis=(1, 2))
    laplacian = np.gradient(f_x, 0.01, axis=2) + np.gradient(f_y, 0.01, axis=1)
    fields = np.array([f, f_x, f_y, laplacian])[..., 2:-2, 2:-2].reshape(4, 6, -1)
    assert np.abs(Equations(KOVASZNAY.viscosity, 1).residuals(fields)).max() < 0.02


def test_mindflows_layout_is_labelled_on_its_outer_five_lines(tmp_path):
    np.save(path := tmp_path / "flow.npy", np.concatenate([GRID, GRID[..., :2]], -1, dtype=float))
    flow = flow_of(path)
    np.testing.assert_array_equal(flow.truth[flow.unlabelled], GRID[5:-5, 5:-5, 2:].reshape(-1, 6))


def test_mindflows_grid_may_be_flat(tmp_path):
    np.save(path := tmp_path / "flow.npy", np.arange(2_100_000, dtype=np.int32).reshape(-1, 10))
    assert read_grid(path)[0].shape == (300, 700, 8)


def test_named_columns_come_in_any_order_and_a_field_may_be_absent(tmp_path, monkeypatch):
    columns = ["V", " y", "x", "u", "temperature"]
    np.savez(path := tmp_path / "flow.npz", grid=GRID[..., [3, 1, 0, 2, 7]], columns=columns)
    np.testing.assert_array_equal(read_grid(path)[0], np.where(np.arange(8) < 4, GRID, np.nan))
    flow = flow_of(path)
    assert len(flow.unlabelled) == 12 * 20 - round(0.02 * 12 * 20)
    assert (Scaling.of(flow).deviation > 0).all()
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved.append(figure))
    draw(tmp_path / "fields.png", flow, GRID[..., 2:].reshape(-1, 6))
    titles = [axes.get_title() for axes in saved[0].axes]
    assert {"u: error (L2 0.00%)", "p: prediction", "p: error"} <= set(titles)


def changed(where, value):
    grid = GRID.copy()
    grid[where] = value
    return grid


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cannot read it"),
        (b"x,y,u\n1,2,3\n", "cannot read it"),
        (np.array([{}]), "with no objects"),
        (GRID[0], r"not float32 of shape \[22, 8\]"),
        (GRID[:1], "at least 2 by 2"),
        (GRID[..., :7], "has 7 values"),
        (GRID[:9], r"every point .* lower data\.labelled_rim \(5\)"),
        (changed(np.s_[..., 2:], np.nan), "no point"),
        (changed((2, 3, 1), np.nan), r"y is nan at \[2, 3\]"),
        (changed((2, 3, 4), np.inf), r"p is inf at \[2, 3\]"),
        (changed(np.s_[..., 0], 1), "x is the same everywhere"),
        ({"grid": GRID}, "needs the arrays .* there is 'grid'"),
        ({"grid": GRID, "columns": COLUMNS[:7]}, "7 names for the grid's 8"),
        ({"grid": GRID, "columns": list("xyuuabcd")}, "'u' twice"),
        ({"grid": GRID, "columns": list("xzuvabcd")}, "must name x, y"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, content, message):
    with (path := tmp_path / "flow").open("wb") as file:
        match content:
            case bytes():
                file.write(content)
            case dict():
                np.savez(file, **content)
            case _:
                np.save(file, content)
    with pytest.raises(meshd.InputError, match=message):
        flow_of(path)


def test_a_byte_order_mark_does_not_hide_a_field(tmp_path):
    np.savez(path := tmp_path / "flow.npz", grid=GRID, columns=[f"\ufeff{c}" for c in COLUMNS])
    assert (flow_of(path).truth == GRID.reshape(-1, len(COLUMNS))[:, 2:]).all()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(meshd.InputError, match=r"absent\.npy: No such file .* data\.data_path"):
        flow_of(tmp_path / "absent.npy")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": {"activation": "sin"}}, "only 'tanh'"),
        ({"model": {"out_channels": 3}}, "'model.out_channels' cannot be 3"),
        ({"model": {"neurons": 512}, "data": {"batch_size": 65536}}, "limit is 33,554,432"),
        ({"physics": {"weight": np.nan}}, "'physics.weight' cannot be nan"),
        ({"physics": {"viscosity": "1/5600"}}, "'physics.viscosity' .* a number, or 'auto'"),
        ({"summary": {"load_ckpt": True}}, "use --checkpoints"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_cause(tables, message):
    with pytest.raises(meshd.InputError, match=message):
        settings(**tables)


@pytest.mark.parametrize("epochs", ["16", "016", "+16", "1_6", "0x10"])
def test_text_that_spells_a_number_can_replace_auto(epochs):
    read = settings(
        optimizer={"train_epochs": epochs}, physics={"weight": ".5", "viscosity": "Auto"}
    )
    assert (read.optimizer.train_epochs, read.physics.weight) == (16, 0.5)
    assert read.physics.viscosity == "auto"


def test_the_rate_decays_over_the_programs_own_length_and_then_stays():
    schedule = Schedule(settings(), flow_of(""))
    assert schedule.steps == 10_000
    assert [schedule.rate(s) for s in (0, 10_000, 10**6)] == pytest.approx([5e-3, 5e-5, 5e-5])


def test_an_encrypted_archive_is_refused(tmp_path):
    np.savez(path := tmp_path / "flow.npz", grid=GRID, columns=COLUMNS)
    data = bytearray(path.read_bytes())
    data[data.rindex(b"PK\1\2") + 8] |= 1  # the last entry's flag for encryption
    path.write_bytes(data)
    with pytest.raises(meshd.InputError, match=r"flow\.npz: .* is encrypted"):
        flow_of(path)


def test_a_files_content_decides_its_labelling_and_not_its_name(tmp_path):
    with (tmp_path / "hill.dat").open("wb") as archive, (tmp_path / "flow.npz").open("wb") as plain:
        np.savez(archive, grid=GRID, columns=COLUMNS)
        np.save(plain, GRID)
    assert flow_of(tmp_path / "hill.dat").case.labelled_rim == 1
    assert flow_of(tmp_path / "flow.npz").case.labelled_rim == 5
