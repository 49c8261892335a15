import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import meshd
from support.daemons import kill, pids, until


def counting(column):
    return f"""
        def init(self): self.v[3] += 1
        async def step(self): self.v[{column}] += await self.ctx.allreduce(self.ctx.config["by"])
    """


BY = "[config]\nby = 1"


def v(client, rank=0):
    return client.get("it", "v", rank)["values"].tolist()


def test_an_upgrade_keeps_the_view_and_switches_all_members_at_one_step(serve, write_program):
    daemon = serve("--state", "state")
    client = daemon.client
    client.load(write_program(counting(0), BY), n=2, set={"by": 5})
    daemon.status_when("it", lambda status: status["step"] > 10)
    upgraded = client.upgrade("it", write_program(counting(1), BY))
    assert (upgraded["view"], upgraded["state"]) == ("kept", "running")

    daemon.kill()
    daemon = serve("--state", "state")
    client = daemon.client
    daemon.status_when("it", lambda status: status["step"] > upgraded["step"] + 10)
    step = client.stop("it")["step"]
    old, new, _, inits = v(client, 1)
    assert old > 0 < new and (old + new, inits) == (10 * step, 1)

    assert client.rollback("it")["state"] == "stopped"
    client.start("it")
    daemon.status_when("it", lambda status: status["step"] > step)
    assert v(client)[1] == new
    client.unload("it")
    assert [path.name for path in daemon.socket.parent.glob("state.d/*/*")] == []


@pytest.mark.parametrize(
    ("body", "manifest"),
    [
        (counting(0), f"view_abi = 2\n{BY}"),
        ("def __init__(s, c): c.array('v', 5, int)\nasync def step(s): pass", ""),
        ("pass", ""),
    ],
)
def test_an_incompatible_view_starts_afresh(client, write_program, body, manifest):
    client.load(write_program(counting(0), f"policy = 'on_demand'\n{BY}"))
    client.advance("it", 5)
    client.stop("it")
    status = client.upgrade("it", write_program(body, manifest))
    assert (status["view"], status["step"], v(client)[0]) == ("reset", 0, 0)


def test_a_refused_upgrade_leaves_the_old_image_running(daemon, client, write_program):
    folder = write_program(counting(0), BY)
    before = client.load(folder, n=2)
    with pytest.raises(meshd.InputError, match="no upgrade to roll back"):
        client.rollback("it")
    (folder / "program.py").write_text("def broken(")
    with pytest.raises(meshd.InputError, match="SyntaxError"):
        client.upgrade("it")
    after = client.status("it")
    assert (after["state"], pids(after)) == ("running", pids(before))
    kill(pids(after)[0])  # its successor must run the image, not the edited folder
    daemon.status_when("it", lambda s: s["recoveries"] and s["step"] > after["step"] + 5000)


def test_a_program_without_steps_keeps_its_view_and_counters(client, write_program):
    body = "def task(self, op, arg): self.v += {0}; self.ctx.count('n'); return self.v[0]"
    client.load(write_program(body.format(1), "nodes = 2\ncounters = ['n']"))
    assert client.task("it", 0)["result"] == 1
    client.upgrade("it", write_program(body.format(10), "nodes = 2\ncounters = ['n']"))
    assert client.task("it", 0)["result"] == 11
    assert client.rollback("it")["view"] == "kept"
    assert client.task("it", 0)["result"] == 12
    counters = client.reset("it")["members"][0]["counters"]
    assert (counters["n"], counters["inits"], v(client)) == (3, 2, [0] * 4)


def test_reset_revives_a_hung_group_and_a_wait_follows_it(daemon, client, write_program):
    body = """
        async def step(self):
            if first_time("hung"): time.sleep(1000)
            self.v += 1
    """
    client.load(write_program(body), steps=20)
    until((daemon.socket.parent / "hung").exists)
    with ThreadPoolExecutor() as pool, meshd.Client(daemon.socket) as other:
        waiting = pool.submit(other.wait, "it")
        client.reset("it")
        assert waiting.result()["state"] == "done"
    assert v(client) == [20] * 4


def test_requests_and_input_enter_at_a_hold_and_are_replayed(serve, write_program):
    body = """
        async def step(self): self.v[0] += sum(self.ctx.take_input(2))
        def request(self, body):
            self.v[1] += len(body)
            return body.upper()
    """
    daemon = serve("--state", "state")
    client = daemon.client
    client.load(write_program(body, "policy = 'on_demand'\ninput = 4"), n=2)
    assert client.input("it", b"\1\2\3") == {"bytes": 3, "step": 0}
    with pytest.raises(meshd.InputError, match="room for 1 bytes, not 2"):
        client.input("it", b"\7\7")
    client.advance("it", 1)
    client.input("it", b"\4\5\6")
    big = b"x" * 2**20
    assert client.req("it", big) == {"response": big.upper(), "step": 1}
    with pytest.raises(meshd.InputError, match="the limit is"):
        client.req("it", big + b"x")
    daemon.kill()
    client = serve("--state", "state").client
    client.advance("it", 5)
    assert v(client, 1)[:2] == [21, 2**20]


WRITER = """
    def __init__(self, ctx): self.ctx, self.v = ctx, ctx.array("v", 2**17, int)
    {}:
        for part in np.split(self.v, 64): part += 1
"""
READER = """
    {}:
        if (other := self.ctx.read("writer")) is not None:
            assert not other["v"].flags.writeable
            self.v[0] += other["v"].min() != other["v"].max()
            self.v[1] += other["v"][0] != self.v[2]
            self.v[2] = other["v"][0]
"""
METHODS = ["async def step(self)", "def task(self, op, arg)"]


@pytest.mark.parametrize("writes", METHODS)
@pytest.mark.parametrize("reads", METHODS)
@pytest.mark.slow
def test_a_read_is_never_torn(daemon, client, write_program, writes, reads):
    client.load(write_program(WRITER.format(writes), "policy = 'continuous'"), name="writer")
    size = 2 if "step" in reads else 1  # members that read differently would diverge
    client.load(
        write_program(READER.format(reads), "policy = 'continuous'\nreads = ['writer']"), n=size
    )
    until(lambda: v(client)[1] >= 3)
    kill(pids(client.status("it"))[0], signal.SIGKILL)
    until(lambda: v(client)[1] >= 6)
    assert v(client)[0] == 0 and "Traceback" not in daemon.log


def test_upgrading_a_failed_group_keeps_what_was_acknowledged(client, write_program):
    body = """
        def __init__(self, ctx):
            self.ctx, self.v = ctx, ctx.array("v", 4, int)
            ctx.array("ballast", 2**22, int)  # so that commits are rare
        async def step(self): self.v[0] += 1 // ({} - self.ctx.step != 0)
        def task(self, op, arg): self.v[1] = arg
    """
    client.load(write_program(body.format(5), "policy = 'on_demand'"))
    client.advance("it", 5)
    client.task("it", 3, 9)
    with pytest.raises(meshd.Error, match="ZeroDivisionError"):
        client.advance("it", 1)
    client.upgrade("it", write_program(body.format(-1), "policy = 'on_demand'"))
    assert v(client) == [5, 9, 0, 0]


def test_a_reader_is_given_its_views_before_it_steps_after_a_reset(client, write_program):
    client.load("hello")
    body = "async def step(self): self.v += self.ctx.read('hello') is None"
    client.load(write_program(body, "reads = ['hello']"), steps=50)
    client.reset("it")
    client.wait("it")
    assert v(client) == [0] * 4


def test_reset_overtakes_an_upgrade_that_waits_for_a_hung_group(serve, write_program):
    daemon = serve("--control", "127.0.0.1:0")
    client = daemon.client
    client.load(write_program("async def step(self): first_time('hung') and time.sleep(1000)"))
    until((daemon.socket.parent / "hung").exists)
    with ThreadPoolExecutor() as pool, meshd.Client(daemon.socket) as other:
        upgrading = pool.submit(other.upgrade, "it")

        def is_being_held():
            with socket.create_connection(("127.0.0.1", daemon.port("text port"))) as port:
                port.sendall(b"programs\n")
                return b" stopping " in port.recv(4096)

        until(is_being_held)
        assert client.reset("it")["state"] == "running"
        with pytest.raises(meshd.Error, match="was reset"):
            upgrading.result()


def test_a_reader_that_cannot_be_supplied_says_so_and_can_be_stopped(daemon, client, write_program):
    reader = write_program("async def step(self): time.sleep(0.001)", "reads = ['large']")
    client.load(reader)
    client.load(write_program("pass", "view_bytes = 0x2000000"), name="large")
    until(lambda: "going on with old readings: large's view is over" in daemon.log)
    assert client.stop("it")["state"] == "stopped"
    with pytest.raises(meshd.InputError, match="large's view is over"):
        client.load(reader, name="second")
    assert [group["name"] for group in client.status()["groups"]] == ["it", "large"]


def test_a_client_whose_group_is_reset_hears_that(daemon, client, write_program):
    client.load(write_program(counting(0), f"policy = 'on_demand'\n{BY}"))
    with ThreadPoolExecutor() as pool, meshd.Client(daemon.socket) as other:
        advancing = pool.submit(other.advance, "it", 10**12)
        daemon.status_when("it", lambda status: status["step"])
        client.reset("it")
        with pytest.raises(meshd.InputError, match="it was reset, upgraded or resized"):
            advancing.result()


def test_an_upgrade_gives_back_the_memory_that_carried_the_view(serve, write_program):
    client, size = serve("--memory-mb", 32).client, "view_bytes = 0x900000"
    client.load(write_program("pass", size))
    assert client.upgrade("it")["view"] == "kept"
    for name in ("second", "third"):
        assert client.load(write_program("pass", size), name=name)["state"] == "running"
