import csv

import numpy as np
import pytest

import meshd
from meshd.native import MAX_EVEN_POINTS
from meshd.testing import launch
from support.daemons import run_json


def test_warp_sum_adds_halves_not_neighbours():
    lanes = np.zeros(32, np.float32)
    lanes[[0, 1, 16]] = 1e8, 1, -1e8
    assert (meshd.warp_sum(lanes), lanes.cumsum()[-1]) == (1, 0)
    with pytest.raises(ValueError, match="32 lanes"):
        meshd.warp_sum(np.zeros(31))


@pytest.mark.parametrize(("manifest", "kept"), [("", 1), ("abi = 6", 0), ("float = 'ftz'", 0)])
def test_subnormals_are_flushed_only_when_the_manifest_says(write_program, manifest, kept):
    body = "def task(self, op, arg): return (np.uint32(arg).view('f') * np.float32(1)).view('I')"
    with launch(write_program(body, manifest)) as (member,):
        assert member.call(0, 1) == kept


def test_random_streams_depend_only_on_seed_step_and_stream(write_program):
    folder = write_program("""
        def task(self, op, arg):
            streams = [None, 0, np.int64(0), 1, "0", (0,), ("a", 1)]
            return self.ctx.rng(streams[op - 3], step=arg).integers(2**32)
    """)
    with launch(folder, 2) as (first, second), launch(folder, config={"seed": 1}) as (other,):
        draws = [first.call(3 + index) for index in range(7)]
        assert draws[0] == draws[1] == draws[2] and len(set(draws)) == 5
        assert second.call(3) == draws[3]
        assert len({first.call(3), first.call(3, 1), other.call(3)}) == 3


def test_the_view_grows_without_moving_an_array(write_program):
    folder = write_program("""
        def __init__(self, ctx):
            self.small = ctx.array("small", 3, np.uint8)
            self.large = ctx.array("large", (1024, 1024), np.float64)
            assert self.large.ctypes.data - self.small.ctypes.data == 64
        def init(self):
            self.small[:], self.large[-1, -1] = 7, 2
    """)
    with launch(folder) as (member,):
        member.call(meshd.OP_INIT)
        assert (member.view[2], member.view[-8:].view(np.float64)[0]) == (7, 2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def __init__(s, c): c.array('a', 2, 'f'); c.array('a', 2, 'f')", "declared twice"),
        ("def __init__(s, c): c.array('a', 2, 'f'); c.array('b', 1, 'f', at=4)", "overlaps"),
        ("def __init__(s, c): c.array('a', 2, 'f', at=2)", "not aligned"),
        ("def __init__(s, c): c.array('a', 2, object)", "must hold numbers"),
        ("def init(self): self.ctx.array('late', 1, 'f')", "declared in __init__"),
        ("def init(self): self.ctx.count('nope')", "no counter 'nope'"),
        ("def init(self): self.ctx.config['seed'] = 1", "does not support item assignment"),
        ("def step(self): pass", "async def step"),
        ("def step(self) pass", r"program\d/program.py, line \d+: SyntaxError"),
        ("pass\n\n    \nglobals()['B'] = type('B', (meshd.Program,), {})", "has B, It"),
        ("async def init(self): await __import__('asyncio').sleep(0)", "only ctx's collectives"),
    ],
)
def test_an_authors_mistake_is_named(write_program, body, message):
    with pytest.raises(meshd.Error, match=message), launch(write_program(body)) as (member,):
        member.call(meshd.OP_INIT)


def test_a_program_imports_its_siblings_and_sees_its_settings(write_program):
    body = """
        def task(self, op, arg):
            import sibling
            assert self.ctx.given == {"k"} and (self.ctx.folder / "sibling.py").exists()
            return sibling.N + self.ctx.config["k"]
    """
    folder = write_program(body, "[config]\nk = 1")
    (folder / "sibling.py").write_text("N = 40")
    with launch(folder, config={"k": 2}) as (member,):
        (folder / "sibling.py").write_text("N = 0")  # too late: the image was taken at load
        assert member.call(0) == 42


def test_an_export_has_the_arrays_thinned_metrics_and_the_programs_files(
    client, write_program, tmp_path
):
    folder = write_program("""
        async def step(self):
            self.v += 1
            self.ctx.metric("=cmd()", self.ctx.step)
        async def export(self, folder):
            total = await self.ctx.allreduce(self.ctx.rank)
            (folder / f"rank{self.ctx.rank}").write_text(str(total))
    """)
    client.load(folder, n=3, steps=5000)
    client.wait("it")
    client.export("it", "out", cwd=tmp_path)
    with np.load(tmp_path / "out/state.npz") as state:
        assert state["v"].tolist() == [5000] * 4
    head, *rows = csv.reader((tmp_path / "out/metrics.csv").read_text().splitlines())
    assert head == ["step", "'=cmd()"]
    assert MAX_EVEN_POINTS / 2 <= len(rows) <= MAX_EVEN_POINTS + 1 and rows[-1] == [
        "4999",
        "4999.0",
    ]
    assert [(tmp_path / f"out/rank{rank}").read_text() for rank in range(3)] == ["3"] * 3


def test_default_steps_end_a_run_that_a_checkpoint_can_then_extend(write_program, tmp_path):
    folder = write_program("""
        def __init__(self, ctx):
            from .length import STEPS
            ctx.default_steps(STEPS)
        async def step(self): pass
    """)
    (folder / "length.py").write_text("STEPS = 7")
    saved = "--checkpoints", tmp_path / "saved"
    for flags, steps in (((), 7), (("--steps", 9), 9), ((), 9)):
        status = run_json(folder, *saved, *flags)
        assert (status["state"], status["step"]) == ("done", steps)
