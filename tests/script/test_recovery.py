"""What a fork does not carry, or does not take back."""

import re
import signal
from pathlib import Path

import psutil
import pytest

from support.daemons import until

PROGRAMS = Path(__file__).parents[1] / "conformance/programs"


def test_a_recovery_goes_on_from_the_snapshot_and_prints_nothing_twice(scripts):
    source = """
    import random
    note("top")
    random.seed(1)
    signal.alarm(100)
    snapshot()
    for n in range(3):
        world.barrier()
        if rank == 0:
            print(n, "." * random.SystemRandom().randrange(50))
            os.system("echo native")
            print(random.random(), end="")
            die_once(n)
            print("!", signal.getitimer(signal.ITIMER_REAL)[0] > 50)
    """
    draws = "0.13436424411240122", "0.8474337369372327", "0.763774618976614"
    lines = [rf"{n} \.*\nnative\n{draw}! True\n" for n, draw in enumerate(draws)]
    assert re.fullmatch("".join(lines), scripts.run(source))
    assert scripts.notes == ["top"] * 2 and scripts.status["recoveries"] == 3


def test_with_no_snapshots_it_starts_from_the_top(scripts):
    source = "note(1); os.mkdir(str(rank)); print(world.allreduce(1)); die_once(); world.barrier()"
    assert scripts.run(source, "--no-snapshots") == "2\n2\n" and len(scripts.notes) == 4


def test_what_was_on_its_way_survives(scripts, link):
    source = """
    sent = [np.arange(n) * (rank + 1) for n in (3, 30_000, 2_000_000)]
    requests = [world.Isend(x, (rank + 1) % size, tag) for tag, x in enumerate(sent)]
    requests.append(world.Irecv(early := np.empty(3, int), (rank - 1) % size, 9))
    snapshot()
    die_once(rank=1)
    world.Send(sent[0], (rank + 1) % size, 9)
    for tag, x in reversed(list(enumerate(sent))):
        world.Recv(out := np.empty_like(x), (rank - 1) % size, tag)
        assert (out == np.arange(len(x)) * ((rank - 1) % size + 1)).all()
    MPI.Request.Waitall(requests)
    assert (early == out).all()
    """
    scripts.run(source, "--link", link, n=3)
    assert scripts.status["recoveries"] == 1


@pytest.mark.slow
def test_chaos_in_the_middle_of_long_sums_and_messages(scripts, link):
    source = """
    x, ring = np.arange(1_500_000) * (rank + 1), np.arange(900_000) + rank
    while world.bcast(wakings() < 3):
        world.Allreduce(MPI.IN_PLACE, total := x.copy())
        assert (total == np.arange(len(x)) * 6).all()
        for _ in range(size):
            world.Sendrecv_replace(ring, (rank + 1) % size, 0, (rank - 1) % size)
        assert (ring == np.arange(len(ring)) + rank).all()
    """
    scripts.run(source, "--link", link, "--chaos", 3, n=3)
    assert scripts.status["recoveries"] >= 3 and scripts.status["script"]["snapshots"]


@pytest.mark.slow
def test_a_rank_that_has_ended_is_not_run_again(scripts):
    source = """
    import support.in_script
    pair = world.Split(rank // 2)
    if rank == 2:
        note("ending")
        world.send(os.getpid(), 0)
        world.send("last", 0)
        sys.exit()
    pid = pair.bcast(rank or world.recv(source=2))
    while pair.allreduce(os.path.exists(f"/proc/{pid}")): pass
    support.in_script.snapshot(lambda stale: pair.allreduce(stale, MPI.LOR))
    die_once()
    rank or print(world.recv(source=2))
    pair.barrier()
    """
    assert scripts.run(source, n=3) == "last\n" and scripts.notes == ["ending"]


FILES = """
import shutil, sqlite3, tempfile
Path("count").write_text("1")
for name in ("old", "doomed", "replaced"): Path(name).write_text(name)
os.makedirs("tree/inner"); Path("tree/inner/leaf").write_text("leaf")
Path("input").write_text("abcdef")
reader, log, out = open("input", "rb", 0), open("log", "a", 1), open("out", "w", 1)
nameless, mapped = tempfile.TemporaryFile(buffering=0), np.memmap("map", "B", "w+", shape=1)
import mmap; anonymous = mmap.mmap(-1, 1)
db = sqlite3.connect("db", isolation_level=None); db.execute("create table t (n)")
Path("results").write_text("old"); state = open("state", "w"); state.write("first"); state.flush()
log.write("before\\n"); out.write("before\\n"); nameless.write(b"1")
snapshot()

Path("count").write_text(str(int(Path("count").read_text()) + 1))
os.rename("old", "new"); os.remove("doomed"); os.mkdir("made"); open("made/once", "x").close()
Path("partial").write_text(Path("replaced").read_text() + "!"); os.replace("partial", "replaced")
leaf = Path("tree/inner/leaf").read_text(); shutil.rmtree("tree")
with open("log", "a") as again: again.write("again\\n")
log.write("after\\n"); out.write("after\\n"); nameless.write(b"2")
mapped += 1; anonymous[0] += 1; db.execute("insert into t values (1)")
got = reader.read(2) + Path("state").read_bytes()
state.seek(0); state.write("2"); state.truncate()
with open("results", "a+") as results:
    results.seek(0); before = results.read(); results.truncate(0); results.write(before + "+new")
if first_time("strangers"):  # through libc, since the moment before os.system may get a snapshot
    import ctypes; ctypes.CDLL(None).system(b"echo other >> log; echo theirs > made/stranger")
die_once()
nameless.seek(0)
print(got, leaf, nameless.read(), mapped[0], anonymous[0], db.execute("select * from t").fetchall())
"""


def test_changes_to_files_are_made_once_and_other_programs_keep_theirs(scripts):
    assert scripts.run(FILES, n=1) == "b'abfirst' leaf b'12' 1 1 [(1,)]\n"
    files = (it for it in scripts.folder.rglob("*") if it.is_file())
    found = {it.name: it.read_text() for it in files if it.name not in ("it.py", "db", "input")}
    assert found == {
        "count": "2", "new": "old", "replaced": "replaced!", "once": "", "map": "\1", "state": "2",
        "results": "old+new",
        "log": "before\nother\nagain\nafter\n", "out": "before\nafter\n", "stranger": "theirs\n",
    }  # fmt: skip
    aside = Path(re.search(r"is kept in (\S+)", scripts.err)[1])
    assert "replaced!" in [path.read_text() for path in aside.glob("*-replaced")]


def test_a_folder_that_two_ranks_filled_and_one_removed_is_taken_back(scripts):
    source = """
    import shutil
    snapshot()
    for step in range(3):
        if rank == 0: os.mkdir(f"saved-{step}")
        world.barrier()
        Path(f"saved-{step}/{rank}").write_text(str(step))
        world.barrier()
        if rank == 0 and step: shutil.rmtree(f"saved-{step - 1}")
    world.barrier()
    die_once()
    world.barrier()
    """
    scripts.run(source, n=2)
    found = [str(it.relative_to(scripts.folder)) for it in sorted(scripts.folder.glob("saved-*/*"))]
    assert found == ["saved-2/0", "saved-2/1"] and "going back" in scripts.err


def test_rows_that_h5py_has_appended_are_taken_back(scripts):
    source = """
    import h5py
    with h5py.File("it.h5", "w") as file: file.create_dataset("rows", (0,), int, maxshape=(None,))
    snapshot()
    for row in range(3):
        with h5py.File("it.h5", mode="a") as file:
            file["rows"].resize((len(file["rows"]) + 1,)); file["rows"][-1] = row
    die_once()
    print(h5py.File("it.h5")["rows"][:].tolist())
    """
    assert scripts.run(source, n=1) == "[0, 1, 2]\n" and "warning" not in scripts.err


def test_a_recovery_warns_of_the_files_that_it_cannot_take_back_and_of_no_others(scripts):
    source = """
    import ctypes; system = ctypes.CDLL(None).system
    system(b"mkdir out; echo 1 > before")
    snapshot()
    Path("seen").write_text("1")
    system(b"sleep 0.02; echo 1 >> out/rows; echo 1 >> tee.log")  # past a tick of the files' clock
    die_once(); die_once("again")
    """
    with (scripts.folder / "tee.log").open("w"):
        scripts.run(source, n=1)
    assert re.findall(r"cannot take back the changes to (.*)\. If", scripts.err) == ["out/rows"]


def test_a_recovery_does_not_warn_of_meshds_own_temporary_files(scripts):
    scripts.environment["TMPDIR"] = str(scripts.folder)
    scripts.run("snapshot(); Path('made').touch(); die_once(); die_once('again')", n=1)
    assert "going back" in scripts.err and "warning" not in scripts.err


def test_a_change_that_cannot_be_undone_fails_the_recovery(scripts):
    with (scripts.folder / "huge").open("wb") as file:
        file.truncate(9 << 30)
    scripts.run("np.memmap('huge', mode='r+', shape=1)[0] += 1; die_once()", n=1, status=137)
    assert re.search(
        r"changed \S+/huge since its last snapshot, and that cannot be undone", scripts.err
    )


def test_a_working_folder_that_was_removed_comes_back(scripts):
    source = """
    import contextlib, tempfile
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("x").write_text("here")
        snapshot()
        text = Path("x").read_text()
    die_once()
    print(text)
    """
    assert scripts.run(source, n=1) == "here\n"


def test_an_alarm_that_rings_during_a_snapshot_is_heard_after_it(scripts):
    source = """
    from meshd.script.snapshot import process
    rings, fork = [], process.Descriptors
    signal.signal(signal.SIGALRM, lambda *_: rings.append(1))
    process.Descriptors = lambda *given: (signal.raise_signal(signal.SIGALRM), fork(*given))[1]
    snapshot()
    process.Descriptors = fork
    die_once()
    print(rings)
    """
    assert scripts.run(source, n=1) == "[1]\n"


def test_a_redo_with_fewer_lines_still_shows_its_new_one(scripts):
    source = """
    snapshot()
    for _ in range(3 * first_time("cold")): print("loading")
    die_once()
    print("result")
    world.barrier()
    print("end")
    """
    assert scripts.run(source, n=1) == "loading\n" * 3 + "result\nend\n"


def test_stdin_is_fed_again(scripts):
    source = """
    first = rank or sys.stdin.readline()
    snapshot()
    rest = rank or sys.stdin.read()
    die_once()
    rank or print(sum(map(int, (first + rest).split())))
    """
    numbers = "\n".join(map(str, range(100_000))).encode()
    assert scripts.run(source, stdin=numbers) == f"{sum(range(100_000))}\n"


def test_a_woken_script_finds_its_sockets_closed(scripts):
    source = """
    import socket
    ours, theirs = socket.socketpair()
    snapshot()
    die_once()
    print(ours.recv(1))
    """
    assert scripts.run(source, n=1) == "b''\n"


def test_timing_is_repeated(scripts):
    source = """
    snapshot()
    if rank:
        time.sleep(0.05 * (rank if first_time("sent") else 3 - rank))
        world.send(rank, 0)
    else:
        polls = 0
        while not world.iprobe(): polls += 1; time.sleep(0.001)
        note((polls, world.recv(), world.recv()))
        die_once()
    world.barrier()
    """
    scripts.run(source, n=3)
    assert len(scripts.notes) == 2 and len(set(scripts.notes)) == 1


@pytest.mark.slow
def test_a_redo_that_takes_another_course_neither_hangs_nor_loses_its_result(scripts):
    source = """
    snapshot()
    plan = world.bcast([1] * 5 if first_time("plan") else [2])
    for sender in plan:
        if rank == sender: world.send(rank, 0)
        if rank == 0: print("from", world.recv())
    die_once()
    """
    assert scripts.run(source, n=3).splitlines() == ["from 1"] * 5 + ["from 2"]


def test_the_moment_before_a_thread_or_a_process_is_a_place_for_a_snapshot(scripts):
    source = """
    import multiprocessing
    context = multiprocessing.get_context("fork")
    note("top")
    for epoch in range(3):
        queue = context.SimpleQueue()
        worker = context.Process(target=queue.put, args=(epoch,))
        worker.start()
        note(queue.get())
        if epoch == 2: die_once()
        worker.join()
    """
    scripts.run(source, n=1)
    assert scripts.notes.count("top") == 1 and scripts.notes.count("2") == 2


@pytest.mark.parametrize(
    ("source", "obstacle"),
    [
        ("import threading; threading.Thread(target=time.sleep, args=(99,), name='mine', daemon=True).start()", "the thread 'mine'"),
        ("import ctypes; c = ctypes.CDLL(None); c.pthread_create(ctypes.byref(ctypes.c_long()), None, c.pause, None)", "a library's own thread"),
        ("import fcntl; fcntl.flock(file := open('it.py'), fcntl.LOCK_SH)", "a lock on"),
        ("os.write(os.pipe()[1], b'.')", "a pipe that is in use"),
    ],
)  # fmt: skip
def test_status_says_what_prevents_a_snapshot(daemon, scripts, source, obstacle):
    scripts.write(f"{source}\nwhile True: world.barrier()")
    daemon.cli("exec", "--detach", "it.py", cwd=scripts.folder, env=scripts.environment)
    daemon.status_when("it", lambda it: obstacle in (it["script"]["snapshot_obstacle"] or ""))
    assert f"because rank 0 has {obstacle}" in daemon.cli("status").stdout


@pytest.mark.slow
def test_blas_threads_and_tqdm_do_not(scripts):
    source = """
    from tqdm import tqdm
    a = np.random.default_rng(0).random((400, 400))
    before = a @ a
    assert len(os.listdir("/proc/self/task")) > 1
    for _ in tqdm(range(1)):
        snapshot()
        die_once()
    print((a @ a == before).all())
    """
    assert scripts.run(source, "-x", "OMP_NUM_THREADS=2") == "True\nTrue\n"


@pytest.mark.parametrize(
    ("by", "story"),
    [(signal.SIGSEGV, "crashed at the same place 3 times"), (signal.SIGKILL, "lost 8 times")],
)
def test_a_rank_that_keeps_dying_ends_the_run(scripts, by, story):
    scripts.run(
        f"snapshot()\nif rank: os.kill(os.getpid(), {by})\nworld.barrier()", status=128 + by
    )
    assert story in scripts.err and by.name in scripts.err
    assert by == signal.SIGKILL or 'it.py", line 3' in scripts.err


def test_a_lost_snapshot_means_starting_from_the_top(scripts):
    source = """
    note("top")
    snapshot()
    if first_time("stop"): print(flush=True); time.sleep(1000)
    """
    with scripts.start(source, n=1) as process:
        process.stdout.readline()
        family = psutil.Process(process.pid).children()
        for member in sorted(family, key=lambda it: it.name() != "meshd-snapshot"):
            member.kill()
        until(lambda: len(scripts.notes) == 2)
        errors = process.communicate()[1].decode()
    assert process.returncode == 0 and "since its snapshot is lost too" in errors


@pytest.mark.slow
@pytest.mark.parametrize(("program", "size"), [("halo.py", 15_000), ("master.py", 1000)])
def test_ordinary_programs_print_the_same_under_chaos(scripts, program, size):
    source = f"sys.argv.append('{size}')\n{(PROGRAMS / program).read_text()}"
    assert scripts.run(source, n=4) == scripts.run(source, "--chaos", 1, n=4) != ""
    assert scripts.status["recoveries"] > 1


@pytest.mark.parametrize(
    "call", ["world.Allreduce(MPI.IN_PLACE, x)", "world.sendrecv(x, 1 - rank)", "world.gather(x)"]
)
@pytest.mark.slow
def test_chaos_warns_of_a_redo_that_sends_something_else(scripts, call):
    source = f"""
    world.allreduce(rank)
    x = np.array([time.time()])
    {call}
    """
    scripts.run(source, "--chaos", 1)
    assert re.findall(r"warning: \S*/(it.py:\d+): after a recovery", scripts.err) == ["it.py:4"]


def test_chaos_compares_a_redo_from_a_snapshot_too(scripts):
    source = """
    for _ in range(300): world.allreduce(1)
    snapshot()
    world.allreduce(1)
    world.allreduce(os.getpid())
    die_once()
    world.barrier()
    """
    scripts.run(source, "--chaos", 1)
    assert re.findall(r"warning: \S*/(it.py:\d+): after a recovery", scripts.err) == ["it.py:5"]


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(20))
def test_many_kills_change_neither_a_scripts_output_nor_its_files(scripts, seed):
    source = """
    x = np.random.default_rng(rank).random(20_000)
    with open(f"log{rank}", "w") as log:
        for turn in range(3000):
            x = np.sin(world.sendrecv(x, (rank + 1) % size) + world.allreduce(x[turn]))
            if turn % 100 == 0:
                print(turn, x.sum().hex(), file=log, flush=True)
                if rank == 0: print(turn, x[0].hex())
    """

    def result(*options):
        printed = scripts.run(source, *options, n=3)
        return printed, [path.read_text() for path in sorted(scripts.folder.glob("log?"))]

    assert result() == result("--chaos", seed) and scripts.status["recoveries"]
