"""Pipes and subscriptions on a real daemon."""

import random
import struct
import threading
from itertools import pairwise

import pytest
import trio

import meshd
from support.daemons import kill, pids, until

INBOX = 'inbox = "16:8"\ninbox_type = "n"\n'
FEEDS_SINK, FEEDS_MIDDLE = 'feeds = ["sink:n"]\n', 'feeds = ["middle:n"]\n'
COUNTS = "async def step(self): self.ctx.push(np.int64(self.ctx.step))\n"
DOUBLES = "def consume(self, record): self.ctx.push(2 * np.frombuffer(record, np.int64))\n"
# v[0] counts the records, and v[1] depends on each of them and on their order.
FOLDS = """
def consume(self, record):
    self.v[0] += 1
    self.v[1] = (int(self.v[1]) * 31 + int.from_bytes(record, "little")) % 2**50
"""


def folded(numbers):
    total = 0
    for number in (numbers := list(numbers)):
        total = (total * 31 + number) % 2**50
    return [len(numbers), total]


def numbers(records):
    return [(number, *struct.unpack("q", record)) for number, record in records]


def sink_after(client, count):
    until(lambda: client.get("sink", "v")["values"][0] >= count)
    return client.get("sink", "v")["values"][:2].tolist()


@pytest.fixture
def load(client, write_program):
    def load(name, body, manifest="", **options):
        return client.load(write_program(body, manifest), name=name, **options)

    return load


def test_the_shipped_pipeline_switches_twice_a_day(client):
    for name in ("sensor", "controller", "filter"):
        client.load(name)
    assert client.wait("sensor")["step"] == 10_080
    until(lambda: client.status("controller")["pipes"]["consumed"] == 10_080)
    records = client.follow("controller")
    said = [next(records)[1].decode() for _ in range(15)]
    assert [text.rpartition(" ")[2] for text in said] == ["on", "off"] * 7 + ["on"]
    assert client.status("controller")["pipes"]["pushed"] == 15


@pytest.mark.parametrize("steps_too", ["", "async def step(self): await self.ctx.barrier()"])
def test_every_member_consumes_each_record_in_order(client, load, steps_too):
    load("source", COUNTS, FEEDS_SINK, n=2, steps=500)
    load("sink", FOLDS + steps_too, INBOX, n=2)
    assert sink_after(client, 500) == folded(range(500))
    assert client.get("sink", "v", rank=1)["values"][:2].tolist() == folded(range(500))


def test_a_producer_waits_for_its_consumer_and_status_says_so(daemon, client, load):
    assert load("source", COUNTS, FEEDS_SINK)["pipes"]["waits_for"] == {"sink": "it is not loaded"}
    assert client.task("source", 9)["step"] == 0
    load("sink", FOLDS, INBOX)
    client.stop("sink")
    consumed = client.status("sink")["pipes"]["consumed"]
    status = daemon.status_when("source", lambda it: it["committed_step"] == consumed + 16)
    assert status["step"] == consumed + 16 and client.status("sink")["pipes"]["in_inbox"] == 16
    assert "waiting for sink: its inbox is full" in daemon.cli("status", "source").stdout
    assert client.task("source", 9)["step"] == client.stop("source")["step"] == consumed + 16
    client.unload("source")
    client.start("sink")
    assert sink_after(client, consumed + 16) == folded(range(consumed + 16))


def test_records_go_to_one_consumer_or_to_all(client, load):
    body = """
        async def step(self):
            self.ctx.push(np.int64(self.ctx.step), to=[None, "sink", "other"][self.ctx.step % 3])
    """
    load("source", body, 'feeds = ["sink:n", "other:n"]', steps=90)
    load("sink", FOLDS, INBOX)
    load("other", FOLDS, INBOX)
    assert numbers(client.follow("source")) == [(k + 1, k) for k in range(90)]
    assert sink_after(client, 60) == folded(k for k in range(90) if k % 3 != 2)


def test_two_producers_each_keep_their_order(client, load):
    checks = """
        def consume(self, record):
            sign, step = divmod(int.from_bytes(record, "little"), 1000)
            assert self.v[1 + sign] == step
            self.v[[0, 1 + sign]] += 1
    """
    load("sink", checks, INBOX)
    load("a", COUNTS, FEEDS_SINK, steps=300)
    load("b", COUNTS.replace("ctx.step", "ctx.step + 1000"), FEEDS_SINK, steps=300)
    assert sink_after(client, 600) == [600, 300]


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.slow
def test_each_record_is_consumed_once_through_kills(serve, write_program, durable):
    flags, chance, total = ("--state", "state") * durable, random.Random(1), 4000
    daemon = serve(*flags)
    slowly = COUNTS.replace("self.ctx.push", "time.sleep(0.0003); self.ctx.push")
    daemon.client.load(write_program(FOLDS, INBOX), name="sink", n=2)
    daemon.client.load(write_program(DOUBLES, INBOX + FEEDS_SINK), name="middle")
    daemon.client.load(write_program(slowly, FEEDS_MIDDLE), name="source", n=2, steps=total)
    for blow in range(1, 16):
        daemon.status_when(
            "sink",
            lambda it: (it["pipes"] or {}).get("consumed", 0) >= blow * total // 20,  # noqa: B023
        )
        if durable and blow % 3 == 0:
            daemon.kill()
            daemon = serve(*flags)
        else:
            victim = daemon.client.status(chance.choice(["source", "middle", "sink"]))
            kill(chance.choice(pids(victim)))
    assert sink_after(daemon.client, total) == folded(range(0, 2 * total, 2))
    assert numbers(daemon.client.follow("source", total - 1024))[0] == (total - 1023, total - 1024)
    assert daemon.client.status("middle")["pipes"]["pushed"] == total


def test_a_record_that_a_recovery_changes_fails_its_producer(daemon, client, load):
    body = """
        async def step(self):
            self.ctx.push(np.int64(os.getpid() * (self.ctx.step == 5)))
            while self.ctx.step == 5 and not (TMP / "go").exists(): time.sleep(0.01)
            time.sleep(0.002)
    """
    status = load("source", body)
    daemon.status_when("source", lambda it: it["pipes"] and it["pipes"]["pushed"] == 6)
    kill(first := pids(status)[0])
    assert "it pushed another record 6 than the first time" in client.wait("source")["error"]
    records = client.follow("source", 5)
    assert numbers([next(records)]) == [(6, first)]
    with pytest.raises(meshd.Error, match="source has failed"):
        next(records)


def test_a_task_that_is_rolled_back_pushes_nothing(client, load):
    body = """
        async def step(self): pass
        def task(self, op, arg):
            self.ctx.push(np.int64(arg))
            if op == 4 and self.ctx.rank: time.sleep(0.05); raise ValueError
    """
    load("source", body, 'policy = "on_demand"', n=2, steps=1)
    with pytest.raises(meshd.Error, match="rolled back"):
        client.task("source", 4, 40)
    client.task("source", 3, 30)
    client.advance("source", 1)
    assert numbers(client.follow("source")) == [(1, 30)]


def test_a_program_without_steps_may_push_what_it_cannot_repeat(serve, write_program):
    body = "def task(self, op, arg): self.ctx.push(np.int64(os.getpid()))"
    daemon = serve("--state", "state")
    (first,) = pids(daemon.client.load(write_program(body, FEEDS_SINK), name="source"))
    daemon.client.task("source", 0)
    daemon.kill()
    client = serve("--state", "state").client
    client.task("source", 0)
    client.load(write_program(FOLDS, INBOX), name="sink")
    assert sink_after(client, 2) == folded([first, *pids(client.status("source"))])


def test_beats_of_a_consumer_without_steps_are_recovered_too(daemon, client, load):
    body = FOLDS + "def task(self, op, arg): self.v[2] += 1; self.ctx.push(self.v[2])"
    status = load("sink", body, f'{INBOX}policy = "periodic"\nhz = 500')
    records = client.follow("sink")
    seen = [next(records) for _ in range(50)]
    kill(pids(status)[0])
    daemon.status_when("sink", lambda it: it["recoveries"])
    assert numbers(seen + [next(records) for _ in range(250)]) == [(k, k) for k in range(1, 301)]


@pytest.mark.parametrize("durable", [False, True])
def test_upgrades_and_resets_lose_nothing(serve, write_program, durable):
    daemon = serve(*("--state", "state") * durable)
    client, middle = daemon.client, write_program(DOUBLES, INBOX + FEEDS_SINK)
    client.load(write_program(FOLDS, INBOX), name="sink")
    client.load(middle, name="middle")
    client.load(write_program(COUNTS, FEEDS_MIDDLE), name="source")
    for change, name in [
        ("upgrade", "source"), ("upgrade", "middle"), ("reset", "middle"), ("upgrade", "sink"),
        ("rollback", "middle"),
    ]:  # fmt: skip
        sink_after(client, client.get("sink", "v")["values"][0] + 1)
        getattr(client, change)(name)
    before = client.stop("source")["step"]
    client.reset("source")
    client.start("source")
    until(lambda: client.status("source")["step"] > 5)
    after = client.stop("source")["step"]
    if durable:
        daemon.kill()
        client = serve("--state", "state").client
    assert sink_after(client, before + after) == folded(
        2 * k for k in [*range(before), *range(after)]
    )
    assert numbers([next(client.follow("source", before))]) == [(before + 1, 0)]


def test_mended_code_takes_over_at_the_record_that_failed(client, load, write_program):
    picky = "def consume(self, record):\n    assert record[0] != 70\n    self.ctx.push(record)"
    load("sink", FOLDS, INBOX)
    load("middle", picky, INBOX + FEEDS_SINK)
    load("source", COUNTS, FEEDS_MIDDLE, steps=200)
    assert "AssertionError" in client.wait("middle")["error"]
    done = client.status("middle")["pipes"]["consumed"]
    assert client.upgrade("middle", write_program(DOUBLES, INBOX + FEEDS_SINK))["view"] == "kept"
    assert sink_after(client, 200) == folded([*range(done), *range(2 * done, 400, 2)])


def test_a_new_consumer_of_the_same_name_gets_the_rest(daemon, client, load):
    load("source", COUNTS, FEEDS_SINK + 'policy = "on_demand"')
    load("sink", FOLDS, INBOX)
    client.advance("source", 40)
    sink_after(client, 40)
    client.unload("sink")
    load("sink", FOLDS, INBOX)
    client.advance("source", 3)
    client.unload("source")
    load("source", COUNTS, FEEDS_SINK, steps=2)
    assert sink_after(client, 5) == folded([40, 41, 42, 0, 1])


@pytest.mark.parametrize("producer_first", [False, True])
@pytest.mark.parametrize(
    ("producer", "consumer", "words"),
    [
        ('feeds = ["sink:m"]', INBOX, "type mismatch: source feeds sink with 'm'"),
        ('feeds = ["sink:n:4"]', INBOX, "size mismatch: .* 4 bytes, and its inbox takes 8"),
        (FEEDS_SINK + INBOX.replace(":8", ":4"), INBOX, "size mismatch: a record of type 'n'"),
        (FEEDS_SINK, "", "has no `inbox`"),
    ],
)
def test_a_mismatch_is_refused_at_load(client, load, producer, consumer, words, producer_first):
    first, second = [("sink", FOLDS, consumer), ("source", FOLDS, producer)][
        :: 1 - 2 * producer_first
    ]
    load(*first)
    with pytest.raises(meshd.InputError, match=words):
        load(*second)
    assert len(client.status()["groups"]) == 1


def test_a_record_of_the_wrong_size_is_named(client, load, write_program):
    load("early", "def init(self): self.ctx.push(b'abc')", FEEDS_SINK)
    with pytest.raises(meshd.InputError, match="early has pushed a record of 3 bytes"):
        load("sink", FOLDS, INBOX)
    client.unload("early")
    load("sink", FOLDS, INBOX)
    load("source", COUNTS.replace("int64", "int32"), FEEDS_SINK)
    assert "4 bytes, where the inbox of sink takes 8" in client.wait("source")["error"]
    with pytest.raises(meshd.InputError, match="type mismatch"):
        client.upgrade("sink", write_program(FOLDS, INBOX.replace('"n"', '"m"')))


def test_a_cycle_of_full_inboxes_is_a_deadlock(client, load):
    twice = "def consume(self, record): self.ctx.push(record); self.ctx.push(record)\n"
    load("sink", twice, INBOX + FEEDS_MIDDLE)
    load("middle", f"{twice}def init(self): self.ctx.push(bytes(8))", INBOX + FEEDS_SINK)
    for name in ("sink", "middle"):
        error = client.wait(name)["error"]
        assert error.startswith("deadlock") and "sink waits" in error.replace(", which", "")


def test_a_loop_of_a_plant_and_its_controller_is_none(client, load):
    load("sink", FOLDS + COUNTS, INBOX + FEEDS_MIDDLE, steps=10**9)
    load("middle", f"{DOUBLES}", INBOX + FEEDS_SINK)
    count, total = sink_after(client, 2000)
    assert [count, total] == folded(range(0, 2 * count, 2))


def test_a_follower_that_falls_behind_gets_an_error_and_holds_up_nobody(client, load):
    load("source", COUNTS, 'policy = "on_demand"')
    client.advance("source", 1)
    idle = client.follow("source")
    assert numbers([next(idle)]) == [(1, 0)]
    client.advance("source", 150_000)
    with pytest.raises(meshd.Error, match="record 2 of source is no longer kept"):
        next(idle)
    assert numbers([next(client.follow("source", 148_000))]) == [(148_001, 148_000)]


async def test_the_trio_client_follows_and_watches(daemon, write_program):
    async with meshd.AsyncClient(daemon.socket) as client:
        body = "async def step(self): self.ctx.push(b''); self.ctx.metric('m', self.ctx.step)"
        await client.load(write_program(body, 'policy = "on_demand"'), steps=3)
        records, statuses = client.follow("it"), client.watch("it")
        assert (await anext(statuses))["metrics"] == {}
        with trio.move_on_after(0.05):
            await anext(records)
        await client.advance("it", 3)
        assert [pair async for pair in records] == [(1, b""), (2, b""), (3, b"")]
        assert (await anext(statuses))["metrics"] == {"m": 2}
        await client.unload("it")
        assert [status["state"] async for status in statuses] == ["unloaded"]


def test_a_watcher_hears_of_states_and_faults_of_all_groups(daemon, client):
    heard, statuses = [], client.watch()

    def listen():
        for status in statuses:
            heard.append((status["name"], status["state"], bool(status.get("last_fault"))))
            if status["state"] == "unloaded":
                return

    listener = threading.Thread(target=listen)
    listener.start()
    status = client.load("hello")
    until(lambda: ("hello", "running", False) in heard)
    kill(pids(status)[0])
    until(lambda: ("hello", "running", True) in heard)
    client.stop("hello")
    until(lambda: ("hello", "stopped", True) in heard)
    client.unload("hello")
    listener.join()
    assert all(a != b for a, b in pairwise(heard))
