"""`--from`, exact checkpoints, and values that are not finite."""

import numpy as np
import pytest

import meshd
from support.daemons import cli, run_json

COUNTS = "async def step(self): self.v += self.ctx.config['by']"
BY = "[config]\nby = 1"
OVERFLOWS = """
    def __init__(self, ctx):
        self.ctx, self.w = ctx, ctx.array("w", (2, 3), np.float32, local=True)
        self.best = ctx.array("best", 1, np.float32)
    def init(self): self.best[:] = np.inf
    async def step(self):
        if (self.ctx.step, self.ctx.rank) == (25, 1): self.w[1, 2] = np.nan
"""


def steps_in(folder):
    return [int(path.stem.removeprefix("step-")) for path in sorted(folder.glob("*.npz"))]


@pytest.mark.parametrize("chaos", [[], pytest.param(["--chaos", 3], marks=pytest.mark.slow)])
def test_checkpoints_lie_at_exact_steps(write_program, tmp_path, chaos):
    flags = "--checkpoints", tmp_path / "saved", "--checkpoint-every", 100, "--keep", 5, *chaos
    run_json(write_program(COUNTS, BY), "-n", 2, "--steps", 850, *flags)
    assert steps_in(tmp_path / "saved") == [500, 600, 700, 800, 850]
    assert np.load(tmp_path / "saved/step-000000000600.npz")["v"].tolist() == [600] * 4


def test_exact_checkpoints_need_a_place(write_program):
    refused = cli("run", write_program(COUNTS, BY), "--checkpoint-every", 5)
    assert refused.returncode == 2 and "--checkpoints" in refused.stderr


def test_mended_code_goes_on_from_a_checkpoint(write_program, tmp_path):
    saved, out = tmp_path / "saved", tmp_path / "out"
    run_json(write_program(COUNTS, BY), "--steps", 30, "--checkpoints", saved)
    body = """
        def __init__(self, ctx):
            self.ctx, self.new = ctx, ctx.array("new", 1, np.int64)
            self.v = ctx.array("v", 4, np.int64)
        def init(self): self.new[:] = 7
    """
    mended = write_program(f"{body}    {COUNTS}", BY)
    flags = mended, "--steps", 40, "--set", "by=100", "--checkpoints", saved, "--out", out
    assert "add --from" in cli("run", *flags).stderr
    assert "lacks array 'new'" in cli("run", *flags, "--from", saved).stderr
    state = np.load(out / "state.npz")
    assert (state["v"][0], state["new"][0]) == (1030, 7)
    assert run_json(*flags)["step"] == 40
    assert 30 in steps_in(saved / "earlier-1")


@pytest.mark.slow
def test_only_the_same_command_resumes_what_from_began(write_program, tmp_path):
    def total(steps, by):
        flags = "--from", "first", "--checkpoints", "saved", "--set", f"by={by}", "--out", "out"
        done = cli("run", program, "--steps", steps, *flags, cwd=tmp_path)
        return np.load(tmp_path / "out/state.npz")["v"][0], "resuming" in done.stderr

    program = write_program(COUNTS, BY)
    run_json(program, "--steps", 30, "--checkpoints", tmp_path / "first")
    run_json(program, "--steps", 5, "--set", "by=100", "--checkpoints", tmp_path / "saved")
    assert total(40, 100) == (1030, False)
    assert total(50, 100) == (2030, True)
    assert total(50, 10) == (230, False)


@pytest.mark.slow
@pytest.mark.parametrize("has_scheduler", [False, True])
def test_a_new_learning_rate_applies_or_is_warned_of(tmp_path, has_scheduler):
    pytest.importorskip("torch")
    (program := tmp_path / "net").mkdir()
    (program / "program.toml").write_text('name = "net"\n[config]\nlr = 1.0')
    (program / "program.py").write_text(f"""
import torch, meshd.torch
class Net(meshd.torch.Program):
    def build(self):
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), self.ctx.config["lr"])
        if {has_scheduler}: self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 99)
    async def step(self):
        self.ctx.metric("lr", self.optimizer.param_groups[0]["lr"])
""")
    run_json(program, "--steps", 2, "--checkpoints", tmp_path / "saved")
    done = cli("run", program, "--steps", 4, "--set", "lr=0.5", "--from", tmp_path / "saved")
    assert f"lr {1 if has_scheduler else 0.5}\n" in done.stdout
    assert ("so it stays 1.0" in done.stdout) == has_scheduler


def test_what_watches_a_run_is_no_part_of_its_program(write_program, tmp_path):
    flags = "--checkpoints", tmp_path / "saved", "--trace", "trace.json", "--tensorboard", "board"
    program = write_program(COUNTS, BY)
    assert [run_json(".", "--steps", n, *flags, cwd=program)["step"] for n in (3, 6)] == [3, 6]


@pytest.mark.slow
def test_arrays_that_do_not_fit_are_named(write_program, tmp_path):
    run_json(write_program(COUNTS, BY), "--steps", 3, "--checkpoints", tmp_path / "saved")
    other = "def __init__(self, ctx): ctx.array('v', 5, np.int64)\nasync def step(self): pass"
    for program, start, words in [
        (write_program(other), "saved", "'v' was int64 (4,) and is int64 (5,)"),
        ("hello", "saved", "needs a step program"),
        ("train", "nowhere", "does not exist"),
        ("train", "program0/program.py", "is no checkpoint"),
    ]:
        refused = cli("run", program, "--from", start, cwd=tmp_path)
        assert refused.returncode == 2 and words in refused.stderr, refused.stderr


def test_a_group_that_was_loaded_from_a_checkpoint_outlasts_its_daemon(
    serve, write_program, tmp_path
):
    program = write_program(COUNTS, 'policy = "on_demand"\n' + BY)
    run_json(program, "--steps", 30, "--checkpoints", tmp_path / "saved")
    daemon = serve("--state", tmp_path / "state")
    daemon.client.load(program, n=2, start_from=tmp_path / "saved", set={"by": 2})
    daemon.client.advance("it", 5)
    daemon.kill()
    client = serve("--state", tmp_path / "state").client
    client.advance("it", 1)
    assert client.get("it", "v")["values"][0] == 42
    with pytest.raises(meshd.InputError, match="past --steps"):
        client.load(program, name="short", steps=3, start_from=tmp_path / "saved")


def test_stop_on_nan_names_the_array_the_rank_and_the_step(write_program):
    failed = cli("run", write_program(OVERFLOWS), "-n", 2, "--steps", 99, "--stop-on-nan")
    assert failed.returncode == 1
    assert "on rank 1, array 'w' is not finite: nan at index [1, 2], after step 25" in failed.stderr


def test_without_it_that_is_a_warning_and_the_last_finite_checkpoint_stays(write_program, tmp_path):
    flags = "--checkpoints", tmp_path / "saved", "--checkpoint-every", 10, "--keep", 2
    program = write_program(OVERFLOWS)
    done = cli("run", program, "-n", 2, "--steps", 60, *flags)
    assert done.returncode == 0 and done.stderr.count("array 'w' is not finite") == 1
    assert "best" not in done.stderr
    run_json(program, "-n", 2, "--steps", 90, *flags)
    assert steps_in(tmp_path / "saved") == [20, 80, 90]
