import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import meshd
from meshd.testing import simulate
from support.daemons import digests, run_json

torch = pytest.importorskip("torch", reason="install PyTorch to test meshd.torch")

PAGE = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
FILES = dict(re.findall(r"^```\w+ file=(\S+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


def write(folder, source):
    folder.mkdir()
    (folder / "program.toml").write_text(FILES["net/program.toml"])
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


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda it: setattr(it, "m", torch.nn.Linear(1, 1).bfloat16()), "m.weight is torch.bfl"),
        (lambda it: setattr(it, "m", torch.nn.LazyLinear(1)), "has no shape yet"),
        (
            lambda it: setattr(it, "o", torch.optim.SGD(torch.nn.Linear(1, 1).parameters())),
            "o trains a parameter of no module",
        ),
    ],
)
def test_what_cannot_be_kept_is_refused(build, words):
    class Bare:
        def rng(self, *_, **__):
            return np.random.default_rng(0)

    with pytest.raises(meshd.InputError, match=words):
        type("It", (meshd.torch.Program,), {"build": build})(Bare())


def test_a_buffer_can_take_over_anothers_value():
    from meshd.torch._state import Tensors

    class Memory:
        def array(self, name, shape, dtype, local):
            return np.zeros(shape, dtype)

    module = torch.nn.Module()
    for name in ("now", "before"):
        module.register_buffer(name, torch.ones(1))
    (tensors := Tensors(Memory(), {"m": module}, {})).keep()
    module.before, module.now = module.now, module.now + 1
    tensors.keep()
    assert (module.before.item(), module.now.item()) == (1, 2)


def test_nothing_else_imports_torch():
    code = "import sys, meshd.cli, meshd.testing, meshd.sim.play; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_schedulers_table_keeps_its_integer_keys():
    from meshd.torch._state import _overlay

    assert _overlay({"table": {100: 0.1}}, {"table": {"100": 0.5}}) == {"table": {100: 0.5}}
