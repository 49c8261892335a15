import csv
import json
import signal
import subprocess

import psutil
import pytest

from meshd.cli.sweep.grid import combinations_of
from meshd.cli.sweep.summary import guess_goal
from support.daemons import MESHD, cli, gone, until

BODY = """
    def init(self):
        with (TMP / "inits").open("a") as file: file.write(f"{self.ctx.config['x']}\\n")
    async def step(self):
        x = self.ctx.config["x"]
        if x == 3 and not (TMP / "mended").exists(): raise ValueError("three")
        while x == 7 and self.ctx.step == 3 and not (TMP / "mended").exists():
            (TMP / "waiting").touch(); time.sleep(0.01)
        self.ctx.metric("loss", float("nan") if x == 4 else (x - 2) ** 2 + 1 / (1 + self.ctx.step))
"""


@pytest.fixture
def words(write_program):
    return ["sweep", write_program(BODY, "[config]\nx = 0\nname = ''"), "--steps=4", "--out=out"]


def summary(folder):
    with (folder / "out/summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def inits(folder):
    return sorted(map(int, (folder / "inits").read_text().split()))


@pytest.mark.slow
def test_it_says_which_was_best_and_then_does_only_what_is_missing(words, tmp_path):
    words += ["--grid=x=4,1,2,3", "--grid=name==a/b"]
    done = cli(*words, cwd=tmp_path)
    assert done.returncode == 1 and "x=3 name==a/b: failed: ValueError: three" in done.stderr
    assert "best: x=2 name==a/b, with the lowest loss, 0.25" in done.stdout
    assert [(it["x"], it["loss"], it["place"], it["state"]) for it in summary(tmp_path)] == [
        ("4", "nan", "", "done"), ("1", "1.25", "2", "done"), ("2", "0.25", "1", "done"),
        ("3", "", "", "failed"),
    ]  # fmt: skip
    first = summary(tmp_path)[0]
    assert first["name"] == "'=a/b" and (tmp_path / "out" / first["folder"] / "state.npz").exists()
    assert (tmp_path / "out/summary.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "mended").touch()
    done = cli(*words, "--highest=loss", "--json", cwd=tmp_path)
    assert done.returncode == 0 and json.loads(done.stdout)["best"]["x"] == "1"
    assert done.stderr.count("done earlier") == 3 and inits(tmp_path) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_result_of_other_code_is_never_kept(words, tmp_path):
    cli(*words, "--grid=x=2", cwd=tmp_path)
    (code := words[1] / "program.py").write_text(code.read_text().replace("x - 2", "x - 5"))
    assert "program.py changed" in cli(*words, "--grid=x=2", cwd=tmp_path).stderr
    assert summary(tmp_path)[0]["loss"] == "9.25"
    assert (tmp_path / "out/superseded/x=2/state.npz").exists()


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_it_survives_being_interrupted(words, tmp_path, blow):
    words += ["--grid=x=1,7,2", "--at-once=1"]
    with subprocess.Popen([*MESHD, *words], cwd=tmp_path) as sweep:
        until((tmp_path / "waiting").exists)
        family = psutil.Process(sweep.pid).children(recursive=True)
        sweep.send_signal(blow)
        (tmp_path / "mended").touch()
    assert sweep.returncode == (143 if blow == signal.SIGTERM else -9)
    until(lambda: all(gone(process.pid) for process in family))
    assert cli(*words, cwd=tmp_path).returncode == 0 and inits(tmp_path).count(1) == 1
    assert [row["loss"] for row in summary(tmp_path)] == ["1.25", "25.25", "0.25"]


@pytest.mark.parametrize(
    ("grid", "cause"),
    [("y=1,2", "'y'"), ("x", "KEY=A,B"), ("x=1,1", "lists 1 twice"), ("x=1,", "empty value")],
)
def test_a_bad_grid_is_refused_before_anything_runs(words, tmp_path, grid, cause):
    done = cli(*words, "--grid", grid, cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr and not (tmp_path / "out").exists()


def test_values_are_split_outside_brackets_and_quotes():
    values = [it.values["k"] for it in combinations_of(["""k=[1,[2,3]], "a,b",it's,'c,d'"""], [])]
    assert values == ["[1,[2,3]]", '"a,b"', "it's", "'c,d'"]


def test_the_best_is_guessed_from_the_metrics_names():
    assert (
        str(guess_goal(["epoch", "loss", "validation_accuracy"])) == "highest validation_accuracy"
    )
    assert str(guess_goal(["lr", "value_loss"])) == "lowest value_loss"
    assert guess_goal(["energy"]).is_guess and guess_goal(["reward_loss"]).is_guess
    assert [guess_goal([it]).is_highest for it in ("terrain_score", "valRMSE")] == [True, False]
