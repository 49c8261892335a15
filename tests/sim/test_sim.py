import json
import signal
import subprocess

import psutil
import pytest

import meshd
from meshd.sim.plan import kinds_for
from meshd.testing import simulate
from support.daemons import CHAIN, GOSSIP, MESHD, cli, gone, run_json, until


@pytest.mark.parametrize("members", [1, 2, 3, 8])
@pytest.mark.slow
def test_train_has_no_finding_and_the_bits_of_a_real_run(members):
    report = simulate("train", members, steps=40, seeds=50)
    assert report.digest == run_json("train", "-n", members, "--steps", 40)["members"][0]["digest"]


@pytest.mark.slow
def test_a_hash_of_every_round_and_task_meets_every_kind_of_fault():
    report = simulate(CHAIN, 3, steps=40, seeds=100, config={"pause_every": 5})
    assert report.seeds == 100 and all(report.faults[kind] > 0 for kind in kinds_for(1))


@pytest.mark.parametrize("hosts", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_so_does_a_hash_of_every_message(hosts):
    report = simulate(GOSSIP, 3, steps=20, seeds=40, hosts=hosts)
    assert all(report.faults[kind] > 0 for kind in kinds_for(hosts))
    assert report.digest == run_json(GOSSIP, "-n", 3, "--steps", 20)["digest"]


@pytest.mark.slow
def test_a_cluster_meets_every_kind_of_fault():
    report = simulate(CHAIN, 4, steps=30, seeds=30, hosts=3)
    assert all(report.faults[kind] > 0 for kind in kinds_for(3))


@pytest.mark.parametrize("program", ["hello", "infer"])
def test_a_program_without_steps_is_sent_tasks(program):
    assert simulate(program, 2, steps=20, seeds=30).faults["kill"] > 0


@pytest.mark.parametrize("policy", ['"on_demand"', '"periodic"\nhz = 20\nsteps_per_task = 4'])
@pytest.mark.slow
def test_each_policy_is_seen_through(policy, write_program):
    step = "async def step(self): self.v += (await self.ctx.allreduce(np.ones(40_000, int)))[:4]"
    report = simulate(write_program(step, f"policy = {policy}"), 2, steps=12, seeds=20)
    assert report.faults["kill"] > 0


def test_simulate_raises_a_finding_or_a_refusal(write_program):
    folder = write_program("async def step(self): self.v += self.ctx.rank")
    with pytest.raises(
        AssertionError, match=r"(?s)diverge in step 0.*Replay: meshd sim .*--seed 0"
    ):
        simulate(folder, 2, seeds=1)
    with pytest.raises(meshd.InputError, match="no setting 'lr'"):
        simulate(folder, config={"lr": 0.1})
    with pytest.raises(meshd.InputError, match=r"^not today$"):
        simulate(write_program("def init(self): raise meshd.InputError('not today')"))


def test_one_seed_gives_one_trace(tmp_path):
    traces = []
    for name in "ab":
        flags = "--steps", 60, "--seed", 25, "--trace", tmp_path / name
        assert cli("sim", "train", "-n", 3, *flags).returncode == 0
        traces.append((tmp_path / name).read_bytes())
    assert traces[0] == traces[1]

    events = json.loads(traces[0])["traceEvents"]
    wanted = {"grant", "task", "commit", "step", "round", "wait", "send", "recovering"}
    assert wanted | {"fault: kill", "fault: daemon_kill"} <= {event["name"] for event in events}
    ends = {}  # a viewer drops spans of one thread that overlap without nesting
    for span in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        stack, end = ends.setdefault((span["pid"], span["tid"]), []), span["ts"] + span["dur"]
        while stack and stack[-1] <= span["ts"] + 1e-4:
            stack.pop()
        assert not stack or end <= stack[-1] + 1e-4, span
        stack.append(end)


@pytest.mark.slow
def test_a_step_of_256_members_takes_what_the_links_allow():
    flags = "--step-ms", 2, "--latency-us", 50, "--bandwidth-gbps", 1, "--faults", "none"
    done = cli("sim", "train", "-n", 256, "--steps", 3, "--seed", 0, *flags, "--json")
    slot_bits = 8 * (64 + 20)
    assert json.loads(done.stdout)["step_s"] == pytest.approx(
        2e-3 + 50e-6 + 255 * slot_bits / 1e9, rel=0.01
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-n", 257], "1 to 256 members"),
        (["--seed", 1, "--seeds", 2], "not both"),
        (["--faults", "kil"], "did you mean 'kill'"),
        (["--trace", "nowhere/t.json"], "cannot write nowhere/t.json"),
        (["--step-ms", "nan"], "not a number"),
        (["--steps", 10**7], "at most 2,000,000"),
    ],
)
def test_a_wrong_call_is_refused(flags, words):
    done = cli("sim", "train", *flags)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_fork_outlives_the_command(number):
    if len(psutil.Process().cpu_affinity()) < 2:
        pytest.skip("with one core there are no forks")
    with subprocess.Popen([*MESHD, "sim", "train", "--seeds", "1000000"]) as search:
        until(lambda: len(psutil.Process(search.pid).children(recursive=True)) > 2)
        forks = psutil.Process(search.pid).children(recursive=True)
        search.send_signal(number)
    until(lambda: all(gone(fork.pid) for fork in forks))


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_a_thousand_seeds_of_a_cluster():
    assert simulate(CHAIN, 4, steps=30, seeds=1000, hosts=3).faults["partition"] > 100


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("members", range(1, 9))
def test_ten_thousand_seeds_of_train(members):
    report = simulate("train", members, seeds=1250)
    assert report.seeds == 1250
    print(f"{members} members: {report.faults}")


@pytest.mark.parametrize(("program", "hosts"), [("collatz", 1), ("collatz", 3), ("filter", 1)])
@pytest.mark.slow
def test_jobs_and_pipes_come_through_their_faults(program, hosts):
    report = meshd.testing.simulate(
        program, 2, steps=30, seeds=30 if hosts == 1 else 6, hosts=hosts
    )
    assert report.faults["kill"]


@pytest.mark.slow
def test_a_step_program_that_consumes_and_pushes_does_too(write_program):
    body = """
        def init(self): self.ctx.push(b"init")
        async def step(self):
            self.v[0] += await self.ctx.allreduce(self.v[1] % 7 + self.ctx.rank)
            for to in [None, "a", "b"][: self.ctx.step % 4]: self.ctx.push(self.v, to)
        def consume(self, record):
            self.v[1] = (self.v[1] * 31 + record[0] + self.v[0]) % 10**9
            self.ctx.push(self.v[1], "a")
        def task(self, op, arg): self.v[1] += arg; self.ctx.push(self.v[:1])
    """
    folder = write_program(body, 'inbox = "8:8"\ninbox_type = "n"\nfeeds = ["a:n", "b:n"]')
    assert meshd.testing.simulate(folder, 3, steps=40, seeds=40).faults["daemon_kill"]


@pytest.mark.parametrize(
    ("body", "manifest", "words"),
    [
        ("def item(self, item): self.v += 1; return self.v", 'policy = "job"', "who ran the item"),
        ("def item(self, item): return np.random.rand()", 'policy = "job"', "unseeded randomness"),
        (
            "def consume(self, record): self.n = getattr(self, 'n', 0) + 1; self.v[0] = self.n",
            'inbox = "8:8"\ninbox_type = "n"',
            "self.n",
        ),
        ("async def step(self): self.ctx.push(np.float64(time.time()))", "", "the clock"),
    ],
)
@pytest.mark.slow
def test_mistakes_in_items_and_records_are_found(write_program, body, manifest, words):
    with pytest.raises(AssertionError, match=words):
        meshd.testing.simulate(write_program(body, manifest), 2, steps=30, seeds=12)


def test_an_upgrade_during_the_last_commit_of_a_consumer_is_no_finding():
    done = cli("sim", "filter", "-n", 3, "--steps", 30, "--seed", 764)
    assert done.returncode == 0 and "in the middle of a commit, a client upgrades" in done.stderr


def test_across_hosts_a_slot_goes_to_each_host_once():
    flags = "--hosts", 3, "--step-ms", 1, "--bandwidth-gbps", 1, "--faults", "none", "--json"
    report = json.loads(cli("sim", "train", "-n", 6, "--steps", 20, "--seed", 0, *flags).stdout)
    frames_bytes = (24 + 20) + (24 + 64)  # the payload and the stamp, each with its header
    assert (report["rounds_per_step"], report["bytes_per_step"]) == (1, 6 * 2 * frames_bytes)


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("program", "hosts"), [(GOSSIP, 1), (GOSSIP, 3), ("collatz", 1), ("collatz", 3), ("filter", 1)]
)
def test_a_thousand_seeds_of_each_other_kind_of_program(program, hosts):
    assert simulate(program, 3, steps=30, seeds=1000 // hosts, hosts=hosts).faults["kill"] > 50
