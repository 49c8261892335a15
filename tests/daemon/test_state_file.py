import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

import meshd
from support.daemons import CHAIN, cli, until
from support.scalar_chain import check_chain


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_the_next_daemon_brings_back_everything_acknowledged(serve, tmp_path, number):
    source = shutil.copytree(CHAIN, tmp_path / "source")
    daemon, tasks = serve("--state", "state"), []
    client = daemon.client
    client.load(source, n=2, set={"rounds": 3})
    client.load(source, name="stopped")
    client.load(source, name="done", steps=77)
    client.load("hello")
    client.load("hello", name="unloaded")
    client.unload("unloaded")
    client.wait("done")
    stopped_at = client.stop("stopped")["step"]
    shutil.rmtree(source)

    for turn in range(3):
        tasks += [(client.task("chain", 3, turn + n)["step"], turn + n) for n in range(2)]
        daemon.process.send_signal(number)
        daemon.process.wait(30)
        daemon = serve("--state", "state")
        client = daemon.client

    expected = {"chain": "running", "stopped": "stopped", "done": "done", "hello": "running"}
    until(lambda: {g["name"]: g["state"] for g in client.status()["groups"]} == expected)
    assert client.stop("chain")["step"] >= tasks[-1][0]
    check_chain(client, tasks=tasks, rounds=3)
    for name, step in (("stopped", stopped_at), ("done", 77)):
        assert client.status(name)["step"] == step
        check_chain(client, name)
    assert client.task("hello", 0, 1)["result"] == 10
    assert len(list((tmp_path / "state.d/images").iterdir())) == 4


def test_the_journal_mends_a_damaged_newest_checkpoint(serve, tmp_path):
    daemon = serve("--state", "state")
    daemon.client.load(CHAIN)
    tasks = [(daemon.client.task("chain", 3, 5)["step"], 5)]
    step = daemon.client.stop("chain")["step"]
    daemon.kill()
    max(tmp_path.glob("state.d/checkpoints/*/step-*")).write_bytes(b"damaged")
    daemon = serve("--state", "state")
    assert daemon.status_when("chain", lambda status: status["state"] == "stopped")["step"] == step
    check_chain(daemon.client, tasks=tasks)


def test_a_group_that_cannot_come_back_is_kept_for_a_later_daemon(serve, write_program):
    daemon = serve("--state", "state")
    body = "def __init__(self, ctx): ctx.array('a', 2_000_000, 'B')\nasync def step(self): pass"
    daemon.client.load(write_program(body))
    daemon.close()
    daemon = serve("--state", "state", "--memory-mb", 1)
    assert "shared memory" in daemon.client.wait("it")["error"]
    with pytest.raises(meshd.Error, match="checkpoints would be lost"):
        daemon.client.upgrade("it")
    daemon.close()
    serve("--state", "state").status_when("it", lambda status: status["state"] == "running")


def test_what_cannot_be_written_is_not_acknowledged(serve, tmp_path):
    client = serve("--state", "state").client
    client.load(CHAIN)
    (segment,) = tmp_path.glob("state.d/journals/*/*")
    segment.unlink()
    segment.symlink_to("/dev/full")
    with pytest.raises(meshd.Error, match=r"a crash would undo that.*No space left"):
        client.task("chain", 3, 1)


@pytest.mark.parametrize("text", ['{"version": 1, "gro', '{"version": 3, "groups": []}', "[]"])
def test_an_unreadable_state_file_is_left_as_it_is(tmp_path, text):
    (tmp_path / "state").write_text(text)
    done = cli("serve", "--state", tmp_path / "state")
    assert done.returncode == 1 and "cannot read the state file" in done.stderr
    assert (tmp_path / "state").read_text() == text


def test_two_daemons_cannot_share_a_state_file(serve, tmp_path):
    serve("--state", "state")
    done = cli("serve", "--state", tmp_path / "state")
    assert done.returncode == 1 and "another meshd is using" in done.stderr


def test_get_waits_for_the_tasks_to_be_run_again(serve, write_program):
    body = "async def step(self): pass\ndef task(self, op, arg): self.v += arg"
    daemon = serve("--state", "state")
    daemon.client.load(write_program(body, "policy = 'on_demand'"))
    daemon.client.task("it", 3, 7)
    daemon.kill()
    assert serve("--state", "state").client.get("it", "v")["values"][0] == 7


@pytest.mark.parametrize("sample", ["v1", "v1-reads", "v2"])
def test_files_of_every_released_format_still_open(serve, tmp_path, sample):
    """Left by a killed daemon. Users have files like these, so never write them anew."""
    shutil.copytree(Path(__file__).parent / "released" / sample, tmp_path, dirs_exist_ok=True)
    for _ in range(2):  # the second daemon reads what the first has converted
        daemon = serve("--state", "state")
        assert daemon.client.get("tally", "total")["values"][0] == 15 * 10 + 1000 + 7
        assert daemon.client.get("tally", "own", 1)["values"][0] == 15
        assert daemon.client.status("tally")["members"][0]["counters"]["adds"] == 2
        if sample != "v1":  # two of its steps are run again, with the checkpoint's copy of tally
            assert daemon.client.get("watch", "seen")["values"][0] == 3 * 1100 + 5
        until(lambda daemon=daemon: "resuming from the checkpoint of step 10" in daemon.log)
        daemon.kill()
    assert json.loads((tmp_path / "state").read_text())["version"] == 2


def test_jobs_and_pipes_of_the_released_format_still_open(serve, tmp_path):
    """Left by a killed daemon: a job that was stopped midway, and a record in an inbox."""
    shutil.copytree(Path(__file__).parent / "released/v2-flows", tmp_path, dirs_exist_ok=True)
    client = serve("--state", "state").client
    assert client.job_status("1.2")["state"] == "running"
    client.start("squares")
    assert client.job_wait("1.2")["done"] == 2
    rows = client.job_results("1.1")["results"] + client.job_results("1.2")["results"]
    assert [row.get("result", "failed") for row in rows] == [9, "failed", 25, 36]
    client.start("sink")
    client.advance("source", 1)
    until(lambda: client.get("sink", "digits")["values"][0] == 1234)
    assert [next(client.follow("source", after))[1][0] for after in range(4)] == [1, 2, 3, 4]


def test_scripts_of_the_released_format_still_open(serve, tmp_path):
    shutil.copytree(Path(__file__).parent / "released/v2-scripts", tmp_path, dirs_exist_ok=True)
    (work := tmp_path / "work").mkdir()
    (work / "python").symlink_to(sys.executable)
    (work / "it.py").write_text("import os, sys; print(os.environ['MINE'], ascii(sys.argv[1]))")
    client = serve("--state", "state").client
    assert client.wait("ended")["script"]["exit_status"] == 3
    assert client.wait("running")["state"] == "done"
    assert client.logs("running")["lines"][-1]["text"] == "1 'caf\\udce9'"


def test_a_view_that_an_upgrade_kept_is_never_made_anew_by_the_new_code(serve, tmp_path):
    daemon = serve("--state", "state")
    daemon.client.load(CHAIN, steps=5)
    daemon.client.wait("chain")
    daemon.client.upgrade("chain")
    daemon.kill()
    shutil.rmtree(tmp_path / "state.d/checkpoints")
    error = serve("--state", "state").client.wait("chain")["error"]
    assert "no sound checkpoint holds the state that it was started from" in error


def test_an_upgrade_that_cannot_be_listed_leaves_the_old_group_and_its_tasks(serve, tmp_path):
    daemon = serve("--state", "state")
    daemon.client.load(CHAIN)
    (tmp_path / "state.d/.partial").mkdir()
    with pytest.raises(meshd.Error, match="cannot write the state file"):
        daemon.client.reset("chain")
    (tmp_path / "state.d/.partial").rmdir()
    tasks = [(daemon.client.task("chain", 3, 5)["step"], 5)]
    daemon.kill()
    client = serve("--state", "state").client
    client.stop("chain")
    check_chain(client, tasks=tasks)
    assert len(list(tmp_path.glob("state.d/*/chain-*"))) == 3


def test_a_group_comes_back_with_the_kit_that_it_was_loaded_with(serve, write_program, tmp_path):
    body = """
        def task(self, op, arg):
            import meshd.programs.kit.weights as weights
            return getattr(weights, "AGE", 0)
    """
    first = serve("--state", "state")
    assert first.client.load(write_program(body)) and first.client.task("it", 0)["result"] == 0
    first.close()
    (copy,) = tmp_path.glob("state.d/images/*/meshd-kit/weights.py")
    copy.write_text("AGE = 7")  # as if an earlier meshd had made the image
    assert serve("--state", "state").client.task("it", 0)["result"] == 7
