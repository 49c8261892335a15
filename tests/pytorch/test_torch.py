import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from meshd.testing import simulate
from support.daemons import digests, kill, pids, run_json, until

torch = pytest.importorskip("torch", reason="install PyTorch to test meshd.torch")

RELEASED = Path(__file__).parent / "released"
PAGE = (Path(__file__).parents[2] / "docs/guides/pytorch.md").read_text()
FILES = dict(re.findall(r'^```\w+ title="(\S+)"\n(.*?)^```', PAGE, re.MULTILINE | re.DOTALL))


def write(folder, source, manifest=""):
    folder.mkdir()
    (folder / "program.toml").write_text(FILES["net/program.toml"] + manifest)
    (folder / "program.py").write_text(source)
    return folder


@pytest.mark.slow
def test_the_docs_model_has_one_digest_with_and_without_chaos(tmp_path):
    exec(FILES["plain.py"], plain := {})
    folder = write(tmp_path / "net", FILES["net/program.py"])
    calm = run_json(folder, "-n", 2, "--steps", 40, "--out", tmp_path / "out")
    shaken = run_json(folder, "-n", 2, "--steps", 40, "--chaos", 1)
    assert shaken["recoveries"] and digests(shaken) == digests(calm)
    assert len({local for _, local in digests(calm)}) == 2

    plain["model"].load_state_dict(torch.load(tmp_path / "out/model.pt"))
    assert (plain["model"].eval()(plain["x"]).argmax(1) == plain["y"]).float().mean() > 0.7


AWKWARD = """
import torch
from torch import nn
from torch.optim import lr_scheduler
import meshd.torch

class Awkward(meshd.torch.Program):
    def build(self):
        body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.parts = [body, nn.Linear(3, 3)]
        self.parts[1].weight = self.parts[0][0].weight
        self.parts[1].register_buffer("seen", torch.zeros(1))
        self.late = nn.Parameter(torch.ones(1, dtype=torch.float64))
        self.sgd = torch.optim.SGD(self.parts[0].parameters(), 0.1, momentum=0.9, dampening=0.5)
        self.adam = torch.optim.Adam([self.late, self.parts[1].bias])
        first, second = lr_scheduler.LinearLR(self.sgd), lr_scheduler.MultiStepLR(self.sgd, [3, 9])
        self.schedule = lr_scheduler.SequentialLR(self.sgd, [first, second], [4])

    async def step(self):
        await self.ctx.barrier()
        loss = self.parts[1](self.parts[0](torch.randn(4, 3))).square().mean()
        if self.ctx.step > 6 and self.ctx.rank == 1:
            loss = loss + self.late.sum()
        self.parts[1].seen = self.parts[1].seen + 1
        self.sgd.zero_grad(), self.adam.zero_grad()
        loss.backward()
        await self.average_gradients()
        self.sgd.step(), self.adam.step(), self.schedule.step()

    def task(self, op, arg):
        self.adam.param_groups[0]["lr"] = arg / 100
"""


@pytest.mark.slow
def test_the_simulator_finds_no_state_left_outside(tmp_path):
    assert simulate(write(tmp_path / "it", AWKWARD), 2, steps=16, seeds=16).faults["kill"] > 3


@pytest.mark.slow
def test_two_members_take_the_step_of_one_on_both_batches(tmp_path):
    source = """
import torch, meshd.torch
class It(meshd.torch.Program):
    def build(self):
        self.w = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
        self.sgd = torch.optim.SGD([self.w], 0.5)
    async def step(self):
        (self.w * torch.tensor([[1.0, 4.0], [3.0, 8.0]])[self.ctx.rank]).sum().backward()
        await self.average_gradients()
        self.sgd.step()
"""
    run_json(write(tmp_path / "it", source), "-n", 2, "--steps", 1, "--out", tmp_path)
    with np.load(tmp_path / "state.npz") as state:
        assert state["w"].tolist() == [0, -1]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1", "v4"])
def test_a_released_checkpoint_ends_with_the_digest_of_an_unbroken_run(tmp_path, version):
    shutil.copytree(RELEASED / version, tmp_path / "saved")
    flags = RELEASED / "net", "-n", 2, "--steps", 10, "--out"
    unbroken = run_json(*flags, tmp_path / "unbroken")
    resumed = run_json(*flags, tmp_path / "resumed", "--checkpoints", tmp_path / "saved")
    with (
        np.load(tmp_path / "unbroken/state.npz") as a,
        np.load(tmp_path / "resumed/state.npz") as b,
    ):
        assert (b["after"], b["before"][0]) == (20, 10)
        assert a.files == b.files
        assert all(np.allclose(a[name], b[name], atol=1e-5) for name in a)
    with np.load(RELEASED / version / "step-000000000005.npz") as sample:
        run_json(RELEASED / "net", "-n", 2, "--steps", 5, "--out", tmp_path)
        with np.load(tmp_path / "state.npz") as ours:
            shared = [name for name in ours if name in sample]
            if any(ours[name].tobytes() != sample[name].tobytes() for name in shared):
                pytest.skip("this processor rounds otherwise than the one that made the sample")
    assert resumed["digest"] == unbroken["digest"]


LINE = """
import torch, meshd.torch
class It(meshd.torch.Program):
    def build(self):
        self.model = torch.nn.Linear({inputs}, 1, bias=False, dtype=torch.bfloat16)
        torch.nn.init.zeros_(self.model.weight)
        self.sgd = torch.optim.SGD(self.model.parameters(), 0.5, momentum=1)
    def learn(self):
        self.sgd.zero_grad()
        (-self.model.weight.sum() * (1 + 2 * self.ctx.rank)).backward()
"""
STEPS = """
    async def step(self):
        self.learn()
        await self.average_gradients()
        self.sgd.step()
"""
TASKS = """
    def task(self, op, arg):
        self.learn()
        self.sgd.step()
"""


def weight(client):
    return client.get("it", "model.weight")["values"].tolist()


@pytest.mark.slow
def test_get_read_and_upgrade_see_the_weights(client, tmp_path, write_program):
    asked = 'policy = "on_demand"'
    client.load(write(tmp_path / "net", LINE.format(inputs=2) + STEPS, asked), name="it", n=2)
    client.advance("it", 2)
    assert weight(client) == [[3, 3]]
    body = "def request(self, body): return self.ctx.read('it')['model.weight'].tobytes()"
    client.load(write_program(body, 'reads = ["it"]'), name="reader")
    assert client.req("reader", "")["response"] == np.float32([3, 3]).tobytes()

    doubled = LINE.format(inputs=2) + STEPS + "        self.model.weight.data *= 2"
    client.upgrade("it", write(tmp_path / "doubled", doubled, asked))
    client.advance("it", 1)
    assert weight(client) == [[12, 12]]
    client.upgrade("it", write(tmp_path / "wider", LINE.format(inputs=3) + STEPS, asked))
    assert weight(client) == [[0, 0, 0]]


@pytest.mark.slow
def test_a_program_without_steps_keeps_its_state_when_its_worker_dies(client, tmp_path):
    client.load(write(tmp_path / "net", LINE.format(inputs=2) + TASKS), name="it")
    client.task("it", 0)
    client.task("it", 0)
    kill(*(old := pids(client.status("it"))))
    until(lambda: set(pids(client.status("it"))) - {None, *old})
    client.task("it", 0)
    assert weight(client) == [[3, 3]]


@pytest.mark.slow
def test_the_docs_way_with_a_data_loader_has_one_digest_through_a_resume(tmp_path):
    flags = write(tmp_path / "it", FILES["loader/program.py"]), "-n", 2, "--steps"
    run_json(*flags, 7, "--checkpoints", tmp_path / "saved")
    resumed = run_json(*flags, 20, "--checkpoints", tmp_path / "saved")
    assert resumed["digest"] == run_json(*flags, 20)["digest"]


@pytest.mark.slow
def test_a_consumer_keeps_what_it_has_learnt_through_faults(tmp_path):
    source = """
import torch, meshd.torch
class Sums(meshd.torch.Program):
    def build(self): self.total = torch.zeros(1)
    def consume(self, record):
        self.total += record[0]
        self.ctx.push(self.total.numpy())
"""
    folder = write(
        tmp_path / "it", source, 'inbox = "16:8"\ninbox_type = "n"\nfeeds = ["next:t"]\n'
    )
    assert simulate(folder, steps=30, seeds=8, faults=["kill", "daemon_kill"]).faults["kill"]


def test_nothing_else_imports_torch():
    code = "import sys, meshd.cli, meshd.testing, meshd.sim.play; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_schedulers_table_keeps_its_integer_keys():
    from meshd.torch._version1 import _overlay

    assert _overlay({"table": {100: 0.1}}, {"table": {"100": 0.5}}) == {"table": {100: 0.5}}
