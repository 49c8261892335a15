"""Every launch gets a fresh process, forked from one that has the program's libraries."""

import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

import meshd
from support.daemons import gone, kill, pids, until

ON_DEMAND = "policy = 'on_demand'"


def recover(daemon, rank=0):
    before = daemon.client.status("it")
    kill(pids(before)[rank])
    after = daemon.status_when(
        "it", lambda now: now["recoveries"] > before["recoveries"] and now["state"] != "recovering"
    )
    assert after["state"] == "running", after["error"]
    assert not set(pids(before)) & set(pids(after)) and all(map(gone, pids(before)))
    return after


def test_a_constructor_that_cannot_run_twice_in_a_process_recovers(daemon, write_program):
    body = """
        def __init__(self, ctx):
            import multiprocessing, socket, threading
            multiprocessing.set_start_method("spawn")
            os.mkdir(f"{TMP}/{os.getpid()}"), os.chdir(f"{TMP}/{os.getpid()}")
            self.port = socket.socket(socket.AF_UNIX)
            self.port.bind(f"\\0{TMP}/{ctx.rank}")
            self.v = ctx.array("v", 1 << 20, np.uint8)
            threading.Thread(target=time.sleep, args=(1000,)).start()
        async def step(self): self.v += 1
    """
    daemon.client.load(write_program(body, ON_DEMAND), n=2)
    for turn in range(4):
        daemon.client.advance("it", 1)
        for pid in pids(recover(daemon, turn % 2)):
            mappings = psutil.Process(pid).memory_maps(grouped=False)
            assert sum("meshd view" in mapping.path for mapping in mappings) == 1
    assert set(daemon.client.get("it", "v")["values"]) == {4}


def test_no_two_workers_draw_the_same_numbers(daemon, write_program):
    body = """
        def __init__(self, ctx):
            import random
            with (TMP / "draws").open("a") as file:
                print(random.random(), np.random.random(), file=file)
        async def step(self): pass
    """
    daemon.client.load(folder := write_program(body, ON_DEMAND), n=2)
    for _ in range(3):
        recover(daemon)
    draws = (folder.parent / "draws").read_text().split()
    assert len(set(draws)) == len(draws) == 16


def test_a_later_worker_finds_the_libraries_imported_and_none_of_the_users_code(
    daemon, write_program
):
    body = """
        def __init__(self, ctx):
            self.found = [name in sys.modules for name in ("wave", "helper")]
        async def step(self):
            import helper, wave
        def task(self, op, arg): return self.found[arg]
    """
    folder = write_program(body, ON_DEMAND)
    (folder / "helper.py").write_text("")
    client = daemon.client
    client.load(folder)
    assert not client.task("it", 3, 0)["result"]
    client.advance("it", 1)
    recover(daemon)
    assert [client.task("it", 3, arg)["result"] for arg in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    "source",
    [
        "",
        "import threading, time; threading.Thread(target=time.sleep, args=(1000,)).start()",
        "file = open(__file__)",
        "import random; random.seed(1)",
    ],
)
def test_a_library_that_a_fork_would_spoil_is_left_to_each_worker(
    serve, write_program, tmp_path, source
):
    site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": str(tmp_path)}))
    site.mkdir(parents=True)
    (site / "library.py").write_text(f"import os\nPID = os.getpid()\n{source}")
    body = """
        async def step(self): pass
        def task(self, op, arg):
            import library
            return library.PID == os.getpid()
    """
    daemon = serve(env={"PYTHONUSERBASE": str(tmp_path), "PYTHONPATH": str(site)})
    daemon.client.load(write_program(body, ON_DEMAND))
    assert daemon.client.task("it", 3)["result"]
    daemon.client.get("it", "v")
    recover(daemon)
    assert daemon.client.task("it", 3)["result"] == bool(source)


def test_a_group_outlives_its_fork_servers_and_spares(daemon, write_program):
    status = daemon.client.load(write_program("async def step(self): self.v += 1", ON_DEMAND), n=2)
    daemon.client.advance("it", 3)
    parent = psutil.Process(daemon.process.pid)
    until(lambda: len(parent.children(recursive=True)) == 6)
    for other in parent.children(recursive=True):
        if other.pid not in pids(status):
            kill(other.pid)
    until(lambda: len(parent.children()) == 2)  # so no zombie is left either
    assert [member["restarts"] for member in recover(daemon)["members"]] == [1, 0]
    assert daemon.client.get("it", "v")["values"][0] == 3


def test_what_a_program_leaves_behind_is_reaped(daemon, write_program):
    body = "def task(self, op, arg): return int(os.popen('sleep 1000 >&- & echo $!').read())"
    daemon.client.load(write_program(body))
    orphan = psutil.Process(daemon.client.task("it", 0)["result"])
    until(lambda: orphan.ppid() == daemon.process.pid)  # the shell closes its pipe before it ends
    orphan.kill()
    until(lambda: not orphan.is_running())


@pytest.mark.parametrize(
    ("deed", "report"),
    [
        ("sys.exit(7)", "exited with status 7"),
        ("sys.exit('farewell')", r"(?s)exited with status 1.*farewell"),
        ("raise KeyboardInterrupt", r"(?s)raised an exception.*KeyboardInterrupt"),
    ],
)
def test_leaving_a_step_beside_a_live_thread_is_reported_as_what_it_is(
    client, write_program, deed, report
):
    body = f"""
        async def step(self):
            import threading
            threading.Thread(target=time.sleep, args=(1000,)).start()
            {deed}
    """
    client.load(write_program(body, ON_DEMAND))
    with pytest.raises(meshd.Error, match=report):
        client.advance("it", 1)


def test_a_task_that_one_rank_refuses_is_rolled_back_on_all(client, write_program):
    body = """
        async def step(self): pass
        def task(self, op, arg):
            if self.ctx.rank == arg: raise meshd.InputError("not for me")
            self.v += 1
    """
    client.load(write_program(body, ON_DEMAND), n=3)
    client.task("it", 3, 9)
    for rank in range(3):
        with pytest.raises(meshd.InputError, match="not for me"):
            client.task("it", 3, rank)
    client.task("it", 3, 9)
    assert [client.get("it", "v", rank)["values"][0] for rank in range(3)] == [2, 2, 2]


_PLANTED = """
import meshd.cli
from meshd.{module} import {owner}
sound = {owner}.{method}
def faulty(self, *args, **options):
    if "op=77" in repr(args): raise ZeroDivisionError
    return sound(self, *args, **options)
{owner}.{method} = faulty
import sys; del sys.argv[1:4]; meshd.cli.main()
"""


@pytest.mark.parametrize(
    ("module", "owner", "method"),
    [
        ("core.kinds.step", "StepKind", "_admit"),
        ("daemon.workers.local", "LocalWorkers", "carry_out"),
        ("daemon.storage.journal", "Journal", "append"),
    ],
)
def test_a_bug_of_the_daemons_fails_one_group_alone(serve, write_program, module, owner, method):
    code = _PLANTED.format(module=module, owner=owner, method=method)
    daemon = serve("--state", "state", prefix=[sys.executable, "-c", code])
    client = daemon.client
    status = client.load(write_program("async def step(self): pass", ON_DEMAND))
    client.load("train", n=2)
    with pytest.raises(meshd.Error, match="internal error: ZeroDivisionError"):
        client.task("it", 77)
    assert client.status("it")["state"] == "failed"
    until(lambda: gone(pids(status)[0]) and "Traceback" in daemon.log)
    assert client.stop("train")["state"] == "stopped"
    assert client.reset("it")["state"] == "running"
    daemon.expects_a_bug = True
