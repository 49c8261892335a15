"""The command line, the streams, and how a script ends."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from support.daemons import cli, gone, pids, until

SHOW = """
import json, os, sys
names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "OMP_NUM_THREADS", "MINE"
if os.environ["RANK"] == "1":
    print(__name__, sys.argv[1:], sys.path[0] == os.getcwd(), *map(os.environ.get, names))
    print([name for name in ("numpy", "torch", "trio") if name in sys.modules])
"""


@pytest.mark.parametrize(
    "line",
    [
        "-n 2 -x MINE=é=1 show.py",
        "-np 2 --oversubscribe --bind-to none -x MINE=é=1 -x PATH python3 -u -m mpi4py show.py",
        "--standalone --nnodes=1 --nproc_per_node=2 --master_port 1234 -x MINE=é=1 -m show",
        f"--nproc-per-node 2 -x MINE=é=1 {sys.executable} -X utf8 -m show",
    ],
)
def test_launch_lines_that_people_have(line, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "show.py").write_text(SHOW)
    done = cli("exec", *line.split(), "-n", "--help", cwd=tmp_path)
    assert (done.stderr, done.stdout) == ("", "__main__ ['-n', '--help'] True 1 1 2 2 1 é=1\n[]\n")


def test_an_environment_with_neither_meshd_nor_mpi4py(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "it.py").write_text(
        "import sys; from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(2), sys.prefix)"
    )
    done = cli("exec", "-n", 2, "bare/bin/python", "it.py", cwd=tmp_path)
    assert done.stdout == f"4 {tmp_path}/bare\n" * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "exec needs a script"),
        ("nothing.py", "cannot open the script nothing.py: No such file"),
        ("/bin/true", "is not a Python script"),
        ("mpirun -n 2 python it.py", "takes the place of mpirun"),
        ("python -c pass", "does not know Python's -c"),
        ("/no/python it.py", "there is no interpreter /no/python"),
        ("-n 65 it.py", "1 to 64"),
        ("-n two it.py", "-n needs a number"),
        ("it.py : -n 1 it.py", "there is no `:`"),
        ("-host other it.py", "--host must be this host, not other"),
        ("--nnodes 2 it.py", "--nnodes must be 1"),
        ("--status /no/where it.py", "cannot write /no/where"),
        ("--detach --chaos 1 it.py", "do not go with --detach"),
    ],
)
def test_a_mistaken_line_is_refused(line, message, tmp_path):
    (tmp_path / "it.py").touch()
    done = cli("exec", *line.split(), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("if rank: sys.exit(3)", 3, "meshd: rank 1 exited with status 3\n"),
        ("if rank: sys.exit('no input')", 1, "no input\nmeshd: rank 1 exited with status 1\n"),
        ("if rank: os._exit(4)", 4, "meshd: rank 1 exited with status 4\n"),
        ("if rank: world.Abort(5)", 5, "meshd: rank 1 called Abort(5)\n"),
        (
            "if rank: signal.raise_signal(signal.SIGALRM)",
            142,
            "meshd: rank 1 was killed by signal 14 (SIGALRM)\n",
        ),
        (
            "sys.excepthook = lambda *_: world.Abort(7); 1 / (1 - rank)",
            7,
            "meshd: rank 1 raised ZeroDivisionError: division by zero\n",
        ),
        ("if rank: world.Abort()", 1, "meshd: rank 1 called Abort(0)\n"),
    ],
)
def test_the_exit_status_is_the_failing_ranks(scripts, source, status, message):
    scripts.run(f"{source}\nworld.barrier()", status=status)
    assert scripts.err == message
    assert scripts.status["script"]["exit_status"] == status and not scripts.status["recoveries"]


def test_a_traceback_has_only_the_scripts_frames_and_is_shown_once(scripts):
    scripts.run("MPI.Win.Allocate(8)", n=3, status=1)
    assert scripts.err.count("Traceback") == scripts.err.count("File ") == 1
    assert "NotImplementedError: MPI.Win.Allocate: meshd does not offer" in scripts.err
    scripts.run("def f(:", n=3, status=1)
    assert scripts.err.count("def f(:") == 1 and "Traceback" not in scripts.err


def test_the_first_failure_comes_first_and_a_busy_rank_is_ended(scripts):
    source = """
    import atexit
    if rank == 1:
        atexit.register(world.send, None, 0)
        raise KeyError("first")
    if rank == 0:
        world.recv(source=1)
        sys.exit("second")
    while True: pass
    """
    scripts.run(source, n=3, status=1)
    assert scripts.err.index("KeyError: 'first'") < scripts.err.index("second\n")


def test_lines_stay_whole_and_bytes_stay_as_they_are(scripts):
    source = "for line in range(300): print(rank, *[str(rank) * 40] * 50)"
    lines = scripts.run(source, n=4).splitlines()
    assert len(lines) == 1200 and all(len(set(line)) == 2 for line in lines)
    assert sorted(scripts.run("print('a\\nb')", "--tag-output").splitlines())[1:3] == [
        "[0] b",
        "[1] a",
    ]
    with scripts.start(
        "sys.stdout.buffer.write(bytes(range(256)) * 999 + b'\\xff')", n=1
    ) as process:
        assert process.communicate()[0] == bytes(range(256)) * 999 + b"\xff"


def test_a_prompt_shows_and_only_rank_0_reads(scripts):
    source = "name = sys.stdin.read() if rank else input('who? ')\nnames = world.gather(name)\n"
    with scripts.start(source + "rank or print(names)") as process:
        assert process.stdout.read(5) == b"who? "
        assert process.communicate(b"me\n")[0] == b"['me', '']\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_signal_leaves_no_process_behind(scripts, number):
    source = """
    snapshot()
    import subprocess
    subprocess.Popen(["sleep", "1000"])
    print("up")
    world.recv(source=0) if rank else time.sleep(1000)
    """
    with scripts.start(source) as process:
        assert process.stdout.read(6) == b"up\nup\n"
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        errors = process.communicate()[1]
    assert len(family) >= 6
    until(lambda: all(gone(member.pid) for member in family))
    if number != signal.SIGKILL:
        assert (process.returncode, errors) == (128 + number, b"meshd: interrupted\n")


def test_a_real_mpi_library_is_named(scripts):
    library = scripts.folder / "libmpi.so.40"
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", library], check=True)
    source = "import ctypes; ctypes.CDLL('./libmpi.so.40')"
    scripts.run(source, status=1)
    assert "libmpi.so.40, a real MPI library" in scripts.err
    scripts.run(source, "-x", "MESHD_ALLOW_MPI=1")


def test_a_forked_child_is_told_that_it_is_no_rank(scripts):
    source = """
    if not os.fork():
        try: world.barrier()
        except RuntimeError as error: print(error)
        os._exit(0)
    os.wait()
    """
    assert "not one of meshd's ranks" in scripts.run(source, n=1)


def test_a_spawned_child_gets_no_real_mpi(scripts):
    source = """
    import multiprocessing
    def vendor(): return MPI.get_vendor()[0]
    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool: print(pool.apply(vendor))
    """
    assert scripts.run(source, n=1) == "meshd\n"


DETACHED = """
print("up")
while not world.bcast(os.path.exists("go")): pass
print("down")
"""


def detach(daemon, scripts):
    scripts.write(DETACHED)
    line = "exec", "-n", 2, "--detach", "--name", "job", "it.py"
    assert daemon.cli(*line, cwd=scripts.folder, env=scripts.environment).returncode == 0


def test_a_detached_script_is_a_group_like_any_other(daemon, client, scripts):
    detach(daemon, scripts)
    status = daemon.status_when("job", lambda it: it["script"]["snapshots"])
    assert "the snapshot is" in daemon.cli("status").stdout
    os.kill(pids(status)[1], signal.SIGKILL)
    for refused in (["stop"], ["reset"], ["upgrade"], ["task", "0"], ["export", scripts.folder]):
        assert "job is a script" in daemon.cli(refused[0], "job", *refused[1:]).stderr
    daemon.status_when("job", lambda it: it["recoveries"] and it["state"] == "running")
    (scripts.folder / "go").touch()
    assert daemon.cli("wait", "job").returncode == 0
    printed = [it["text"] for it in client.logs("job")["lines"] if it["rank"] == 1]
    assert printed == ["up", "down"]
    client.unload("job")


def test_after_its_daemon_a_script_starts_from_the_top_unless_it_had_ended(
    serve, scripts, tmp_path
):
    detach(daemon := serve("--state", tmp_path / "state"), scripts)
    daemon.kill()
    (scripts.folder / "go").touch()
    daemon = serve("--state", tmp_path / "state")
    assert daemon.client.wait("job")["state"] == "done" and "starts from the top" in daemon.log
    daemon.kill()
    (scripts.folder / "it.py").write_text("raise SystemExit(9)")
    assert serve("--state", tmp_path / "state").client.wait("job")["script"]["exit_status"] == 0
