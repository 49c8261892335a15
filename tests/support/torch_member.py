"""A group of one for a `meshd.torch` program, in this process, with commits as plain data."""

import importlib.util
import mmap
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from meshd.mailbox.view import Array, Layout
from meshd.program.keeper import SavedState


def import_program(file):
    spec = importlib.util.spec_from_file_location(f"torch_program_{file.stem}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def finish(coroutine):
    try:
        coroutine.send(None)
    except StopIteration:
        return
    raise AssertionError("a group of one never waits")


class Context:
    __module__ = "meshd"  # like the real one, it is no part of the program's state
    rank, size = 0, 1

    def __init__(self, cls, step=0):
        self.step, self.metrics, self.config = step, [], {}
        self.folder = Path(sys.modules[cls.__module__].__file__).parent
        self._state = SimpleNamespace(view=mmap.mmap(-1, 64), layout=Layout(0, None))

    def rng(self, stream, step):
        return np.random.default_rng(len(stream))

    def metric(self, name, value):
        self.metrics.append((name, value))

    async def allreduce(self, values, out):
        assert out is values and values.flags.c_contiguous


class Member:
    def __init__(self, cls, saved=None, step=0):
        self.ctx = Context(cls, step)
        self.program = cls(self.ctx)
        self.ctx._state.keeper.start(saved)
        if saved is None:
            finish(self.program.init())

    def step(self):
        finish(self.program.step())
        self.ctx.step += 1

    def commit(self):
        arrays, blobs = self.ctx._state.keeper.capture()
        values = {name: it.values.copy() for name, it in arrays.items()}
        described = {
            name: Array(name, it.dtype.name, it.itemsize, it.shape, 0, local, in_view=False)
            for name, (it, local) in arrays.items()
        }
        return SavedState(described, blobs, lambda name: values[name].copy())

    def resumed(self):
        return Member(type(self.program), self.commit(), self.ctx.step)


def contents(saved):
    """What a digest is made from."""
    return {name: (array, saved.read(name).tobytes()) for name, array in saved.arrays.items()}
