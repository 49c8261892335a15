"""What meshd.torch refuses, warns of and leaves out."""

import json
import textwrap
from dataclasses import replace

import pytest

import meshd

torch = pytest.importorskip("torch", reason="install PyTorch to test meshd.torch")

from support.torch_member import Member, finish, import_program  # noqa: E402

PROGRAM = """
import argparse, os, re, threading, torch, meshd.torch
from torch import nn
from torch.utils.data import DataLoader

calls = []

class It(meshd.torch.Program):
    not_state = {not_state!r}
    def build(self):
        self.model = nn.Linear(2, 2)
{build}
    async def step(self):
{step}
"""


@pytest.fixture
def member(tmp_path):
    def make(build="pass", step="pass", not_state=()):
        build, step = (textwrap.indent(it, " " * 8) for it in (build, step))
        (file := tmp_path / "it.py").write_text(
            PROGRAM.format(build=build, step=step, not_state=not_state)
        )
        it = Member(import_program(file).It)
        it.step()
        return it

    return make


@pytest.mark.parametrize(
    ("build", "step", "words"),
    [
        ("self.m = nn.LazyLinear(1)", "pass", "m.weight has no shape yet"),
        ("self.rest = iter(DataLoader([1]))", "pass", "keep rest, an iterator.*DataLoader"),
        ("pass", "self.model.rest = (n for n in [1])", "keep model.rest, an iterator"),
        ("pass", "self.f = [lambda: 1]", "keep f.0, a function that was made after build"),
        ("pass", "self.p = argparse.ArgumentParser()", "keep p, .*ArgumentParser"),
        ("pass", "self.model.bias.register_hook(abs)", "model.bias, a tensor whose hooks"),
        ("self.s = torch.eye(2).to_sparse()", "self.s *= 2", "keep s, .*sparse_coo.* has changed"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(member, build, step, words):
    with pytest.raises(meshd.InputError, match=words):
        member(build, step).commit()


def test_what_is_not_state_stays_as_it_is_built(member):
    it = member("self.f = self.model.f = 0", "self.f = self.model.f = lambda: 1", ("f", "model.f"))
    program = it.resumed().program
    assert (program.f, program.model.f) == (0, 0)


def test_files_and_locks_are_left_out(member):
    it = member("self.held = {'lock': None}", "self.held.update(lock=threading.Lock(), n=1)")
    assert it.resumed().program.held == {"lock": None, "n": 1}


def test_a_librarys_cache_is_warned_of_once(member, capsys):
    it = member("self.options = argparse.Namespace()", "self.options.cache = re.compile('a')")
    it.commit(), it.commit()
    assert capsys.readouterr().err.count("cannot keep options.cache, a Pattern") == 1


def test_the_programs_globals_and_class_attributes_are_kept(member):
    it = member(step="calls.append(1); It.total = len(calls)")
    saved, fresh = it.commit(), member()
    resumed = Member(type(fresh.program), saved).program
    assert (resumed.total, resumed.build.__globals__["calls"]) == (1, [1])


def test_data_that_has_not_changed_is_not_stored(member):
    it = member("self.x, self.y = torch.ones(2, 9999), torch.ones(9999)", "self.y[0] = 2")
    assert set(it.commit().arrays) == {"model.weight", "model.bias", "y", "torch.random"}


def test_data_that_differs_from_launch_to_launch_is_warned_of(member, capsys):
    member("self.x = torch.tensor(list(os.urandom(16)))").resumed()
    assert "build has made other values for x than it did before" in capsys.readouterr().err


def test_a_graph_from_an_earlier_step_is_no_silent_loss(member):
    program = member(step="self.loss = self.model.bias.sum()").resumed().program
    assert program.loss.item() == program.model.bias.sum().item()
    with pytest.raises(meshd.InputError, match="loss was computed in an earlier step"):
        program.loss.backward()


def test_a_model_of_another_shape_does_not_take_the_state(member):
    saved = member().commit()
    with pytest.raises(meshd.InputError, match=r"'model.weight' was .*\[2, 2\] and is .*\[2, 3\]"):
        Member(type(member("self.model = nn.Linear(3, 2)").program), saved)


@pytest.mark.parametrize("name", ["os:system", "builtins:eval", "subprocess:Popen", "torch:load"])
def test_a_checkpoint_cannot_name_code_that_the_program_has_not_offered(member, name):
    it = member(step="self.n = 1")
    saved = it.commit()
    description = json.loads(saved.blobs["torch"])
    description["built"]["self"]["attributes"]["n"] = ["name", name]
    forged = replace(saved, blobs=saved.blobs | {"torch": json.dumps(description).encode()})
    with pytest.raises(meshd.InputError, match=f"the state names {name}"):
        Member(type(it.program), forged)


def test_an_export_keeps_ties_finds_inner_models_and_leaves_no_trace(member, tmp_path):
    build = """
self.model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
self.model[1].weight = self.model[0].weight
self.agent = argparse.Namespace(critic=nn.Linear(1, 1))
self.model.register_state_dict_pre_hook(lambda it, *_: (it.eval(), torch.rand(1)))
"""
    program, before = member(build).program, torch.get_rng_state()
    finish(program.export(tmp_path))
    state = torch.load(tmp_path / "model.pt")
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert {it.name for it in tmp_path.glob("*.pt")} == {"model.pt", "agent.critic.pt"}
    assert program.model[0].training and torch.equal(torch.get_rng_state(), before)
