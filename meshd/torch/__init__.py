"""Run a PyTorch training loop as a step program.

`build` makes the same objects at every launch, so a commit says only how they have changed since,
and names each by its path from the program. A restore changes them in place.

    _program.py    the class that users derive from
    _gradients.py  averaging gradients over the members
    _objects.py    what one object holds, and how to change that
    _values.py     values that never change, as JSON
    _memory.py     the memory behind tensors and numpy's arrays
    _reach.py      finding and naming all that a program can reach
    _built.py      all of that, as `build` left it
    _capture.py    describing the state for a commit
    _restore.py    putting it back
    _version1.py   putting back a commit of checkpoint format 1 to 3
    _keeper.py     what the worker calls, for programs with steps and without
"""

from importlib.util import find_spec

from meshd.errors import InputError

if find_spec("torch") is None:
    raise InputError("meshd.torch needs PyTorch in meshd's environment: `pip install torch`")

from meshd.torch._program import Program

__all__ = ["Program"]
