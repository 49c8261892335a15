"""Run a PyTorch training loop as a step program. Nothing else in meshd imports PyTorch."""

from importlib.util import find_spec

from meshd.errors import InputError

if find_spec("torch") is None:
    raise InputError("meshd.torch needs PyTorch in meshd's environment: `pip install torch`")

from meshd.torch._program import Program

__all__ = ["Program"]
