"""Split arrays, the group's digest, and resizing."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshd
from meshd import native
from meshd.mailbox.view import block_of
from support.daemons import CHAIN, kill, pids, run_json

TABLE = """
def __init__(self, ctx):
    self.ctx = ctx
    self.first = ctx.array("first", 3, np.int64)
    self.table = ctx.array("table", (5, 3), np.int16, split=True)
    self.between = ctx.array("between", 9, np.int64)
    self.bytes = ctx.array("bytes", 1001, np.uint8, split=True)

async def step(self):
    self.first += 1
    self.between += 2
    self.table += np.arange(15, dtype=np.int16).reshape(5, 3)[self.ctx.rows(5)]
    self.bytes += np.arange(1001).astype(np.uint8)[self.ctx.rows(1001)]

def task(self, op, arg):
    self.first[0] += arg
"""
MANIFEST = 'resizable = true\npolicy = "on_demand"'


def arrays_after(steps):
    return {
        "first": np.full(3, steps),
        "table": np.arange(15, dtype=np.int16).reshape(5, 3) * np.int16(steps),
        "between": np.full(9, 2 * steps),
        "bytes": (np.arange(1001) * steps).astype(np.uint8),
    }


def assert_holds(get, steps):
    for name, expected in arrays_after(steps).items():
        np.testing.assert_array_equal(get(name), expected, strict=True)


def getter(client, rank=0):
    return lambda name: client.get("it", name, rank)["values"]


@given(st.integers(0, 200), st.integers(1, 64))
def test_blocks_are_those_of_array_split(length, size):
    blocks = [list(range(length)[block_of(length, size, rank)]) for rank in range(size)]
    assert blocks == [part.tolist() for part in np.array_split(np.arange(length), size)]


@given(st.integers(1, 20), st.integers(2, 9), st.randoms())
def test_the_sum_of_rows_ignores_the_split_and_nothing_else(row_bytes, rows, draw):
    def total(data, size):
        blocks = (block_of(rows, size, rank) for rank in range(size))
        sums = (
            native.sum_of_rows(
                data[it.start * row_bytes : it.stop * row_bytes], row_bytes, it.start
            )
            for it in blocks
        )
        return tuple(sum(column) % 2**64 for column in zip(*sums, strict=True))

    data = bytes(draw.sample(range(256), rows * row_bytes))
    assert len({total(data, size) for size in range(1, 12)}) == 1
    changed = [data[row_bytes:] + data[:row_bytes]]
    changed += (data[:at] + bytes([data[at] ^ 128]) + data[at + 1 :] for at in range(len(data)))
    assert len({total(it, 2) for it in [data, *changed]}) == 1 + len(changed)


def test_get_exports_and_checkpoints_show_it_whole_at_every_size(serve, write_program, tmp_path):
    client, folder, seen = serve("--state", "state").client, write_program(TABLE, MANIFEST), set()
    for size in (1, 3, 7):
        client.load(folder, n=size)
        client.advance("it", 4)
        status = client.stop("it")
        seen.add(status["digest"])
        assert_holds(getter(client, size - 1), 4)
        client.export("it", tmp_path / "out")
        for file in (tmp_path / "out/state.npz", *tmp_path.glob("state.d/*/*/step-*4.npz")):
            with np.load(file) as arrays:
                assert_holds(arrays.get, 4)
        assert len({member["digest"] for member in status["members"]}) == 1
        client.unload("it")
    assert len(seen) == 1


def test_the_groups_digest_covers_split_and_local_arrays(client, write_program):
    def digest(kind, value):
        body = f"""
            def __init__(self, ctx):
                self.ctx, self.a = ctx, ctx.array("a", 2, np.int64, {kind}=True)
            async def step(self):
                self.a[-1] = {value} * self.ctx.rank
        """
        client.load(write_program(body), n=2, steps=1)
        status = client.wait("it")
        client.unload("it")
        return status["digest"]

    assert len({digest(kind, value) for kind in ("split", "local") for value in (1, 2)}) == 4
    client.load("train", n=2, steps=5)
    status = client.wait("train")
    assert status["digest"] == status["members"][0]["digest"]


def test_a_resize_keeps_everything_and_outlasts_the_daemon(serve, write_program):
    daemon = serve("--state", "state")
    daemon.client.load(write_program(TABLE, MANIFEST), n=2)
    for steps, size in enumerate((7, 3, 3, 1, 4), 1):
        before = daemon.client.advance("it", 1)
        after = daemon.client.resize("it", size)
        assert (len(after["members"]), after["digest"]) == (size, before["digest"])
        assert_holds(getter(daemon.client), steps)
    daemon.kill()
    client = serve("--state", "state").client
    kill(pids(client.advance("it", 1))[3])
    assert len(client.advance("it", 1)["members"]) == 4
    assert_holds(getter(client), 7)


def test_a_rollback_keeps_the_present_size_and_a_stopped_group_stays_stopped(client, write_program):
    client.load(write_program(TABLE, MANIFEST), n=2)
    client.advance("it", 2)
    client.upgrade("it")
    client.stop("it")
    assert client.resize("it", 3)["state"] == "stopped"
    status = client.rollback("it")
    assert (status["view"], len(status["members"])) == ("kept", 3)
    assert_holds(getter(client), 2)


def test_a_resize_that_cannot_be_done_leaves_the_group_as_it_was(client, write_program):
    body = """
        def __init__(self, ctx):
            self.v = ctx.array("v", ctx.size, np.int64)
        async def step(self):
            self.v += 1
    """
    client.load(write_program(body, MANIFEST), n=2)
    client.load(CHAIN, steps=1)
    client.advance("it", 1)
    for name, size, shown in (
        ("it", 3, "the view cannot be kept: array 'v'"),
        ("it", 0, "1 to 64 members, not 0"),
        ("chain", 2, "lacks `resizable = true`"),
    ):
        with pytest.raises(meshd.InputError, match=shown):
            client.resize(name, size)
    client.advance("it", 1)
    assert client.get("it", "v")["values"].tolist() == [2, 2]


def test_another_group_reads_it_whole(client, write_program):
    client.load(write_program(TABLE, MANIFEST), n=3)
    client.advance("it", 2)
    body = "def request(self, body): return self.ctx.read('it')[body.decode()].tobytes()"
    client.load(write_program(body, 'reads = ["it"]'), name="reader")
    for name, expected in arrays_after(2).items():
        assert client.req("reader", name)["response"] == expected.tobytes()


@pytest.mark.parametrize(
    ("declaration", "shown"),
    [
        ("ctx.array('a', 4 + ctx.rank, 'f', split=True)", "the same split arrays"),
        ("ctx.array('a', (), 'f', split=True)", "needs an axis"),
        ("ctx.array('a', 4, 'f', split=True, local=True)", "takes no `local`"),
        ("ctx.array('a', 4, 'f', split=True), ctx.array('b', 1, 'f', at=4096)", "declare it first"),
    ],
)
def test_a_wrong_declaration_is_named(client, write_program, declaration, shown):
    body = f"def __init__(self, ctx): {declaration}\nasync def step(self): pass"
    with pytest.raises(meshd.Error, match=shown):
        client.load(write_program(body), n=2)


def test_a_checkpoint_of_version_3_still_opens(tmp_path):
    """Of three members, at step 4. Users have files like it, so never write it anew."""
    shutil.copytree(Path(__file__).parent / "released/v3", tmp_path, dirs_exist_ok=True)
    flags = "--steps", 6, "--checkpoints", tmp_path / "checkpoints", "--out", tmp_path / "out"
    status = run_json(tmp_path / "table", "-n", 2, *flags)
    assert status["members"][0]["counters"]["inits"] == 1
    assert status["digest"] == "d71cf5c01e2e920e069d31a6d597d0c5"
    with np.load(tmp_path / "out/state.npz") as arrays:
        assert_holds(arrays.get, 6)
