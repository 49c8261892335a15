"""What a failed run leaves, and `meshd replay`."""

import csv
import json
import shlex
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import meshd
from support.daemons import cli

FAILS_LATE = """
    async def step(self):
        if self.ctx.rank == 1: share = 1 / (self.ctx.step - 700)
        self.v += await self.ctx.allreduce(np.ones(4, np.int64))
        self.ctx.metric("sum", self.v[0])
"""
CRASHES = """#include <meshd.h>
static int32_t *v;
void launch(meshd_ctx *ctx) { v = meshd_array(ctx, "v", MESHD_I32, 16, MESHD_ANYWHERE); }
static __attribute__((noinline)) void poke(volatile int *at) {
    *at = 1;
}
void step(meshd_ctx *ctx) {
    meshd_barrier(ctx);
    v[ctx->step % 17] += 1;
    if (ctx->step == 50 && ctx->rank == 1) poke((int *)(ctx->step - 50));
}
"""


def failed_run(program, *flags):
    """Also gives what its last line runs."""
    run = cli("run", program, "-n", 2, "--steps", 5000, *flags)
    assert run.returncode == 1, run.stderr
    *_, command = run.stderr.splitlines()[-1].partition("meshd ")
    replayed = cli(*shlex.split(command))
    assert replayed.returncode == 1, replayed.stderr
    return run.stderr, replayed.stderr


def test_a_runs_record_names_libraries_as_pip_does(write_program, tmp_path):
    program = write_program("import bs4\nasync def step(self): pass")
    assert cli("run", program, "--steps", 1, "--out", tmp_path / "out").returncode == 0
    versions = json.loads((tmp_path / "out/run.json").read_text())["versions"]
    assert versions["beautifulsoup4"] == metadata.version("beautifulsoup4")


def test_a_failed_run_leaves_all_that_it_had_done(write_program, tmp_path):
    out, saved = tmp_path / "my out", tmp_path / "saved"
    program = write_program(FAILS_LATE)
    said, replayed = failed_run(program, "--out", out, "--checkpoints", saved)
    assert said.partition("Traceback")[2].splitlines()[1].startswith(f'  File "{program}/')
    assert "rank 1 failed at step 700" in replayed and "ZeroDivisionError" in replayed
    assert np.load(out / "state.npz")["v"].tolist() == [1400] * 4
    rows = list(csv.DictReader((out / "history.csv").read_text().splitlines()))
    assert [(it["step"], it["rank"], it["value"]) for it in rows[-2:]] == [
        ("699", "0", "1400.0"), ("699", "1", "1400.0"),
    ]  # fmt: skip
    record = json.loads((out / "run.json").read_text())
    assert (record["size"], record["status"]["state"]) == (2, "failed")
    assert record["versions"]["numpy"] == np.__version__
    assert max(saved.glob("*.npz")).name == "step-000000000700.npz"

    shutil.rmtree(program)
    debugged = cli("replay", out.rename(tmp_path / "moved"), "--pdb", input="p self.v[0] + 1\n")
    assert debugged.returncode == 1 and "1401" in debugged.stdout


@pytest.mark.parametrize(
    ("body", "flags", "words"),
    [
        ("if c.step == 9 or c.rank: await c.barrier()", [], "deadlock"),
        ("if c.step == 9: await c.recv(1 - c.rank)", [], "waits in recv(source=1"),
        ("await c.allreduce(np.zeros(1 + (c.step == 9 and c.rank)))", [], "do not match"),
        ("if c.step == 9 and c.rank: await c.send(self.v, 0)", [], "left over"),
        ("self.v += c.step == 9 and c.rank", [], "diverged between steps"),
        ("c.metric('m', np.inf if c.step == 9 else 0)", ["--stop-on-nan"], "inf in step 9"),
        ("if c.step == 9: os._exit(0)", [], "exited with status 0"),
        ("if c.step == 9: import ctypes; ctypes.string_at(0)", [], 'program.py", line 14 in step'),
        pytest.param("while c.step == 9: pass", [], "its deadline", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_each_kind_of_failure_comes_again(write_program, body, flags, words):
    program = write_program(f"async def step(self):\n c = self.ctx\n {body}", "task_ms = 1000")
    said, replayed = failed_run(program, *flags)
    assert words in said and words in replayed


def test_each_rank_of_a_replay_has_globals_of_its_own(write_program):
    body = """
        async def step(self):
            global mine
            mine = self.ctx.rank
            np.random.seed(mine)
            await self.ctx.barrier()
            assert (mine, np.random.rand()) == (self.ctx.rank, np.random.RandomState(mine).rand())
            if self.ctx.step == 3: await self.ctx.recv(1 - mine)
    """
    assert "deadlock" in failed_run(write_program(body))[1]


def test_the_export_of_a_failed_group_replays_with_its_tasks(daemon, write_program, tmp_path):
    body = """
        def task(self, op, arg): self.v[0] += arg
        def request(self, body): self.v[1] = len(body); return b""
        async def step(self):
            if self.v[1] and self.v[0] == 12: await self.ctx.recv(1 - self.ctx.rank)
    """
    client = daemon.client
    client.load(write_program(body), n=2)
    client.task("it", 9, 5)
    client.req("it", b"abc")
    client.task("it", 9, 7)
    assert "meshd export it it-failed && meshd replay it-failed" in daemon.cli("wait", "it").stderr
    client.export("it", tmp_path / "out")
    replayed = cli("replay", tmp_path / "out")
    assert replayed.returncode == 1 and "deadlock" in replayed.stderr


@pytest.mark.slow
def test_a_replay_that_passes_says_so_and_a_sound_run_removes_it(write_program, tmp_path):
    program = write_program(
        "async def step(self): assert self.ctx.step < 3 or (TMP / 'ok').exists()"
    )
    assert cli("run", program, "--steps", 9, "--out", tmp_path / "out").returncode == 1
    (tmp_path / "ok").touch()
    replayed = cli("replay", tmp_path / "out")
    assert replayed.returncode == 0 and "did not fail again" in replayed.stderr
    assert cli("run", program, "--steps", 9, "--out", tmp_path / "out").returncode == 0
    refused = cli("replay", tmp_path / "out")
    assert refused.returncode == 2 and "holds nothing to replay" in refused.stderr


def test_a_frozen_replay_and_its_record_still_open():
    frozen = Path(__file__).parent / "released/v1"
    replayed = cli("replay", frozen)
    assert replayed.returncode == 1 and "ZeroDivisionError" in replayed.stderr
    assert "curves: the same, at all 10 points" in cli("diff", frozen, frozen).stdout


@pytest.fixture
def crashing(tmp_path):
    (folder := tmp_path / "crashing").mkdir()
    (folder / "program.toml").write_text('name = "crashing"')
    (folder / "program.c").write_text(CRASHES)
    return folder


def test_a_crash_in_c_shows_its_signal_and_its_lines(crashing):
    for said in failed_run(crashing):
        assert "SIGSEGV" in said
        lines = [line for line in said.splitlines() if "program.c:" in line][-2:]
        assert [(it.split()[0], it.split("/")[-1].split()[0]) for it in lines] == [
            ("poke", "program.c:5"), ("step", "program.c:10"),
        ]  # fmt: skip


@pytest.mark.slow
def test_the_sanitizer_finds_a_write_past_an_array(crashing):
    said, replayed = failed_run(crashing, "--sanitize")
    for text in (said.partition("crashing failed")[2], replayed):
        assert "heap-buffer-overflow" in text and "program.c:9" in text


@pytest.mark.slow
def test_the_sanitizer_lets_a_step_with_a_variable_length_array_wait(crashing):
    (crashing / "program.c").write_text("""#include <meshd.h>
        #include <unistd.h>
        void step(meshd_ctx *ctx) {
            double values[ctx->size];
            values[0] = ctx->rank ? usleep(300000) : 0;
            meshd_allreduce(ctx, MESHD_SUM, MESHD_F64, values, 1);
        }""")
    assert cli("run", crashing, "-n2", "--steps=1", "--sanitize").returncode == 0


@pytest.mark.slow
def test_the_sanitizer_changes_no_bit(client):
    for name in ("plain", "sanitized"):
        client.load("train-c", n=2, steps=500, name=name, sanitize=name == "sanitized")
    assert client.wait("plain")["digest"] == client.wait("sanitized")["digest"] is not None
    with pytest.raises(meshd.InputError, match="--sanitize is for programs in C"):
        client.load("train", sanitize=True)


@pytest.mark.slow
def test_a_mode_that_one_rank_is_in_does_not_reach_the_others(write_program):
    body = """
        async def step(self):
            if self.ctx.rank == 0:
                with np.errstate(divide="raise"): await self.ctx.barrier()
                assert self.ctx.step < 3, "the real fault"
            else:
                np.ones(1) / 0
                await self.ctx.barrier()
    """
    assert "the real fault" in failed_run(write_program(body))[1]


@pytest.mark.slow
def test_going_on_from_a_failed_run_leaves_its_replay(write_program, tmp_path):
    failed_run(write_program(FAILS_LATE), "--out", out := tmp_path / "out")
    mended = write_program(FAILS_LATE.replace("700", "0.5"))
    assert cli("run", mended, "-n", 2, "--steps", 800, "--from", out, "--out", out).returncode == 0
    assert cli("replay", out).returncode == 1
