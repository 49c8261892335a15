import json
import os
import pty
import signal
import subprocess

import numpy as np
import psutil
import pytest

from support.daemons import CHAIN, MESHD, cli, digests, gone, run_json, until


def test_run_prints_the_known_answer_and_writes_its_results(tmp_path):
    done = cli("run", "train", "-n", 2, "--steps", 20000, "--out", tmp_path / "out")
    assert (done.returncode, done.stderr) == (0, "")
    assert "3806f56a 40276355 3808699f c0314e7f" in done.stdout
    with np.load(tmp_path / "out/state.npz") as state:
        assert state["params"].view(np.uint32)[0] == 0x3806F56A


@pytest.mark.parametrize("steps", [1, 30000])
@pytest.mark.slow
def test_chaos_kills_at_least_once_says_so_and_changes_no_bit(steps):
    done = cli("run", CHAIN, "-n", 2, "--steps", steps, "--chaos", 1, "--json")
    status = json.loads(done.stdout)
    assert done.stderr.count("chaos: killed") == status["chaos"]["kills"] >= 1
    assert status["state"] == "done" and status["recoveries"] >= 1
    assert digests(status) == digests(run_json(CHAIN, "-n", 2, "--steps", steps))


def test_the_blas_thread_count_changes_no_bit(write_program):
    folder = write_program("""
        def __init__(self, ctx): self.ctx, self.v = ctx, ctx.array("v", 2, np.float64)
        async def step(self):
            x = self.ctx.rng().standard_normal(2_000_000)
            self.v += x @ x, len(os.listdir("/proc/self/task"))
    """)
    plain = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    results = [
        digests(run_json(folder, "--steps", 2, env=plain | extra))
        for extra in ({}, {"OMP_NUM_THREADS": "1"}, {"OMP_NUM_THREADS": "8"})
    ]
    assert results[0] == results[1] == results[2]


def test_what_a_program_prints_is_shown_as_text_and_kept_out_of_json(write_program):
    folder = write_program(r"async def step(self): print('hi \x1b[2J')")
    assert cli("run", folder, "--steps", 1).stdout.startswith(r"hi \x1b[2J")
    done = cli("run", folder, "--steps", 1, "--json")
    assert json.loads(done.stdout)["state"] == "done" and "hi" in done.stderr


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_ends_cleanly():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    command = [*MESHD, "run", "train", "-n", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as run:
        screen = b""
        while b"loss" not in screen:
            screen += os.read(ours, 4096)
        workers = [child.pid for child in psutil.Process(run.pid).children()]
        run.send_signal(signal.SIGINT)
        assert b"train: stopped at step" in run.stdout.read()
    os.close(ours)
    os.close(theirs)
    assert b"steps/s" in screen and run.returncode == 130 and all(map(gone, workers))


@pytest.mark.parametrize("method", ["def init(self)", "async def step(self)"])
@pytest.mark.slow
def test_ctrl_c_ends_a_run_whose_program_is_stuck(write_program, tmp_path, method):
    folder = write_program(f"{method}: first_time('stuck'); time.sleep(1000)")
    with subprocess.Popen([*MESHD, "run", folder], stderr=subprocess.PIPE, text=True) as run:
        until((tmp_path / "stuck").exists)
        run.send_signal(signal.SIGINT)
        assert run.stderr.read() == "meshd: interrupted\n"
    assert run.returncode == 130


@pytest.mark.parametrize(
    ("args", "status", "named"),
    [
        (["run", "trian"], 2, "did you mean 'train'"),
        (["run", "train", "-n", "0"], 2, "1 to 64"),
        (["run", "train", "--steps", "x"], 2, "--steps"),
        (["run", "train", "--set", "lr=1"], 2, "no setting 'lr'"),
        (["run", "train", "--config", "absent.toml"], 2, "absent.toml"),
        (["run", "train", "--out", "/dev/null/out"], 2, "/dev/null/out"),
        (["task", "x", "0", "0x100000000"], 2, "0xffffffff"),
        (["status"], 1, "meshd serve"),
    ],
)
def test_an_error_is_a_line_or_two_with_its_exit_status(args, status, named):
    done = cli(*args, "--json")
    assert (done.returncode, done.stdout) == (status, "")
    assert named in done.stderr and len(done.stderr.splitlines()) <= 2


@pytest.mark.parametrize(
    ("deed", "status", "traceback"),
    [("1 / 0", 1, True), ("raise meshd.InputError('no')", 2, False)],
)
def test_only_a_programs_own_exception_shows_a_traceback(write_program, deed, status, traceback):
    done = cli("run", write_program(f"async def step(self): {deed}"))
    assert (done.returncode, "Traceback" in done.stderr) == (status, traceback)
    assert "meshd/worker" not in done.stderr


def test_each_command_drives_the_daemon(daemon, write_program, tmp_path):
    def run(*args):
        done = daemon.cli(*args, "--json", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    body = """
        async def step(self): self.v += self.ctx.config["by"]; self.ctx.metric("m", np.nan)
        def task(self, op, arg): return arg
    """
    folder = write_program(body, "policy = 'on_demand'\n[config]\nby = 1")
    assert run("load", folder.name, "-n", 2, "--steps", 5, "--name", "g", "--set", "by=2")
    assert run("advance", "g", 3)["metrics"] == {"m": None}
    assert run("task", "g", 3, "0x10") == {"result": 16, "step": 3}
    assert run("get", "g", "v", "--rank", 1) == {
        "step": 3, "dtype": "int64", "shape": [4], "values": [6, 6, 6, 6],
    }  # fmt: skip
    assert (run("stop", "g")["state"], run("start", "g")["state"]) == ("stopped", "running")
    run("advance", "g", 2)
    assert run("wait", "g")["state"] == "done"
    assert run("export", "g", "out") == {"dir": str(tmp_path / "out")}
    assert run("status")["groups"] == [run("status", "g")]
    assert run("unload", "g") == {"name": "g"}
    assert run("shutdown") == {}
    assert daemon.process.wait(30) == 0
