import json
import math

import pytest

import meshd
from meshd.program.manifest import Manifest
from meshd.program.resumed_settings import ResumedSettings
from meshd.program.settings import flatten, resolve

DEFAULTS = {
    "lr": 0.1, "data": "", "net": {"width": 8}, "flag": True, "name": "", "sizes": [64], "any": [],
    "words": ["a"],
}  # fmt: skip
MANIFEST = Manifest("a", config=DEFAULTS, paths=("data",))


def read(tmp_path, source, resumed=None, **options):
    """`source` is an assignment, or a file's ending and its text."""
    if isinstance(source, str):
        settings, given = resolve(MANIFEST, None, [source], tmp_path, resumed, **options)
    else:
        (tmp_path / f"c.{source[0]}").write_text(source[1])
        settings, given = resolve(MANIFEST, f"c.{source[0]}", [], tmp_path, resumed, **options)
    return flatten(settings)[given[0]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.toml", "lr = 1e-3\n[net]\nwidth = 4"),
        ("old-mac.toml", "lr = 1e-3\r[net]\rwidth = 4\r"),
        ("c.json", json.dumps({"lr": 1e-3, "net": {"width": 4}})),
        ("quoted.json", json.dumps({"lr": "0.001", "net": {"width": "4"}})),
        ("c.YAML", "lr: 1e-3\nnet:\n  <<: {width: 4}"),
        ("again.yaml", "<<: {lr: 5, net: {width: 3}}\nlr: 4\nlr: 1e-3\nnet: {width: 4}"),
    ],
)
def test_assignments_override_the_file_which_overrides_the_manifest(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    settings, given = resolve(MANIFEST, name, ["net.width=2", "data=x.csv"], tmp_path)
    changed = {"seed": 0, "lr": 0.001, "data": str(tmp_path / "x.csv"), "net": {"width": 2}}
    assert settings == DEFAULTS | changed
    assert given == ("lr", "net.width", "data")


@pytest.mark.parametrize(
    ("source", "value"),
    [
        *((f"flag={word}", False) for word in ("false", "False", "FALSE", "no", "off", "0")),
        *((f"flag={word}", True) for word in ("True", "yes", "ON", "1")),
        *((f"name={word}", word) for word in ("1.10", "true", "032", "[1, 2]", "1e3", "5 # x")),
        ("name=2026-01-02 10:00:00", "2026-01-02 10:00:00"),
        ("name=" + "9" * 30, "9" * 30),
        ("name='a b'", "a b"),
        ("lr=1", 1),
        ("lr=.5", 0.5),
        ("lr=-inf", -math.inf),
        ("net.width=2.5", 2.5),
        ("net.width=032", 32),
        ("net.width=0x10", 16),
        ("net={width = 1_000}", 1000),
        ("sizes=8", [8]),
        ("sizes=032, 1e3", [32, 1000.0]),
        ("sizes=[]", []),
        ("words=[1.10, true]", ["1.10", "true"]),
        ("words=[a, b]", ["a", "b"]),
        ('words=["a, b"]', ["a, b"]),
        ("any=1.10,2,nan", ["1.10", 2, "nan"]),
        ("any=[1e-3, {a = 0.5}]", [0.001, {"a": 0.5}]),
        (("toml", "name = 1.10"), "1.10"),
        (("json", '{"name": 1.10}'), "1.10"),
        (("json", '{"flag": "false"}'), False),
        (("yaml", "net: {width: 032}"), 32),
        (("yaml", "name: no"), "no"),
        (("yaml", "name: 12:30"), "12:30"),
        (("yaml", "name:"), ""),
        (("yaml", "flag: no"), False),
        (("yaml", "lr: .inf"), math.inf),
        (("yaml", "any: [no, 032, 0o17, 12:30]"), ["no", 32, 15, "12:30"]),
        (("yaml", "any: [~, True, '1']"), [None, True, "1"]),
        (("yaml", "any: [{on: 1}]"), [{"on": 1}]),
    ],
)  # fmt: skip
def test_a_value_is_read_by_its_defaults_type(tmp_path, source, value):
    assert repr(read(tmp_path, source)) == repr(value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("net.widht=1", "did you mean 'net.width'"),
        ("lr", "KEY=VALUE"),
        ("net=1", "'net' is a table"),
        ("lr.x=1", "'lr' is a single setting"),
        ("seed=-1", "`seed`"),
        (f"lr={2**70}", "'lr' does not fit"),
        ("flag=maybe", "'flag' cannot be 'maybe': it takes true or false"),
        ("flag=2", "true or false"),
        *((f"lr={word}", "takes a number") for word in ("fast", "true", "0,5", "[1]", "", "1e999")),
        ("sizes=a,b", "a list, with each item a number"),
        (("yaml", "lr: 12:30"), "c.yaml: the setting 'lr' cannot be '12:30'"),
        (("json", '{"name": ["a"]}'), "takes text"),
        (("yaml", "net: {width: 4}\nlr: 1\nnet: {}"), "the table 'net' is given twice"),
        (("json", '{"net": {"width": 4}, "net": {}}'), "the table 'net' is given twice"),
        (("toml", "flag = true\nlr =\u00a01"), "Line 2 has a no-break space"),
        (("json", "{\u201clr\u201d: 1}"), "Line 1 has a left double quotation mark"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, source, message):
    with pytest.raises(meshd.InputError, match=message):
        read(tmp_path, source)


@pytest.mark.parametrize(
    ("source", "key", "stored", "now"),
    [
        ("flag=no", "flag", "no", "read it as False"),
        ("name=1.10", "name", 1.1, "read it as '1.10'"),
        ("lr=fast", "lr", "fast", "refuse it"),
        ("sizes=8,8", "sizes", "8,8", "read it as [8, 8]"),
        (("yaml", "net: {width: 032}"), "net.width", 26, "read it as 32"),
        (("yaml", "name: 12:30"), "name", 750, "read it as '12:30'"),
        (("yaml", "name: 1e3"), "name", 1000.0, "read it as '1e3'"),
        ("lr=.5", "lr", 0.5, None),
    ],
)
def test_a_resumed_run_keeps_an_older_reading_and_says_so(tmp_path, source, key, stored, now):
    resumed = ResumedSettings("a", {key: stored})
    assert repr(read(tmp_path, source, resumed)) == repr(stored)
    assert [text.partition("would ")[2] for text in resumed.warnings] == ([now] if now else [])


@pytest.mark.parametrize(("typed", "stored", "now"), [("1e-3", 0.001, []), ("010", 8, ["10"])])
def test_a_number_in_place_of_auto_is_warned_of_only_if_it_differs(tmp_path, typed, stored, now):
    (tmp_path / "c.yaml").write_text(f"rate: {typed}")
    manifest = Manifest("a", config={"rate": "auto"})
    resumed = ResumedSettings("a", {"rate": stored})
    settings, _ = resolve(manifest, "c.yaml", [], tmp_path, resumed, shipped=True)
    assert settings["rate"] == stored
    assert [text.partition("read it as ")[2] for text in resumed.warnings] == now


def test_a_resumed_run_does_not_hide_a_setting_that_was_changed(tmp_path):
    assert read(tmp_path, "lr=0.5", ResumedSettings("a", {"lr": 0.25})) == 0.5


def test_a_resumed_shipped_program_lacks_the_settings_that_it_has_gained(tmp_path):
    resumed = ResumedSettings("a", {"seed": 0, "lr": 0.1, "sizes": "8,8"})
    settings, _ = resolve(MANIFEST, None, ["sizes=8,8"], tmp_path, resumed, shipped=True)
    assert flatten(settings) == resumed.values and not resumed.warnings


def test_a_key_with_a_dot_of_its_own_can_be_set(tmp_path):
    manifest = Manifest("a", config={"a.b": 1, "net": {"c.d": 1}})
    settings, _ = resolve(manifest, None, ["a.b=2", "net.c.d=3"], tmp_path)
    assert (settings["a.b"], settings["net"]) == (2, {"c.d": 3})
