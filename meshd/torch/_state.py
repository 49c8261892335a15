"""The pieces of PyTorch's state, and how each lives in the view."""

import copy
import json
from typing import Any, Protocol

import numpy as np
import torch

from meshd.errors import InputError
from meshd.program.context import Context

_SPARE_NUMBER_BYTES = 4096


class Keeper(Protocol):
    def keep(self) -> None:
        """Bring the view up to date with torch."""

    def restore(self) -> None:
        """Bring torch up to date with the view."""


def _home(ctx: Context, name: str, like: Any, *, local: bool = False) -> Any:
    """A tensor in the view."""
    try:
        dtype = (
            torch.empty(0, dtype=like.dtype, device=like.device, layout=like.layout).numpy().dtype
        )
    except TypeError:
        raise InputError(
            f"{name} is {like.dtype} on {like.device}, and meshd.torch keeps only dense tensors on "
            "the CPU, of a type that numpy has"
        ) from None
    return torch.from_numpy(ctx.array(name, like.shape, dtype, local=local))


def _move_in(tensor: Any, home: Any) -> None:
    """Updates in place need no more than this once. One that made a new tensor needs it again."""
    if tensor.data_ptr() != home.data_ptr():
        if (tensor.shape, tensor.dtype) != (home.shape, home.dtype):
            raise ValueError(
                f"a tensor that was {home.dtype} {list(home.shape)} in build is now {tensor.dtype} "
                f"{list(tensor.shape)}, and the view cannot follow that"
            )
        home.copy_(tensor.detach())
        tensor.data = home


class Tensors:
    """Parameters are equal on all members. Buffers, such as batch norm's, are each member's own."""

    def __init__(self, ctx: Context, modules: dict[str, Any], loose: dict[str, Any]) -> None:
        named = [*loose.items()]
        owners: dict[tuple[Any, str], str] = {}
        for prefix, module in modules.items():
            named += module.named_parameters(prefix)
            for path, part in module.named_modules(prefix=prefix):
                for key, _ in part.named_buffers(recurse=False):
                    owners.setdefault((part, key), f"{path}.{key}")
        first_names = {id(parameter): name for name, parameter in reversed(named)}
        self.parameters = {name: it for name, it in named if first_names[id(it)] == name}
        if lazy := [n for n, it in self.parameters.items() if torch.nn.parameter.is_lazy(it)]:
            raise InputError(
                f"{lazy[0]} has no shape yet; run one batch through the model in build"
            )
        self._homes = [(it, _home(ctx, name, it)) for name, it in self.parameters.items()]
        self._buffers = [
            (part, key, _home(ctx, name, getattr(part, key), local=True))
            for (part, key), name in owners.items()
        ]

    def _pairs(self) -> list[tuple[Any, Any]]:
        return [*self._homes, *((getattr(part, key), home) for part, key, home in self._buffers)]

    def keep(self) -> None:
        """A buffer may now hold another's old value, so all are read before any is written."""
        for parameter, home in self._homes:
            _move_in(parameter, home)
        moved = [
            (part, key, home, now.clone())
            for part, key, home in self._buffers
            if (now := getattr(part, key)).data_ptr() != home.data_ptr()
        ]
        for part, key, home, value in moved:
            _move_in(value, home)
            setattr(part, key, home.detach())

    def restore(self) -> None:
        for tensor, home in self._pairs():
            tensor.data = home


class OptimizerState:
    """An optimiser makes a parameter's state at its first gradient, too late to declare arrays.
    So a copy takes one step now, to show what there will be."""

    def __init__(self, ctx: Context, name: str, optimizer: Any, parameters: dict[str, Any]) -> None:
        self._optimizer = optimizer
        names = {id(parameter): key for key, parameter in parameters.items()}
        own, trial = _parameters_of(optimizer), copy.deepcopy(optimizer)
        if any(id(parameter) not in names for parameter in own):
            raise InputError(f"{name} trains a parameter of no module that is an attribute of self")
        for twin in _parameters_of(trial):
            twin.grad = torch.zeros_like(twin)
        try:
            trial.step()
        except (TypeError, RuntimeError) as error:
            raise InputError(f"meshd.torch cannot keep the state of {name}: {error}") from None

        self._homes: list[tuple[Any, dict[str, Any]]] = []
        for parameter, twin in zip(own, _parameters_of(trial), strict=True):
            state = {key: it for key, it in trial.state[twin].items() if it is not None}
            if odd := [key for key, it in state.items() if not torch.is_tensor(it)]:
                raise InputError(f"meshd.torch cannot keep {name}'s {odd[0]!r}, which is no tensor")
            path = f"{name}.{names[id(parameter)]}"
            self._homes.append(
                (parameter, {k: _home(ctx, f"{path}.{k}", it) for k, it in state.items()})
            )
        self._begun = ctx.array(f"{name}.begun", len(own), np.bool_)

    def keep(self) -> None:
        for index, (parameter, homes) in enumerate(self._homes):
            state = self._optimizer.state.get(parameter)
            self._begun[index] = bool(state)
            for key, home in homes.items() if state else ():
                _move_in(state[key], home)

    def restore(self) -> None:
        for begun, (parameter, homes) in zip(self._begun, self._homes, strict=True):
            if begun:
                self._optimizer.state[parameter] = {k: home.detach() for k, home in homes.items()}


def _parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Numbers:
    """Learning rates and the like, and how far the schedulers are, as JSON."""

    def __init__(
        self, ctx: Context, optimizers: dict[str, Any], schedulers: dict[str, Any]
    ) -> None:
        self._groups = [group for it in optimizers.values() for group in it.param_groups]
        self._schedulers = list(schedulers.values())
        self._text = ctx.array("torch.numbers", 2 * len(self._spell()) + _SPARE_NUMBER_BYTES, "u1")

    def _now(self) -> list[list[dict[str, Any]]]:
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self._groups]
        return [groups, [scheduler.state_dict() for scheduler in self._schedulers]]

    def _spell(self) -> bytes:
        return json.dumps(self._now(), default=_number, sort_keys=True, skipkeys=True).encode()

    def keep(self) -> None:
        if len(text := self._spell()) > len(self._text):
            raise ValueError(f"the schedulers' state has outgrown its {len(self._text)} bytes")
        self._text[:] = np.frombuffer(text.ljust(len(self._text)), np.uint8)

    def restore(self) -> None:
        groups, states = _overlay(self._now(), json.loads(self._text.tobytes()))
        for group, values in zip(self._groups, groups, strict=True):
            group.update(values)
        for scheduler, state in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(state)


def _number(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else None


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


class RandomState:
    """Each member's own, so that members draw different batches and dropout masks."""

    def __init__(self, ctx: Context) -> None:
        self._home = _home(ctx, "torch.random", torch.get_rng_state(), local=True)

    def keep(self) -> None:
        self._home.copy_(torch.get_rng_state())

    def restore(self) -> None:
        torch.set_rng_state(self._home)
