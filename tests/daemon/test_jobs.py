"""Jobs on a real daemon."""

import itertools
import random
import shutil

import numpy as np
import psutil
import pytest
import trio

import meshd
from meshd.values import to_wire
from support.daemons import kill, pids, until

JOB = 'policy = "job"\n'
SQUARES = "def item(self, item): return item * item"
# Each item leaves a line in a file, and waits while a file named after it exists.
TRACED = """
    def item(self, item):
        with (TMP / "begun").open("a") as file: file.write(f"{item}\\n")
        while (TMP / f"hold-{item}").exists(): time.sleep(0.002)
        return item
"""


def rows_of(client, job):
    rows, start = [], 0
    while start is not None:
        page = client.job_results(job, start)
        rows, start = rows + page["results"], page["next"]
    return rows


def run_job(client, items, **options):
    job = client.job_submit("it", items, **options)["job"]
    return client.job_wait(job), rows_of(client, job)


def begun(folder):
    return (
        list(map(int, (folder / "begun").read_text().split()))
        if (folder / "begun").exists()
        else []
    )


def test_items_and_results_keep_their_values(client, write_program):
    body = """
        def item(self, item):
            if item == "rich":
                eye = np.eye(2, dtype=">i2").T
                return {"b": b"\\0\\xff", 7: (np.float32(0.5), 2**70), "a": eye}
            return item
    """
    client.load(write_program(body, JOB), n=2)
    items = [0, -1, 2**80, 1.5, "é\n\x1b", None, True, [], {"k": [1, {"z": None}]}, float("inf")]
    assert [(type(it), it) for it in client.map("it", items)] == [(type(it), it) for it in items]
    (rich,) = client.map("it", iter(["rich"]))
    assert rich["b"] == b"\0\xff" and rich[7] == [0.5, 2**70]
    assert rich["a"].dtype == ">i2" and rich["a"].tolist() == [[1, 0], [0, 1]]
    assert list(client.map("it", "5,1-3,2")) == [1, 2, 5] and list(client.map("it", [])) == []
    assert list(client.map("it", np.arange(70_000))) == list(range(70_000))
    assert client.jobs() == {"jobs": []}


async def test_the_trio_client_maps_too(daemon, write_program):
    async with meshd.AsyncClient(daemon.socket) as client:
        await client.load(write_program(SQUARES, JOB))
        assert [it async for it in client.map("it", 4)] == [0, 1, 4, 9]
        with trio.fail_after(60), pytest.raises(meshd.Error, match=r'item "x" failed'):
            [it async for it in client.map("it", [1, "x"])]
        assert await client.jobs() == {"jobs": []}


def test_a_map_of_endless_items_can_be_left(client, write_program):
    client.load(write_program(SQUARES, JOB))
    results = client.map("it", itertools.count())
    assert list(itertools.islice(results, 3)) == [0, 1, 4]
    results.close()
    assert client.jobs() == {"jobs": []}


def test_a_generator_depends_on_the_seed_and_the_item_alone(client, write_program):
    folder = write_program("def item(self, item): return self.ctx.rng().random()", JOB)
    for name, n, seed in (("a", 1, 0), ("b", 3, 0), ("c", 1, 1)):
        client.load(folder, name=name, n=n, set={"seed": seed})
    draws = list(client.map("a", 200))
    assert len(set(draws)) == 200 and not set(draws) & set(client.map("c", 200))
    assert list(client.map("b", list(range(199, -1, -1)))) == draws[::-1]
    one, same, other = client.map("b", [{"x": 1, "y": 2}, {"y": 2, "x": 1}, "1"])
    assert one == same and other != draws[1]


@pytest.mark.parametrize(
    ("deed", "words", "tries"),
    [
        ("raise KeyError('odd')", "KeyError: 'odd'", 2),
        ("sys.exit(3)", "SystemExit: 3", 2),
        ("return {1}", "a value of type set", 2),
        ("self.ctx.finish()", "cannot finish", 2),
        ("os._exit(7)", "its worker exited with status 7", 2),
        ("os.abort()", "SIGABRT", 2),
        ("time.sleep(1000)", "passed its deadline (`task_ms` is 400)", 2),
        ("os.kill(os.getpid(), signal.SIGKILL)", "8 times at this item", 8),
    ],
)
def test_a_bad_item_fails_alone(client, write_program, tmp_path, deed, words, tries):
    body = f"""
        def item(self, item):
            if item == 1234:
                with (TMP / "begun").open("a") as file: file.write("1\\n")
                {deed}
            return -item
    """
    client.load(write_program(body, f"{JOB}task_ms = 400"), n=2)
    status, rows = run_job(client, 3000, attempts=2)
    assert (status["state"], status["done"], status["failed"]) == ("done-with-failures", 2999, 1)
    assert words in rows.pop(1234)["error"] and len(begun(tmp_path)) == tries
    assert rows == [{"item": k, "result": -k} for k in range(3000) if k != 1234]
    assert [(it["item"], it["tries"]) for it in status["failures"]] == [(1234, tries)]
    assert client.status("it")["error"] is None


def test_an_item_that_fails_once_has_another_try(client, write_program):
    body = """
        def item(self, item):
            if item == 2 and first_time("raised"): raise OSError
            if item == 1 and first_time("died"): os._exit(1)
            return item
    """
    client.load(write_program(body, JOB))
    status, rows = run_job(client, 4)
    assert (status["state"], status["retried"]) == ("done", 2) and len(rows) == 4


def test_the_deadline_is_for_each_item_and_not_for_its_lease(client, write_program):
    body = "def item(self, item): time.sleep(0.0001 if item < 200 else 0.04)"
    client.load(write_program(body, f"{JOB}task_ms = 150"))
    status, _ = run_job(client, 220, attempts=1)
    assert status["state"] == "done"


def test_a_long_item_holds_up_no_other(client, write_program, tmp_path):
    (hold := tmp_path / "hold-500").touch()
    client.load(write_program(TRACED, JOB), n=2)
    job = client.job_submit("it", 20_000)["job"]
    until(lambda: len(set(begun(tmp_path))) == 20_000)
    assert client.job_status(job)["state"] == "running"
    hold.unlink()
    assert client.job_wait(job)["done"] == 20_000 == len(begun(tmp_path))


def test_urgent_jobs_go_first_and_then_the_oldest(client, write_program, tmp_path):
    client.load(write_program(TRACED, JOB))
    client.stop("it")
    jobs = [client.job_submit("it", [k], priority=p)["job"] for k, p in enumerate((0, -1, 5, 0))]
    assert jobs == ["1.1", "1.2", "1.3", "1.4"] and not begun(tmp_path)
    client.start("it")
    client.job_wait("1.2")
    assert begun(tmp_path) == [2, 0, 3, 1]


def test_cancelling_frees_the_workers_and_keeps_the_results(client, write_program, tmp_path):
    (tmp_path / "hold-1").touch()
    client.load(write_program(TRACED, JOB))
    job = client.job_submit("it", 2)["job"]
    until(lambda: client.job_status(job)["done"] and 1 in begun(tmp_path))
    with pytest.raises(meshd.InputError, match="is running: cancel it first"):
        client.job_forget(job)
    assert client.job_cancel(job)["state"] == "cancelled"
    with pytest.raises(meshd.InputError, match="is cancelled already"):
        client.job_cancel(job)
    assert list(client.map("it", [9])) == [9] and rows_of(client, job) == [{"item": 0, "result": 0}]
    client.job_forget(job)
    with pytest.raises(meshd.InputError, match=f"no job {job}"):
        client.job_status(job)


def test_endless_items_end_at_their_deadline(client, write_program):
    client.load(write_program("def item(self, item): return item == 7", JOB))
    with pytest.raises(meshd.InputError, match="endless"):
        client.job_submit("it", "5-")
    status, rows = run_job(client, "5-", results="nonzero", deadline=1)
    assert (status["state"], status["items"]) == ("deadline", None)
    assert rows == [{"item": 7, "result": True}]


@pytest.mark.slow
def test_every_item_ends_once_through_kills_of_workers_and_the_daemon(serve, write_program):
    body = "def item(self, item): time.sleep(0.001); return item, os.urandom(8)"
    daemon, chance, seen = serve("--state", "state"), random.Random(0), {}
    daemon.client.load(write_program(body, JOB), n=2)
    job = daemon.client.job_submit("it", [[k] for k in range(6000)], attempts=1)["job"]
    for blow in range(9):
        until(lambda: daemon.client.job_status(job)["done"] > min(len(seen), 5999))  # noqa: B023
        for row in rows_of(daemon.client, job):
            assert seen.setdefault(row["item"][0], row) == row
        if blow % 3 == 2:
            daemon.kill()
            daemon = serve("--state", "state")
        else:
            kill(chance.choice(pids(daemon.client.status("it"))))
    assert daemon.client.job_wait(job)["state"] == "done"
    rows = rows_of(daemon.client, job)
    assert [row["result"][0] for row in rows] == [[k] for k in range(6000)]
    assert all(rows[index] == row for index, row in seen.items())

    daemon.client.job_forget(job)
    daemon.kill()
    client = serve("--state", "state").client
    assert client.jobs() == {"jobs": []} and client.job_submit("it", 1)["job"] == "1.2"


def test_a_job_goes_on_across_an_upgrade_and_a_reset(client, write_program, tmp_path):
    (hold := tmp_path / "hold-3").touch()
    client.load(folder := write_program(TRACED, JOB), n=2)
    job = client.job_submit("it", 6)["job"]
    until(lambda: 3 in begun(tmp_path))
    client.reset("it")
    until(lambda: begun(tmp_path).count(3) == 2)
    hold.unlink()
    client.upgrade("it", folder)
    assert client.job_wait(job)["state"] == "done"
    assert [row["result"] for row in rows_of(client, job)] == list(range(6))
    client.unload("it")
    assert client.jobs() == {"jobs": []}


@pytest.mark.slow
def test_results_do_not_stay_in_the_daemons_memory(daemon, write_program):
    daemon.client.load(write_program("def item(self, item): return bytes([item]) * 2**21", JOB))
    before = (process := psutil.Process(daemon.process.pid)).memory_info().rss
    assert [(len(it), it[-1]) for it in daemon.client.map("it", 150)] == [
        (2**21, k) for k in range(150)
    ]
    assert process.memory_info().rss - before < 150 << 20


def test_deleted_files_end_a_job_with_the_reason(serve, write_program, tmp_path):
    (hold := tmp_path / "hold-1").touch()
    client = serve("--state", "state").client
    client.load(write_program(TRACED, JOB))
    job = client.job_submit("it", 9)["job"]
    until(lambda: client.job_status(job)["done"])
    shutil.rmtree(tmp_path / "state.d/journals/it.jobs")
    hold.unlink()
    status = client.job_wait(job)
    assert status["state"] == "cancelled" and "its files were deleted" in status["error"]
    assert list(client.map("it", 2)) == [0, 1]


def test_the_originals_items_are_tasks(client, write_program):
    body = """
        def task(self, op, arg):
            view = self.ctx._state.view
            if op == 9: self.v[0] = self.v[0] * 10 + arg; return 0
            slot = 64 + 4 * self.ctx.slot
            view[slot : slot + 4] = view[12:16]
            return meshd.R_BAD_OP if arg == 1 else op * 1000 + self.v[0]
    """
    keys = 'view_bytes = 0x200\njob_base = 8\njob_out = "64:4"\nnodes = 2'
    client.load(write_program(body, JOB + keys))
    _, rows = run_job(client, f"{2**32 - 1}-{2**32 + 2}", setup=[(9, 4), (9, 2)])
    assert [row.get("result") for row in rows] == [
        {"result": 254_042, "out": bytes(4)}, {"result": 254_042, "out": b"\1\0\0\0"}, None,
    ]  # fmt: skip
    assert "returned 0xffffffff" in rows[2]["error"]
    assert run_job(client, 1, op=5)[1][0]["result"]["result"] == 5042
    assert "setup failed" in run_job(client, 5, setup=[(3, 1)])[0]["error"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("pass", "needs a method `item"),
        ("async def item(self, item): pass", "cannot be async"),
        (f"{SQUARES}\nasync def step(self): pass", "no `step`"),
    ],
)
def test_a_job_program_must_have_item(client, write_program, body, words):
    with pytest.raises(meshd.InputError, match=words):
        client.load(write_program(body, JOB))


@pytest.mark.parametrize(
    ("name", "items", "words"),
    [
        ("hello", 3, "takes no jobs"),
        ("collatz", "9-3", "must run upwards"),
        ("collatz", "1,000", "without commas"),
        ("collatz", -1, "must be a count"),
        ("collatz", "none.jsonl", "there is no file"),
        ("collatz", [b"x"], "type bytes"),
    ],
)
def test_bad_items_are_refused_and_leave_no_job(client, name, items, words):
    client.load(name)
    with pytest.raises(meshd.InputError, match=words):
        client.job_submit(name, items)
    assert client.jobs() == {"jobs": []}


def test_a_worker_that_cannot_start_again_fails_its_group_and_not_for_ever(client, write_program):
    body = """
        def __init__(self, ctx):
            if (TMP / "broken").exists(): os._exit(1)
        def item(self, item): (TMP / "broken").touch(); os._exit(1)
    """
    client.load(write_program(body, JOB))
    with pytest.raises(meshd.Error, match=r"(?s)the job cannot go on.*outside an item"):
        run_job(client, 5)


def test_a_damaged_job_is_cancelled_alone(serve, write_program, tmp_path):
    daemon = serve("--state", tmp_path / "state")
    daemon.client.load(write_program("def item(self, item): return bytes(3 << 20)", JOB))
    damaged, sound = (run_job(daemon.client, 4)[0]["job"] for _ in range(2))
    daemon.close()
    min(next(tmp_path.rglob("it.jobs/1")).iterdir()).unlink()
    client = serve("--state", tmp_path / "state").client
    assert "is missing or damaged" in client.job_status(damaged)["error"]
    assert client.job_status(sound)["done"] == 4
    assert client.job_submit("it", 1)["job"] == "1.3"


def test_a_change_that_would_strand_a_job_is_refused(client, write_program):
    client.load(write_program(SQUARES, JOB + "resizable = true"), n=2)
    client.stop("it")
    job = client.job_submit("it", 5, members=[1])["job"]
    with pytest.raises(meshd.Error, match="ranks that would be gone"):
        client.resize("it", 1)
    with pytest.raises(meshd.Error, match="takes no jobs"):
        client.upgrade("it", write_program("def task(self, op, arg): pass"))
    client.start("it")
    assert client.job_wait(job)["done"] == 5


@pytest.mark.slow
def test_each_try_of_an_item_has_its_own_deadline(client, write_program):
    body = "def item(self, item): time.sleep(0.3); raise ValueError"
    client.load(write_program(body, JOB + "task_ms = 1500"))
    assert run_job(client, 1, attempts=8)[0]["failures"][0]["tries"] == 8
    assert client.status("it")["last_fault"] is None


def test_a_job_runs_its_setup_again_after_an_init(client, write_program, tmp_path):
    body = """
        def init(self): self.v[0] = 0
        def task(self, op, arg): self.v[0] = arg
        def item(self, item):
            time.sleep(0.002)
            return self.v[0]
    """
    client.load(write_program(body, JOB))
    job = client.job_submit("it", 500, setup=[(9, 7)])["job"]
    until(lambda: client.job_status(job)["done"])
    client.task("it", meshd.OP_INIT)
    client.job_wait(job)
    assert {row["result"] for row in rows_of(client, job)} == {7}


def test_a_new_group_has_none_of_the_jobs_of_a_deleted_state_file(serve, write_program, tmp_path):
    folder = write_program(SQUARES, JOB)
    daemon = serve("--state", tmp_path / "state")
    daemon.client.load(folder)
    for _ in range(2):
        run_job(daemon.client, 3)
    daemon.kill()
    (tmp_path / "state").unlink()
    daemon = serve("--state", tmp_path / "state")
    daemon.client.load(folder)
    daemon.kill()
    client = serve("--state", tmp_path / "state").client
    assert list(client.map("it", [5])) == [25]
    assert not any(job["items"] == 3 for job in client.jobs()["jobs"])


def test_a_numpy_time_is_refused_and_never_becomes_a_number():
    for time in (np.datetime64("2020-01-01", "ns"), np.timedelta64(5, "M")):
        with pytest.raises(TypeError, match="64"):
            to_wire(time)
    assert to_wire(np.bytes_(b"ab")) == b"ab"
