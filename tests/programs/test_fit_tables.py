import numpy as np
import pytest

import meshd
from meshd.programs.fit.model import Model
from support.tables import dataset, saved

CLEAN = "size,cost,kind\n1.5,1200.25,café\n-2,0.5,bar\n0.003,7,café\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, loss="mse", model=None, **settings):
        return dataset(
            model, data=saved(tmp_path, content), loss=loss, **{"target": "kind"} | settings
        )

    return read


FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "semicolons and decimal points": CLEAN.replace(",", ";"),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows-1252 after a mark": b"\xef\xbb\xbf" + CLEAN.encode("cp1252"),
    "a title in another code page": "日本、\n".encode("shift-jis") + CLEAN.encode("cp1252"),
    "Windows-1252": EUROPEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "titles": f"sep=;\nSales, by kind, size, cost, and year;;\nTarget;kind\n\n{EUROPEAN}",
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "letter case": CLEAN.replace("size,cost,kind", "Size,COST,Kind"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + EUROPEAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "empty columns": CLEAN.replace("\n", ",,\n").replace(",", ",,"),
    "thousands": EUROPEAN.replace("1200", "1.200"),
    "exponents and minus signs": CLEAN.replace("0.003", "3E-03").replace("-2", "\u22122"),
    "row labels": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "npz": {"size": [1.5, -2, 0.003], "Cost": [1200.25, 0.5, 7], "kind": ["café", "bar", "café"]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_is_the_same_table(read, form):
    data = read(FORMS[form])
    assert data.inputs.tobytes() == np.float32([1.5, 1200.25, -2, 0.5, 0.003, 7]).tobytes()
    assert data.expected(np.arange(3)).tolist() == [[0, 1], [1, 0], [0, 1]]
    assert data.metadata() == {
        "input_columns": '["size", "cost"]',
        "target_columns": '["kind"]',
        "classes": '["bar", "café"]',
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace("0.5", ""), "row 5, column 'cost': the cell is empty"),
        (CLEAN.replace("-2", "n/a"), "row 3, column 'size': 'n/a' marks a missing value"),
        (CLEAN.replace("-2", "nan"), "row 3, column 'size': 'nan' marks a missing value"),
        (CLEAN.replace("-2", "1e39"), "row 3, column 'size': '1e39' is no"),
        (CLEAN.replace(",bar", ""), "row 3, column 'kind': the cell is empty"),
        (EUROPEAN.replace("0,5", "0.5"), "row 3, column 'cost': '0.5' is no .* ','"),
        ("a,kind\n1,1\n2,2\n3,?\n", r"row 4, column 'kind': '\?' marks a missing"),
        (CLEAN.replace("0.5", "0,5"), "row 3, column 4 has 'bar', but no name"),
        ("a;kind\n1.234;x\n2;y\n", "row 2 has '1.234', which may be .* decimal="),
        (CLEAN.replace("kind", "sort"), "no column is named 'kind'; there are 'size', 'cost'"),
        (CLEAN.replace("cost", "SIZE"), "2 columns are named 'size'"),
        (CLEAN.replace("bar", "café"), "must hold 2 to 4,096 classes"),
        ("a,kind\n", "no rows"),
        ("\n,\n", "no column is named|empty"),
        ("", "it is empty"),
        (b"PK\3\4\24\0\0\0\xff", "not text"),
        ({"x": [[1, 2], [3, np.nan]], "kind": [0, 1]}, "row 1, column 1 of 'x'"),
        ({"x": [1, 2, 3], "kind": [0, 1]}, "differ in length"),
        ({"x": [1, 2], "kind": [None, 1]}, "'kind' cannot be read"),
    ],
)
def test_a_fault_is_reported_with_its_place(read, content, message):
    with pytest.raises(meshd.InputError, match=message):
        read(content)


def test_the_decimal_mark_can_be_named(read):
    table = "a;kind\n1.234;1\n"
    assert read(table, decimal=",").inputs[0, 0] == 1234
    assert read(table, decimal=".").inputs[0, 0] == np.float32(1.234)


def test_numbers_are_classes_only_where_one_column_must_fill_many_outputs(read):
    table = "a,kind\n1,10\n2,9\n3,2.5\n"
    assert read(table).classes == []
    assert read(table, "cross_entropy").classes == [2.5, 9, 10]
    assert read(table, model=Model.new([1, 3], np.random.default_rng(0))).classes == [2.5, 9, 10]


@pytest.mark.parametrize("target", [["cost", "size"], "cost,size", "[cost, size]"])
def test_several_targets_keep_the_order_given(read, target):
    data = read("size,cost,a,note\n1,2,3,x\n", target=target, ignore="note")
    assert data.inputs.tolist() == [[3]] and data.expected(np.arange(1)).tolist() == [[2, 1]]


def test_a_model_keeps_its_columns_and_classes(read):
    model = Model.new([2, 2], np.random.default_rng(0))
    model.metadata = read(CLEAN).metadata()
    data = read("kind,cost,size\ncafé,2,1\n", model=model)
    assert data.inputs.tolist() == [[1, 2]] and data.expected(np.arange(1)).tolist() == [[0, 1]]
    with pytest.raises(meshd.InputError, match="takes 2 inputs, and the table has 1"):
        read(CLEAN, model=model, ignore="size")
    with pytest.raises(meshd.InputError, match="has 2 outputs, and `target` needs 3"):
        read(CLEAN + "1,1,pub\n", model=model)


def test_what_may_be_a_slip_is_warned_of(read):
    model = Model.new([2, 3], np.random.default_rng(0))
    model.metadata = read(CLEAN).metadata()
    data = read(CLEAN.replace("cost", "price") + "1,1,Bar\n", model=model)
    columns, classes, _ = data.warnings
    assert "'size', 'cost'" in columns and "'Bar', 'bar'" in classes
    assert not read(CLEAN).warnings


def test_other_classes_than_the_models_are_warned_of(read):
    model = Model.new([2, 2], np.random.default_rng(0))
    model.metadata = read(CLEAN).metadata()
    (warning,) = read(CLEAN.replace("bar", "pub"), model=model).warnings
    assert "'bar', 'café'" in warning and "'café', 'pub'" in warning
    assert not read(CLEAN.replace("bar", "café"), model=model).warnings
