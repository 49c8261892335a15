"""Putting back a commit that has the tensors in its view, as in checkpoint formats 1 to 3.

It has the parameters, buffers, optimisers and schedulers that are attributes of the program, or
items of those. All else stays as it is built.
"""

import json
from typing import Any

import torch

from meshd.errors import Reshaped
from meshd.program.keeper import SavedState
from meshd.torch._built import RANDOM_STATE
from meshd.torch._reach import top_level

STARTED_ARRAY = "torch.started"
_NUMBERS = "torch.numbers"


class RestoreVersion1:
    def __init__(self, program: object, saved: SavedState) -> None:
        self._program, self._saved = program, saved
        self._taken = {STARTED_ARRAY}

    def run(self) -> set[str]:
        """Returns the names of the arrays that it has used."""
        program = self._program
        tensors = [*top_level(program, torch.nn.Parameter).items()]
        modules = top_level(program, torch.nn.Module)
        tensors += [it for name, module in modules.items() for it in module.named_parameters(name)]
        for name, module in modules.items():
            tensors += module.named_buffers(name, remove_duplicate=False)
        names: dict[int, str] = {}
        for name, tensor in tensors:
            if name in self._saved.arrays:
                self._copy(name, tensor)
                names.setdefault(id(tensor), name)

        optimizers = {
            name: it
            for name, it in top_level(program, torch.optim.Optimizer).items()
            if f"{name}.begun" in self._saved.arrays
        }
        for name, optimizer in optimizers.items():
            self._restore_optimizer(name, optimizer, names)
        self._restore_numbers([it for each in optimizers.values() for it in each.param_groups])
        torch.set_rng_state(self._take(RANDOM_STATE))
        return self._taken

    def _take(self, name: str) -> Any:
        self._taken.add(name)
        return torch.from_numpy(self._saved.read(name)).clone()

    def _copy(self, name: str, tensor: Any) -> None:
        saved = self._take(name)
        if (saved.dtype, saved.shape) != (tensor.dtype, tensor.shape):
            raise Reshaped(f"{name!r} was {saved.dtype} {list(saved.shape)}, and is not built so")
        if tensor.is_contiguous():
            tensor.data.copy_(saved)
        else:
            tensor.data = torch.empty_like(tensor).copy_(saved)

    def _restore_optimizer(self, name: str, optimizer: Any, names: dict[int, str]) -> None:
        parameters = [it for group in optimizer.param_groups for it in group["params"]]
        by_parameter: dict[str, list[str]] = {}
        for array in self._saved.arrays:
            by_parameter.setdefault(array.rpartition(".")[0], []).append(array)
        for parameter, has_begun in zip(parameters, self._take(f"{name}.begun"), strict=False):
            arrays = by_parameter.get(f"{name}.{names.get(id(parameter))}", [])
            state = {array.rpartition(".")[2]: self._take(array) for array in arrays}
            if has_begun:
                optimizer.state[parameter] = state

    def _restore_numbers(self, groups: list[dict[str, Any]]) -> None:
        schedulers = top_level(self._program, torch.optim.lr_scheduler.LRScheduler).values()
        saved_groups, saved_schedulers = json.loads(self._take(_NUMBERS).numpy().tobytes())
        for group, saved in zip(groups, saved_groups, strict=False):
            group.update(_overlay(group, saved))
        for scheduler, saved in zip(schedulers, saved_schedulers, strict=False):
            scheduler.load_state_dict(_overlay(scheduler.state_dict(), saved))


def _json_names(key: Any) -> list[str]:
    """What JSON makes of a key: one name, or none if it leaves that out."""
    return list(json.loads(json.dumps({key: None}, skipkeys=True)))


def _overlay(built: Any, saved: Any) -> Any:
    """The saved values, in the types that `build` made. What JSON cannot hold stays as built."""
    if type(built) is dict and isinstance(saved, dict):
        keys = {name: key for key in built for name in _json_names(key)}
        found = ((keys.get(name, name), it) for name, it in saved.items())
        return built | {key: _overlay(built.get(key), it) for key, it in found}
    if type(built) in (list, tuple) and isinstance(saved, list) and len(built) == len(saved):
        return type(built)(map(_overlay, built, saved))
    if torch.is_tensor(built):
        return built.new_tensor(saved)
    return saved if built is None or isinstance(built, int | float | str | list) else built
