"""`meshd run --items`, and the commands about jobs."""

import json
import signal
import subprocess

import pytest

from meshd.errors import InputError
from meshd.program.items import parse_set, read_item_file
from support.daemons import MESHD, cli, until

JOB = 'policy = "job"\n[config]\nk = 1'
ITEMS = [1, {"name": "é", "at": [1.5, None]}, "a\u2028b"]
CLEAN = "".join(f"{json.dumps(item, ensure_ascii=False)}\n" for item in ITEMS)
FORMS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "blank lines and no last newline": ("\n" + CLEAN.replace("\n", " \n\t\n")).rstrip().encode(),
    "two files joined": CLEAN.replace("\n{", "\n\ufeff{").encode(),
}


def rows_in(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_same_items(tmp_path, form):
    (path := tmp_path / "items.jsonl").write_bytes(FORMS[form])
    assert [json.loads(line) for line in read_item_file(path)] == ITEMS


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"{'a': 1}", "line 3, column 2: .* double quotes"),
        (b"1 2", "line 3, column 3: Extra data"),
        (b'"caf\xe9"', "line 3: it is not UTF-8"),
        (b'{"a": 1, "a": 2}', "line 3: the key 'a' is given twice"),
        (b"[" * 99 + b"]" * 99, "line 3: it is nested deeper"),
        (b'"%s"' % (b"x" * 2**20), "line 3: an item may have at most"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (path := tmp_path / "items.jsonl").write_bytes(b"100\n\n" + line + b"\n2\n")
    with pytest.raises(InputError, match=words):
        list(read_item_file(path))


def test_sets():
    assert parse_set("3") == parse_set(3) == ((0, 3),) and parse_set(0) == parse_set("4-4") == ()
    assert parse_set("0x10, 3-6,5-8,8") == ((3, 9), (16, 17))


def test_results_are_written_in_order_as_json(write_program, tmp_path):
    body = """
        def item(self, item):
            if item == 1: raise ValueError("no\\x1b")
            return [b"ab", np.eye(2, dtype=np.float32), float("nan"), item]
    """
    (tmp_path / "items.jsonl").write_text(CLEAN)
    folder = write_program(body, JOB)
    done = cli("run", folder, "-n2", "--items", "items.jsonl", "--out", "out", cwd=tmp_path)
    assert done.returncode == 1 and "ValueError: no\\x1b" in done.stdout
    assert "null in 2 of the results" in done.stderr
    failed, *rows = rows_in(tmp_path / "out")
    assert failed["item"] == 1 and f'{folder}/program.py", line' in failed["error"]
    assert rows == [
        {"item": it, "result": [[97, 98], [[1, 0], [0, 1]], None, it]} for it in ITEMS[1:]
    ]
    assert not list((tmp_path / "out").glob(".*"))


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_run_does_only_what_is_missing(write_program, tmp_path, blow):
    body = """
        def item(self, item):
            with (TMP / "begun").open("a") as file: file.write(f"{item}\\n")
            time.sleep(0 if (TMP / "hurry").exists() else 0.02)
            return self.ctx.rng().random()
    """
    words = "run", write_program(body, JOB), "--items=2000", "--checkpoints=saved", "--out=out"
    (begun := tmp_path / "begun").touch()
    with subprocess.Popen([*MESHD, *words, "-n2"], cwd=tmp_path) as run:
        until(lambda: len(begun.read_text().split()) > 80)
        run.send_signal(blow)
    assert run.returncode == (130 if blow == signal.SIGINT else -9)
    (tmp_path / "hurry").touch()
    assert cli(*words, "-n3", cwd=tmp_path).returncode == 0
    assert len(begun.read_text().split()) <= 2000 + (0 if blow == signal.SIGINT else 40)
    cli(*words[:3], "--out=calm", "--chaos=1", cwd=tmp_path)
    assert rows_in(tmp_path / "out") == rows_in(tmp_path / "calm") and rows_in(tmp_path / "out")

    for change, cause in (("--items=2001", "--items changed"), ("--set=k=2", "'k' changed")):
        refused = cli(*words, change, cwd=tmp_path)
        assert refused.returncode == 2 and cause in refused.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["collatz"], "give it --items"),
        (["hello", "--items=3"], "unlike hello"),
        (["collatz", "--items=5-"], "must have an end"),
        (["collatz", "--items=x.jsonl"], "there is no file x.jsonl"),
        (["sensor"], "would wait for it for ever"),
    ],
)
def test_a_run_that_could_not_end_well_is_refused(words, cause):
    done = cli("run", *words)
    assert done.returncode == 2 and cause in done.stderr


def test_the_commands_about_jobs(daemon):
    def answer(*words):
        return json.loads(daemon.cli(*words, "--json").stdout)

    daemon.client.load("collatz", n=2)
    assert answer("job", "submit", "collatz", 12_000, "--attempts", 1) == {"job": "1.1"}
    waited = daemon.cli("job", "wait", "1.1")
    assert waited.returncode == 1 and "item 0 failed after 1 try: an item must" in waited.stdout
    rows = answer("job", "results", "1.1")["results"]
    assert [row["item"] for row in rows] == list(range(12_000))
    assert rows[27]["result"] == {"steps": 111, "peak": 9232}
    assert list(map(json.loads, daemon.cli("job", "results", "1.1").stdout.splitlines())) == rows
    assert "done-with-failures, 11,999 of 12,000 items, 1 failed" in daemon.cli("jobs").stdout
    assert answer("job", "results", answer("job", "submit", "collatz", 0)["job"]) == {"results": []}
    assert daemon.cli("job", "forget", "1.1").returncode == 0
    assert daemon.cli("job", "status", "1.1").returncode == 2


def test_follow_prints_records_until_the_group_is_done(daemon, write_program):
    body = "async def step(self): self.ctx.push(b'%d\\n\\x1b.' % self.ctx.step)"
    daemon.client.load(write_program(body), steps=3)
    assert daemon.cli("follow", "it", "--after=1").stdout == "2 310a1b2e\n3 320a1b2e\n"
    assert daemon.cli("follow", "it", "--after=2", "--as=text").stdout == "3 2\\n\\x1b.\n"
    assert daemon.cli("follow", "it", "--after=2", "--as=u1").stdout == "3 50 10 27 46\n"
    assert "no whole number" in daemon.cli("follow", "it", "--as=f8").stderr
