"""Folders that vanish, disks that fill, streams that close, and the system's limits."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import meshd
from meshd import limits
from meshd.program.scratch import Scratch
from support.daemons import CHAIN, MESHD, cli, kill, pids, until
from support.scalar_chain import check_chain

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root")
BALLAST = "def __init__(self, ctx): ctx.array('a', {}, 'B')\nasync def step(self): pass"


def in_shell(script, *args):
    """`"$@"` in the script is meshd with these arguments."""
    command = ["bash", "-c", script, "-", *MESHD, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_cleaned_temporary_folder_is_made_again(daemon, client):
    client.load(CHAIN, n=2)
    status = client.upgrade("chain")
    for act in (lambda: kill(pids(status)[0]), lambda: client.rollback("chain")):
        shutil.rmtree(next(Path(tempfile.gettempdir()).glob("meshd-images-*")))
        act()
        daemon.status_when("chain", lambda now: all(pids(now)) and pids(now) != pids(status))
        assert client.task("chain", 3, 1) and client.status("chain")["state"] == "running"
    shutil.rmtree(next(Path(tempfile.gettempdir()).glob("meshd-images-*")))
    assert client.load("hello")["state"] == "running"


@pytest.mark.parametrize(
    "deleted", ["", "state", "state.d/journals", "state.d/checkpoints", "state.d/images"]
)
@pytest.mark.slow
def test_deleted_state_is_written_again_before_the_next_reply(serve, tmp_path, deleted):
    daemon = serve("--state", "home/state")
    client = daemon.client
    client.load(CHAIN, n=2)
    tasks = [(client.task("chain", 3, 5)["step"], 5)]
    client.stop("chain")
    subprocess.run(["rm", "-r", tmp_path / "home" / deleted], check=True)
    client.start("chain")
    tasks.append((client.task("chain", 3, 6)["step"], 6))
    daemon.kill()
    client = serve("--state", "home/state").client
    client.stop("chain")
    check_chain(client, tasks=tasks)


def test_one_groups_write_brings_back_the_files_of_idle_ones(serve, tmp_path):
    daemon = serve("--state", "home/state")
    daemon.client.load(CHAIN)
    tasks = [(daemon.client.task("chain", 3, 5)["step"], 5)]
    daemon.client.stop("chain")
    shutil.rmtree(tmp_path / "home")
    daemon.client.load("hello")
    until(lambda: "chain: its files were deleted" in daemon.log)
    daemon.close()
    daemon = serve("--state", "home/state")
    daemon.status_when("chain", lambda status: status["state"] == "stopped")
    check_chain(daemon.client, tasks=tasks)


@needs_root
def test_unload_frees_a_full_disk_and_holds_after_a_crash(serve, write_program, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "test", disk]).returncode:
        pytest.skip("cannot mount a tmpfs")
    try:
        daemon = serve("--state", disk / "state")
        for name in ("first", "second"):
            daemon.client.load(write_program(BALLAST.format(200_000)), name=name, steps=1)
            daemon.client.wait(name)
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(4 << 20))
        daemon.client.unload("first")
        assert shutil.disk_usage(disk).free > 200_000
        daemon.kill()
        daemon = serve("--state", disk / "state")
        assert [group["name"] for group in daemon.client.status()["groups"]] == ["second"]
        daemon.close()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_a_terminal_that_closes_ends_a_run_as_sigterm_does(tmp_path):
    command = [*MESHD, "run", CHAIN, "--out", "out", "--checkpoints", "saved"]
    terminal, far_end = os.openpty()
    with subprocess.Popen(command, cwd=tmp_path, stdout=far_end, stderr=far_end) as run:
        os.close(far_end)
        until(lambda: os.read(terminal, 4096) and len(list(tmp_path.glob("saved/*.npz"))) > 1)
        os.close(terminal)
        run.send_signal(signal.SIGHUP)
        run.send_signal(signal.SIGHUP)
        assert run.wait(60) == 128 + signal.SIGHUP
    assert (tmp_path / "out/state.npz").exists()
    assert not list(Path(tempfile.gettempdir()).glob("meshd-images-*"))


@pytest.mark.parametrize(
    ("streams", "status"), [("<&- >&- 2>&-", 0), ("2>/dev/full", 0), (">/dev/full", 1)]
)
def test_a_closed_or_full_stream_costs_no_result(write_program, tmp_path, streams, status):
    program = write_program("async def step(self): print('step'); self.v += 1")
    done = in_shell(f'"$@" {streams}', "run", program, "--steps=9", "--chaos=1", "--out", tmp_path)
    assert done.returncode == status and (tmp_path / "state.npz").exists()
    assert ("stdout could not be written" in done.stderr) == bool(status)


def test_an_out_that_cannot_be_written_is_refused_before_the_run(write_program, tmp_path):
    done = cli("run", write_program("def init(self): first_time('ran')"), "--out", "/proc/sys")
    assert done.returncode == 2 and "cannot write to /proc/sys" in done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("limit", "view_bytes", "named"),
    [
        ("-v 8388608", 1 << 20, None),
        ("-v 2097152", 3 << 30, "raise `ulimit -v`"),
        ("-f 10240", 1 << 20, None),
        ("-f 10240", 20 << 20, "raise `ulimit -f`"),
        ("-f 8", 1, "raise `ulimit -f`"),
        ("-n 24", 1, "raise `ulimit -n`"),
    ],
)
def test_under_a_limit_it_runs_or_names_the_limit(write_program, limit, view_bytes, named):
    program = write_program(BALLAST.format(view_bytes))
    done = in_shell(f'ulimit {limit}; "$@"', "run", program, "-n2", "--steps=1")
    assert "Traceback" not in done.stderr
    assert done.returncode != 0 and named in done.stderr if named else done.returncode == 0


@pytest.mark.slow
def test_forty_direct_members_run_under_the_customary_limit_on_files():
    """The kernel limits descriptors in flight, except for those who have these capabilities."""
    drop = "setpriv --bounding-set=-sys_resource,-sys_admin" if os.getuid() == 0 else ""
    flags = "-n40", "--link=direct", "--steps=3"
    done = in_shell(f'ulimit -n 1024; {drop} "$@"', "run", "train", *flags)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("cgroup", "mount", "files"),
    [
        (
            "5:cpu,memory:/outer/job",
            "/outer {} rw - cgroup cgroup rw,cpu,memory",
            {
                "job/memory.limit_in_bytes": "9223372036854771712",
                "memory.limit_in_bytes": "268435456",
                "job/cpu.cfs_quota_us": "50000",
                "job/cpu.cfs_period_us": "100000",
                "cpu.cfs_quota_us": "-1",
                "cpu.cfs_period_us": "100000",
            },
        ),
        (
            "0::/job",
            "/ {} rw - cgroup2 cgroup2 rw",
            {"job/memory.max": "268435456", "job/cpu.max": "max 100000", "cpu.max": "50000 100000"},
        ),
    ],
)
def test_the_lowest_limit_of_any_control_group_above_us_counts(tmp_path, cgroup, mount, files):
    (tmp_path / "groups/job").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "groups" / name).write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"{cgroup}\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:25 {mount.format(tmp_path / 'groups')}\n")
    assert (limits.memory_bytes(tmp_path), limits.cpu_quota(tmp_path)) == (256 << 20, 0.5)


def test_a_large_array_arrives_whole(client, write_program):
    body = """
        def __init__(self, ctx): self.a = ctx.array("a", 3_000_001, np.uint32)
        def init(self): self.a[:] = np.arange(len(self.a))
        async def step(self): pass
    """
    client.load(write_program(body, "policy = 'on_demand'"))
    values = client.get("it", "a")["values"]
    assert values.tolist() == list(range(3_000_001))
    assert client.peek("it", 8, 3 << 20)["data"] == values.tobytes()[8 : 8 + (3 << 20)]
    with pytest.raises(meshd.InputError, match="past the end"):
        client.peek("it", 8, 30 << 20)


def _keep_scratch_folders(count):
    for _ in range(count):
        with Scratch() as scratch:
            (scratch.path / "mine").touch()
            os.sched_yield()
            assert (scratch.path / "mine").exists()


def test_processes_that_start_together_never_sweep_away_each_others_folders():
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        list(pool.map(_keep_scratch_folders, [1500] * 4))
