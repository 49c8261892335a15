"""Pipes where a change or a mistake meets a record that is on its way."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from daemon.test_pipes import COUNTS, FEEDS_SINK, FOLDS, INBOX, folded, sink_after

import meshd
from support.daemons import until

PUSHES = "def task(self, op, arg): self.ctx.push(np.int64(arg))\n"
SLOW_JOURNAL = """
import os, time
def fsync(fd, real=os.fsync):
    if os.readlink(f"/proc/self/fd/{fd}").endswith(".journal"): time.sleep(0.2)
    real(fd)
os.fsync = fsync
"""


@pytest.fixture
def load(client, write_program):
    return lambda name, body, manifest="": client.load(write_program(body, manifest), name=name)


@pytest.fixture
def aside(daemon):
    """Makes a call from another thread."""

    def call(method, *arguments):
        with meshd.Client(daemon.socket, timeout=30) as client:
            return getattr(client, method)(*arguments)

    with ThreadPoolExecutor() as pool:
        yield lambda *words: pool.submit(call, *words)


def test_a_task_whose_record_a_reset_loses_is_not_acknowledged(client, load, aside, tmp_path):
    body = """
        def init(self):
            if not first_time("init"):
                (TMP / "frozen").touch()
                while not (TMP / "next").exists(): time.sleep(0.002)
        def task(self, op, arg):
            (TMP / "begun").touch()
            while not (TMP / "frozen").exists(): time.sleep(0.002)
            self.ctx.push(np.int64(7))
            (TMP / "pushed").touch()
    """
    load("sink", FOLDS, INBOX)
    load("source", body, FEEDS_SINK + "task_ms = 30000")
    first = aside("task", "source", 9, 0)
    until((tmp_path / "begun").exists)
    reset = aside("reset", "source")
    until((tmp_path / "pushed").exists)
    client.status("source")  # so that the daemon hears of the task's end
    (tmp_path / "next").touch()
    reset.result()
    with pytest.raises(meshd.Error, match="was reset"):
        first.result()


def test_a_renamed_feed_takes_its_records_along(client, load, write_program):
    load("sink", FOLDS, INBOX)
    load("source", PUSHES, 'feeds = ["snik:n"]')
    client.task("source", 9, 5)
    with pytest.raises(meshd.Error, match="1 records of source wait for snik"):
        client.upgrade("source", write_program(PUSHES))
    client.upgrade("source", write_program(PUSHES, FEEDS_SINK))
    client.task("source", 9, 6)
    assert sink_after(client, 2) == folded([5, 6])


def test_unload_says_how_many_records_it_drops(client, load):
    load("source", PUSHES, FEEDS_SINK)
    client.task("source", 9, 5)
    assert "1 records" in client.unload("source")["warnings"][0]


def test_an_init_that_is_run_again_pushes_once(client, load):
    load("sink", FOLDS, INBOX)
    dies_once = "first_time('init') and os.kill(os.getpid(), 9)"
    init = f"def init(self): self.ctx.push(np.int64(5)); {dies_once}\n"
    load("source", init + PUSHES, FEEDS_SINK)
    client.task("source", 9, 6)
    assert sink_after(client, 2) == folded([5, 6])


def test_a_record_of_the_wrong_size_fails_only_its_producer(client, load):
    load("sink", FOLDS, INBOX)
    load("early", "def init(self): self.ctx.push(bytes(4))\n" + COUNTS, FEEDS_SINK)
    assert "wrong size: 4 bytes" in client.wait("early")["error"]
    late = "async def step(self): pass\ndef task(self, op, arg): self.ctx.push(b'')\n"
    load("late", late, FEEDS_SINK + 'policy = "on_demand"')
    with pytest.raises(meshd.Error, match="wrong size: 0 bytes"):
        client.task("late", 9)
    assert client.status("sink")["error"] is None


def test_an_empty_record_that_waits_refuses_its_consumer(client, load):
    load("source", "def task(self, op, arg): self.ctx.push(b'')", FEEDS_SINK)
    client.task("source", 9)
    with pytest.raises(meshd.Error, match="a record of 0 bytes"):
        load("sink", FOLDS, INBOX)


def test_a_full_cycle_whose_records_push_nothing_more_drains(client, load):
    body = """
        def init(self): self.ctx.push(np.int64(2))
        def consume(self, record):
            self.v[0] += 1
            if record[0]:
                for leaf in range(16): self.ctx.push(np.int64(0 if leaf else record[0] - 1))
    """
    load("sink", body, INBOX + FEEDS_SINK)
    assert sink_after(client, 33)[0] == 33


def test_stop_refuses_a_task_that_waits_for_room(client, load, aside):
    floods = "def task(self, op, arg):\n for _ in range(5000): self.ctx.push(bytes(4096))\n"
    load("source", floods, FEEDS_SINK)
    client.task("source", 9)
    waiting = aside("task", "source", 9)
    assert client.stop("source")["state"] == "stopped"
    with pytest.raises(meshd.Error, match=r"waited for room|not running"):
        waiting.result()


def test_a_producer_with_a_slow_journal_comes_to_its_end(serve, write_program, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_JOURNAL)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    client = serve("--state", tmp_path / "state", env={"PYTHONPATH": path}).client
    body = "async def step(self): time.sleep(0.005); self.ctx.push(bytes(8))"
    client.load(write_program(body), steps=10)
    assert client.wait("it")["pipes"]["pushed"] == 10


def test_the_journal_of_an_upgraded_task_program_is_trimmed(serve, write_program, tmp_path):
    client = serve("--state", tmp_path / "state").client
    body = "def task(self, op, arg):\n for _ in range(1000): self.ctx.push(bytes(1000))\n"
    client.load(program := write_program(body))
    client.upgrade("it", program)
    for _ in range(80):
        client.task("it", 9)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.journal")) < 40e6


def test_rebinding_an_array_is_warned_of(client, load):
    load("sink", "async def step(self): self.v = self.v + 1")
    until(lambda: any("self.v is no longer" in it["text"] for it in client.logs("sink")["lines"]))
