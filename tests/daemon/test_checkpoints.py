import json
import os
import random
import shutil
import signal
import subprocess
import time
import zipfile

import numpy as np
import pytest

from meshd.program.catalog import SHIPPED
from support.daemons import CHAIN, MESHD, cli, digests, run_json, until
from support.scalar_chain import chain


def saved(folder):
    return sorted(folder.glob("step-*.npz"))


def check_file(path):
    """With numpy alone: the file holds one whole step."""
    state, own = chain(2, int(path.stem.removeprefix("step-")))
    with np.load(path, allow_pickle=False) as arrays:
        assert arrays["hash"][0] == state
        assert [arrays[f"rank{rank}:own"][0] for rank in range(2)] == own


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


def chain_run(folder, *flags):
    return [CHAIN, "-n", "2", "--checkpoints", folder, *map(str, flags)]


@pytest.mark.slow
def test_a_run_resumes_with_more_steps_and_keeps_a_few_files(folder):
    for steps in (100, 200, 300, 400, 400):
        status = run_json(*chain_run(folder, "--steps", steps))
    assert status["members"][0]["counters"]["inits"] == 1
    assert digests(status) == digests(run_json(CHAIN, "-n", 2, "--steps", 400))
    assert len(saved(folder)) == 3
    check_file(saved(folder)[-1])


@pytest.mark.slow
def test_ctrl_c_saves_the_step_that_it_stopped_at(folder):
    command = [*MESHD, "run", *chain_run(folder, "--json")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        until(lambda: len(saved(folder)) >= 2)
        run.send_signal(signal.SIGINT)
        status = json.load(run.stdout)
    assert (run.returncode, status["state"]) == (130, "stopped")
    assert saved(folder)[-1].name == f"step-{status['step']:012d}.npz"
    done = cli("run", *chain_run(folder, "--steps", status["step"] + 10))
    assert f"resuming from the checkpoint of step {status['step']}" in done.stderr
    check_file(saved(folder)[-1])


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_only_whole_steps(folder, write_program):
    body = """
        def __init__(self, ctx): self.v = ctx.array("v", 2**22, np.int64)
        async def step(self): self.v += 1
    """
    program, rng = write_program(body), random.Random(0)
    for _ in range(2):
        (folder / ".partial").unlink(missing_ok=True)
        with subprocess.Popen([*MESHD, "run", program, "--checkpoints", folder]) as run:
            until(lambda: saved(folder) and (folder / ".partial").exists())
            time.sleep(rng.random() / 50)  # somewhere in the write
            run.kill()
        for path in saved(folder):
            with np.load(path) as arrays:
                assert (arrays["v"] == int(path.stem.removeprefix("step-"))).all()


def rewrite(path, name, change):
    """Alter an entry and keep the archive's own CRC right."""
    with zipfile.ZipFile(path) as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    entries[name] = change(entries[name])
    with zipfile.ZipFile(path, "w") as archive:
        for entry, data in entries.items():
            archive.writestr(entry, data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: rewrite(path, "rank1:own.npy", lambda data: data[:-1] + b"\1"),
        lambda path: rewrite(path, "meshd:contents.npy", lambda d: d.replace(b": 200", b": 201")),
    ],
)
@pytest.mark.slow
def test_a_damaged_file_is_named_and_passed_over(folder, damage):
    for steps in (100, 200):
        run_json(*chain_run(folder, "--steps", steps))
    *_, older, newest = saved(folder)
    damage(newest)
    done = cli("run", *chain_run(folder, "--steps", 300))
    assert f"damaged checkpoint {newest}" in done.stderr
    assert f"checkpoint of step {int(older.stem.removeprefix('step-'))}\n" in done.stderr
    check_file(saved(folder)[-1])


@pytest.mark.slow
def test_another_run_is_refused_with_the_difference(folder):
    run_json(*chain_run(folder, "--steps", 100))
    before = [path.read_bytes() for path in saved(folder)]
    for args, difference in (
        (chain_run(folder, "--set", "rounds=3"), "rounds was 2 and is 3"),
        (chain_run(folder, "-n", 3), "-n was 2 and is 3"),
        (chain_run(folder, "--steps", 50), "past --steps 50"),
        (["train", "-n", 2, "--checkpoints", folder], "was 'chain' and is 'train'"),
    ):
        done = cli("run", *args)
        assert done.returncode == 2 and difference in done.stderr
    assert [path.read_bytes() for path in saved(folder)] == before

    rewrite(saved(folder)[-1], "meshd:contents.npy", lambda d: d.replace(b'n": 1', b'n": 9', 1))
    assert "format version 9" in cli("run", *chain_run(folder)).stderr


def test_edited_code_and_steps_that_the_program_reads_are_differences(write_program):
    program = write_program("async def step(self): self.v += self.ctx.steps")
    args = ".", "--checkpoints", "saved", "--out", "out", "--steps"  # all inside the program
    for _ in range(2):
        run_json(*args, 10, cwd=program)
    with (program / "program.py").open("a") as file:
        file.write("\n# edited")
    stderr = cli("run", *args, 20, cwd=program).stderr
    assert "program.py has changed" in stderr and "was 10 and is 20" in stderr


def test_a_resizable_program_resumes_at_another_size(folder, write_program):
    body = "async def step(self): self.v += await self.ctx.allreduce(1)"
    program = write_program(body, "resizable = true")
    run_json(program, "-n", 1, "--steps", 10, "--checkpoints", folder)
    run_json(program, "-n", 3, "--steps", 20, "--checkpoints", folder)
    with np.load(saved(folder)[-1]) as arrays:
        assert arrays["v"][0] == 10 + 30


def test_a_full_disk_costs_neither_the_run_nor_an_older_checkpoint(folder):
    """A real one: a small tmpfs, in a mount namespace of its own."""
    unshare = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user may not make a mount namespace")
    folder.mkdir()
    script = """
        mount -t tmpfs -o size=256k none "$0"
        "$@" --steps 100 >/dev/null
        cat /dev/zero >"$0/filler" 2>/dev/null
        "$@" --steps 200 --json && cp "$0"/step-*100.npz "$0/.."
    """
    command = [*unshare, "sh", "-c", script, folder, *MESHD, "run", *chain_run(folder)]
    done = subprocess.run(command, capture_output=True, text=True)
    status = json.loads(done.stdout)
    assert (status["state"], status["step"]) == ("done", 200)
    assert "No space left" in done.stderr and "No space left" in status["checkpoint_error"]
    check_file(*saved(folder.parent))


def test_a_program_without_steps_is_refused(folder):
    done = cli("run", "hello", "--checkpoints", folder)
    assert done.returncode == 2 and "--checkpoints needs a step program" in done.stderr


def test_a_shipped_program_resumes_what_its_earlier_code_saved(folder, tmp_path):
    earlier = shutil.copytree(SHIPPED / "train", tmp_path / "train")
    with (earlier / "program.py").open("a") as file:
        file.write("# as it once was\n")
    run_json(earlier, "--steps", 50, "--checkpoints", folder)
    done = cli("run", "train", "--steps", 80, "--checkpoints", folder, "--json")
    assert "another meshd's train wrote" in done.stderr and "of step 50" in done.stderr
    assert digests(json.loads(done.stdout)) == digests(run_json("train", "--steps", 80))
