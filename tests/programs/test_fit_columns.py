"""Text, True and False, missing cells, scaling and class codes."""

import json

import numpy as np
import onnxruntime
import pytest

import meshd
from meshd.programs.fit.info import Info
from meshd.programs.fit.learner import Learner
from meshd.programs.fit.model import Model
from meshd.programs.fit.predictions import answer
from meshd.programs.kit.weights import in_memory
from support.daemons import cli
from support.tables import dataset, flags, saved

GAPS = "mass,soil,y\n10,clay,1\nNA,löss,2\n30,,3\n80,clay,4\n5,löss,\n"


@pytest.fixture
def read(tmp_path):
    def read(content, model=None, **settings):
        return dataset(model, data=saved(tmp_path, content), **{"target": "y"} | settings)

    return read


def inputs(*cells):
    return "a,y\n" + "".join(f"{cell},{at}\n" for at, cell in enumerate(cells))


def targets(*cells):
    return inputs(*cells).replace("a,y", "y,a", 1)


@pytest.mark.parametrize("cells", [("True", "False"), ("TRUE", "FALSE"), (" true", "false ")])
def test_true_and_false_are_1_and_0(read, cells):
    assert read(inputs(*cells)).inputs.tolist() == [[1], [0]]


@pytest.mark.parametrize("table", [inputs("b", "a", "b"), {"a": ["b", "a", "b"], "y": [0, 1, 2]}])
def test_text_gives_an_input_for_each_category(read, table):
    data = read(table)
    assert data.inputs.tolist() == [[0, 1], [1, 0], [0, 1]]
    assert data.notes == ["read as categories: a (2)"]


def test_numbers_can_be_named_as_categories(read):
    assert read(inputs(3, 1, 3), categories="A").inputs.tolist() == [[0, 1], [1, 0], [0, 1]]


@pytest.mark.parametrize("missing", ["refuse", "fill", "drop"])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (inputs(*range(50), "5O"), "row 52, column 'a': '5O' is no finite"),
        (inputs(*["none"] * 9, 1.5, 2.5), "row 2, column 'a': 'none' is no finite"),
        (inputs("True", "False", "Ture"), "row 4, column 'a': 'Ture' is neither True nor False"),
        (inputs("$1.50", "$2.25", "$3"), r"row 2, column 'a': '\$1.50' is no finite"),
        (inputs("2020-01-01", "2020-01-02"), "row 2, column 'a': '2020-01-01' is no finite"),
        (inputs(*(f"name{n}" for n in range(30))), "the text in 'a' differs in most rows"),
        (targets("NA", "NA", "NA", 1.5, 2.5), "'NA' marks a missing value.* 3 of 5 rows have no"),
        (targets("", "", "", "ash", "oak"), "the cell is empty, and 3 of 5 rows have no target"),
        (targets("-", "-", "-", 1.5, 2.5), "row 2, column 'y': '-' is no finite"),
    ],
    ids=range(9),
)
def test_what_is_neither_numbers_nor_categories_is_refused(read, table, message, missing):
    with pytest.raises(meshd.InputError, match=message):
        read(table, missing=missing)


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        (inputs("clay", "Clay"), "nearly alike, and kept apart: 'Clay', 'clay'"),
        (inputs("clay", "clay."), "nearly alike"),
        (inputs("löss", "lo\u0308ss"), "nearly alike"),
        (inputs(*range(1, 30)), "the input 'a' counts the rows"),
        (targets("-", "-", "-", 1.5), "mix numbers and words: '-', '1.5'"),
    ],
    ids=range(5),
)
def test_a_doubtful_column_is_warned_of(read, table, warning):
    assert warning in "".join(read(table).warnings)


def test_missing_cells_are_refused_dropped_or_filled_from_the_training_rows(read):
    with pytest.raises(meshd.InputError, match=r"row 3, column 'mass'.*missing=fill"):
        read(GAPS)
    assert read(GAPS, missing="drop").inputs.tolist() == [[10, 1], [80, 1]]
    data = read(GAPS, missing="fill", training=[0, 1, 2])
    assert data.inputs.tolist() == [[10, 1, 0], [20, 0, 1], [30, 0, 0], [80, 1, 0]]
    assert data.notes[:2] == [
        "left out 1 of 5 rows, for missing cells in y (1)",
        "filled missing cells in mass (1), soil (1)",
    ]


def test_the_marks_of_a_missing_cell_can_be_chosen(read):
    assert read(targets("NA", "EU"), missing_marks=[]).classes == ["EU", "NA"]
    for table in inputs(1, "-999.0", 3), {"a": [1, -999, 3], "y": [0, 1, 2]}:
        assert read(table, missing="drop", missing_marks=["-999"]).inputs.tolist() == [[1], [3]]


def test_scaling_follows_the_training_rows(read):
    data = read("a,b,y\n10,7,100\n30,7,300\n50,8,0\n", scale=True, training=[0, 1])
    np.testing.assert_allclose(data.inputs, [[-1, 0], [1, 0], [3, 1]])
    np.testing.assert_allclose(data.expected(np.arange(3)), [[-1], [1], [-2]])


def test_class_codes_that_look_like_numbers_are_kept_apart(read):
    data = read(targets("1.10", "1.1", "2", "1.10"), loss="cross_entropy")
    assert data.classes == ["1.1", "1.10", "2"] and data.labels.tolist() == [1, 0, 2, 1]
    assert read(targets("007", "7"), loss="cross_entropy").classes == ["007", "7"]
    data = read(targets("1.0", "1", "2"), loss="cross_entropy")
    assert data.classes == [1, 2] and "taken as one" in data.warnings[0]
    assert read(targets("1.0", "1", "2"), categories="y").classes == ["1", "1.0", "2"]


def test_saved_row_labels_are_left_out_unless_the_model_has_them(read):
    table = ",Unnamed: 0.1,Unnamed: 0,a,y\n0,0,0,5,1\n1,1,1,6,2\n"
    assert read(table).input_names == ["a"]
    model = Model.new([2, 1], np.random.default_rng(0))
    with pytest.raises(meshd.InputError, match=r"takes 2 inputs.*left out as row labels"):
        read(table, model)
    model.metadata = {"input_columns": '["unnamed: 0", "a"]'}
    assert read(table, model).inputs.tolist() == [[0, 5], [1, 6]]


def test_a_request_knows_a_missing_mark_by_its_value(read):
    data = read(inputs(1, "-999", 3), missing="fill", missing_marks=["-999"])
    model = Model.new([1, 4, 1], np.random.default_rng(0))
    model.encoding = data.encoding
    (learner := Learner(model, Info(), in_memory)).init()
    filled, *marked = json.loads(answer(b"[[2], [-999], [-999.0]]", learner, data, 0))["outputs"]
    assert marked == [filled, filled]


def test_an_export_and_a_request_take_raw_rows(read, tmp_path):
    data = read(GAPS, missing="fill", scale=True)
    model = Model.new([3, 4, 1], np.random.default_rng(0))
    model.encoding = data.encoding
    learner = Learner(model, Info(), in_memory)
    learner.init()
    learner.export(path := tmp_path / "out.onnx", data.metadata())
    expected = learner.predict(data.inputs) * np.std([1, 2, 3, 4]) + 2.5

    raw = {
        "input": np.float32([[10], [np.nan], [30], [80]]),
        "input_text": np.array([["clay"], ["löss"], [""], ["clay"]]),
    }
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(runtime.run(None, raw)[0], expected, atol=1e-5)
    rows = [[10, "clay"], [None, "löss"], [30, None], [80, "clay"]]
    for body in json.dumps(rows), "10,clay\nNA,lo\u0308ss\n \n30,\n80, clay\n,\n":
        outputs = json.loads(answer(body.encode(), learner, data, 0))["outputs"]
        np.testing.assert_allclose(outputs, expected, atol=1e-5)
    for body, cause in (b"1,peat", "'peat' is none of the"), (b'{"mass": 1}', "lacks 'soil'"):
        with pytest.raises(meshd.InputError, match=cause):
            answer(body, learner, data, 0)

    later = read("y,soil,mass\n9,clay,80\n", Model.load(path), scale=True)
    assert later.inputs.tolist() == data.inputs[3:].tolist()
    with pytest.raises(meshd.InputError, match="'peat', and the model knows only 'clay', 'löss'"):
        read("y,soil,mass\n9,peat,80\n", Model.load(path))


@pytest.mark.slow
def test_a_table_that_diverges_is_warned_of_and_is_learnt_once_scaled(tmp_path):
    rows = [f"{3000 + 50 * n},{n % 2 == 0},{200 + n + 30 * (n % 2)}" for n in range(40)]
    config = {"data": saved(tmp_path, "\n".join(["mass,red,y", *rows])), "target": "y"}
    done = cli("run", "fit", *flags(config))
    assert "warning: training diverges" in (said := done.stdout + done.stderr)
    assert "scale=true" in said and "warning: the loss of epoch 10" in said

    done = cli(
        "run", "fit", *flags(config | {"scale": "yes", "learning_rate": 0.1}), "--out", tmp_path
    )
    assert "warning" not in done.stdout + done.stderr
    runtime = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (outputs,) = runtime.run(None, {"input": np.float32([[3500, 1], [4550, 0]])})
    np.testing.assert_allclose(outputs, [[210], [261]], atol=3)
