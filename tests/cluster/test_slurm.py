"""`run --slurm` and `exec --slurm`, under a real Slurm."""

import json
import os
import shlex
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from meshd import limits
from support.daemons import CHAIN, MESHD, cli, digests, kill, run_json, until
from support.slurm import Slurm, finish, needs_slurm

pytestmark = pytest.mark.slow


@pytest.fixture
def slurm():
    with Slurm() as slurm:
        slurm.start()
        yield slurm
        slurm.run("scancel", "--user=root")
        slurm.await_idle()
        assert not list(slurm.folder.glob(".meshd/slurm/*")), "its keys were left behind"


def task(slurm, number):
    """The process that srun started as that task."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            variables = process.environ()
            is_ours = variables.get("SLURM_CONF") == slurm.variables["SLURM_CONF"]
            is_its = is_ours and variables.get("SLURM_PROCID") == str(number)
            if is_its and process.parent().name() == "slurmstepd":
                return process
    return None


def result_of(process, status=0):
    done = finish(process)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def start_chain(slurm, folder):
    """Returns once it has saved a checkpoint."""
    words = "run", CHAIN, "--slurm", "--json", "--checkpoints", folder, "--checkpoint-every", 50
    process = slurm.srun("-N 3", *words)
    until(lambda: process.poll() is not None or len(list(folder.glob("*[0-9]*"))) > 1)
    return process


def goes_on_with_the_right_bits(folder, steps):
    resumed = cli("run", CHAIN, "-n", 3, "--steps", steps + 20, "--checkpoints", folder, "--json")
    assert f"step {steps:,}" in resumed.stderr
    assert digests(json.loads(resumed.stdout)) == digests(
        run_json(CHAIN, "-n", 3, "--steps", steps + 20)
    )


@needs_slurm
@pytest.mark.parametrize(
    ("shape", "flags", "hosts"),
    [
        ("-N 3", "-n 3 --chaos 1", "123"),
        ("-N 2 -n 4", "--unencrypted", "1122"),
        ("-N 1 -n 2", "-n 3", "111"),
    ],
)
def test_the_tasks_of_a_step_are_one_run(slurm, shape, flags, hosts):
    words = "train", "--steps", 2000
    status = result_of(slurm.srun(shape, "run", *words, *flags.split(), "--slurm", "--json"))
    assert [member["host"] for member in status["members"]] == [f"n{it}" for it in hosts]
    assert digests(status) == digests(run_json(*words, "-n", len(hosts)))
    assert status["recoveries"] or "--chaos" not in flags


@needs_slurm
def test_mistakes_are_said_once(slurm):
    for words, complaint in (
        ("run nothing --slurm", "nothing"),
        ("run train --slurm --stpes 3", "--stpes"),
        ("run train --slurm --out /dev/null/out", "/dev/null/out"),
        ("exec --slurm missing.py", "missing.py"),
    ):
        done = finish(slurm.srun("-N 3", *words.split()))
        ours = [line for line in done.stderr.splitlines() if line.startswith("meshd:")]
        assert done.returncode == 2 and len(ours) == 1 and complaint in ours[0], done.stderr
    nowhere = os.environ | {"MESHD_SLURM_DIR": "/proc/nowhere"}
    done = finish(slurm.srun("-N 3", "run", "train", "--slurm", env=nowhere))
    assert done.returncode == 2 and done.stderr.count("set $MESHD_SLURM_DIR") == 1
    done = finish(slurm.srun("-N 3", "run", "train", "--steps", 1))
    assert done.stderr.count("each is about to make a separate run. Add --slurm") == 1


@needs_slurm
@pytest.mark.parametrize("name", ["USR1", "TERM", "INT"])
def test_a_signal_to_every_process_gives_a_checkpoint(slurm, tmp_path, name):
    process = start_chain(slurm, tmp_path)
    slurm.signal_step(name)
    status = result_of(process, 128 + signal.Signals[f"SIG{name}"])
    assert (status["state"], status["recoveries"]) == ("stopped", 0)
    goes_on_with_the_right_bits(tmp_path, status["step"])


@needs_slurm
@pytest.mark.parametrize("number", [0, 2])
@pytest.mark.parametrize(("blow", "fate"), [("SIGKILL", "is gone"), ("SIGSTOP", "fallen silent")])
def test_a_lost_task_ends_the_step(slurm, tmp_path, number, blow, fate):
    process = start_chain(slurm, tmp_path)
    kill(task(slurm, number).pid, signal.Signals[blow])
    done = finish(process)
    assert done.returncode == (137 if blow == "SIGKILL" else 1)  # srun gives its tasks' highest
    assert "exit code 1" in done.stderr and f"task {number} of the job step" in done.stderr
    assert fate in done.stderr and "Traceback" not in done.stderr
    if number:
        goes_on_with_the_right_bits(tmp_path, json.loads(done.stdout)["committed_step"])


@needs_slurm
def test_a_requeued_job_goes_on_from_its_checkpoint(slurm, write_program, tmp_path):
    body = """
        async def step(self):
            self.v += await self.ctx.allreduce(self.ctx.step)
            if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
                (TMP / "running").touch()
                time.sleep(0.05)
    """
    program, saved = write_program(body), tmp_path / "saved"
    words = "run", program, "--steps", 3000, "--checkpoints", saved, "--slurm", "--json"
    line = shlex.join(map(str, ["srun", *MESHD, *words]))
    files = f"--output={tmp_path}/out", f"--error={tmp_path}/err"
    job = slurm.run("sbatch", "--parsable", "-N3", *files, "--wrap", line).stdout.strip()
    until((tmp_path / "running").exists)
    slurm.run("scontrol", "requeue", job)
    until(lambda: '"done"' in (tmp_path / "out").read_text(), 150)
    assert "resum" in (tmp_path / "err").read_text()
    status = json.loads((tmp_path / "out").read_text().splitlines()[-1])
    assert digests(status) == digests(run_json(program, "-n", 3, "--steps", 3000))


def start_script(slurm, scripts, source, shape="-N 3"):
    scripts.write(source)
    words = "exec", "--slurm", "--status", scripts.marks / "status", "it.py"
    return slurm.srun(shape, *words, cwd=scripts.folder, env=scripts.environment)


@needs_slurm
def test_a_script_spans_the_nodes_and_a_lost_rank_is_recovered(slurm, scripts):
    source = """
        total = world.allreduce(np.full(300_000, rank + 0.5))
        snapshot()
        print(rank, os.environ["SLURMD_NODENAME"], os.environ["LOCAL_RANK"], flush=True)
        die_once(rank=3)
        near = world.Split_type(MPI.COMM_TYPE_SHARED).allgather(rank)
        heard = world.sendrecv(total.sum(), (rank + 1) % size, source=(rank - 1) % size)
        print(rank, near, heard)
    """
    done = finish(start_script(slurm, scripts, source, "-N 2 -n 4"))
    assert sorted(done.stdout.splitlines()) == [
        "0 [0, 1] 2400000.0", "0 n1 0", "1 [0, 1] 2400000.0", "1 n1 1",
        "2 [2, 3] 2400000.0", "2 n2 0", "3 [2, 3] 2400000.0", "3 n2 1",
    ], done.stderr  # fmt: skip
    assert (done.returncode, scripts.status["recoveries"]) == (0, 1)
    assert finish(start_script(slurm, scripts, "sys.exit(7 * (rank == 2))")).returncode == 7
    done = finish(start_script(slurm, scripts, "world.recv(source=(rank + 1) % size)"))
    assert done.returncode == 1 and "deadlock" in done.stderr


@needs_slurm
@pytest.mark.parametrize("to_all", [True, False])
def test_a_script_gets_a_warning_once_and_decides_what_follows(slurm, scripts, to_all):
    source = """
        heard = []
        signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
        note("ready")
        while not world.allreduce(bool(heard), MPI.LAND): pass
        time.sleep(6)  # longer than an interrupted script may take outside Slurm
        print(len(heard))
    """
    process = start_script(slurm, scripts, source)
    until(lambda: len(scripts.notes) == 3)
    slurm.signal_step("TERM") if to_all else kill(task(slurm, 0).pid, signal.SIGTERM)
    done = finish(process)
    assert (done.returncode, done.stdout) == (0, "1\n1\n1\n"), done.stderr


@needs_slurm
def test_a_rank_that_dies_of_the_warning_is_not_recovered_and_the_others_may_save(slurm, scripts):
    source = """
        def save(number, frame):
            time.sleep(2)
            sys.exit(print("saved"))
        if rank == 0: signal.signal(signal.SIGUSR1, save)
        note("ready")
        time.sleep(100)
    """
    process = start_script(slurm, scripts, source)
    until(lambda: len(scripts.notes) == 3)
    slurm.signal_step("USR1")
    done = finish(process)
    assert (done.returncode, done.stdout) == (128 + signal.SIGUSR1, "saved\n"), done.stderr
    assert len(scripts.notes) == 3


@needs_slurm
def test_a_stranger_gets_no_answer(slurm, tmp_path):
    process = start_chain(slurm, tmp_path)
    (folder,) = slurm.folder.glob(".meshd/slurm/*")
    assert folder.stat().st_mode & 0o777 == 0o700
    port = json.loads((folder / "addresses.json").read_text())[0].rpartition(":")[2]
    stranger = f"""
import contextlib, socket
for words in (b"GET / HTTP/1.0\\r\\n\\r\\n", b"meshd line guess 0 1".ljust(128)):
    it = socket.create_connection(("127.0.0.1", {port}))
    with it, contextlib.suppress(ConnectionResetError):
        it.sendall(words)
        print(it.recv(100), end="")
"""
    done = slurm.run(sys.executable, "-c", stranger)
    assert done.returncode == 0 and not done.stdout.replace("b''", "")
    slurm.signal_step("TERM")
    assert result_of(process, 143)["recoveries"] == 0


@needs_slurm
def test_a_recovery_takes_back_what_several_nodes_did_to_one_file_and_one_folder(slurm, scripts):
    source = """
        snapshot()
        if rank == 0: os.mkdir("out")
        for turn in range(100):
            world.Barrier()
            with open("log", "a") as log: print(rank, turn, file=log)
            Path(f"out/{rank}-{turn}").touch(exist_ok=False)
            if turn in (40, 90): die_once(f"at{turn}", rank=1)
    """
    done = finish(start_script(slurm, scripts, source))
    assert (done.returncode, scripts.status["recoveries"]) == (0, 2), done.stderr
    expected = sorted(f"{rank} {turn}" for rank in range(3) for turn in range(100))
    assert sorted((scripts.folder / "log").read_text().splitlines()) == expected
    assert len(list(scripts.folder.glob("out/*"))) == 300


@needs_slurm
def test_much_input_a_reader_that_pauses_and_each_nodes_own_variables(slurm, scripts):
    scripts.write("""
        lines = world.bcast(None if rank else sum(1 for _ in sys.stdin))
        for _ in range(20_000): print(os.environ["OWN"], lines, "." * 100)
    """)
    task = "OWN=$SLURMD_NODENAME exec " + shlex.join([*MESHD, "exec", "--slurm", "it.py"])
    line = (
        f"seq 4000000 | srun -N3 sh -c {shlex.quote(task)} | (sleep 14; cut -c-10 | sort | uniq -c)"
    )
    done = slurm.run("sh", "-c", line, cwd=scripts.folder, env=scripts.environment)
    assert done.stdout.split() == [it for n in "123" for it in ("20000", f"n{n}", "4000000")]


@needs_slurm
def test_exports_of_one_name_from_two_nodes_are_refused(slurm, write_program, tmp_path):
    body = """
        async def step(self): pass
        async def export(self, folder):
            (folder / "alike").write_text("the same")
            with (folder / "all.csv").open("a") as file: print(self.ctx.rank, file=file)
    """
    words = "run", write_program(body), "--steps", 1, "--out", tmp_path / "out", "--slurm"
    done = finish(slurm.srun("-N 2", *words))
    assert done.returncode and "have both exported all.csv" in done.stderr


@needs_slurm
def test_a_task_that_is_lost_during_the_export_does_not_cost_the_results(
    slurm, write_program, tmp_path
):
    body = """
        async def step(self): pass
        async def export(self, folder):
            if self.ctx.rank == 2 and first_time("exporting"): time.sleep(100)
    """
    words = "run", write_program(body), "--steps", 1, "--out", tmp_path / "out", "--slurm"
    process = slurm.srun("-N 3", *words)
    until((tmp_path / "exporting").exists)
    kill(task(slurm, 2).pid)
    assert "is gone" in finish(process).stderr and (tmp_path / "out/state.npz").exists()


def test_the_cpus_and_memory_that_slurm_gave_are_limits(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "300")
    assert (limits.cores(), limits.memory_bytes()) == (1, 300 << 20)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "200")
    assert limits.memory_bytes() == 200 << 20


def test_the_flag_needs_srun():
    done = cli("run", "train", "--slurm")
    assert done.returncode == 2 and "--slurm is for commands that srun starts" in done.stderr
