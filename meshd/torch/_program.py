"""A program whose PyTorch objects keep their state in the view."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meshd.errors import InputError
from meshd.program import base
from meshd.program.context import Context
from meshd.torch._state import Keeper, Numbers, OptimizerState, RandomState, Tensors


class Program(base.Program):
    """Make modules, optimisers and schedulers in `build`, as attributes of `self`, and train them
    in `async def step`. Their state and torch's random state then survive any crash."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        torch.manual_seed(int(ctx.rng("torch", step=0).integers(2**63)))
        self.build()

        tensors = Tensors(ctx, self.__having(torch.nn.Module), self.__having(torch.nn.Parameter))
        optimizers = self.__having(torch.optim.Optimizer)
        self.__tensors = tensors  # two underscores, so that no attribute of the user's is hit
        self.__keepers: list[Keeper] = [
            tensors,
            *(OptimizerState(ctx, name, it, tensors.parameters) for name, it in optimizers.items()),
            Numbers(ctx, optimizers, self.__having(torch.optim.lr_scheduler.LRScheduler)),
            random_state := RandomState(ctx),
        ]
        self.__started = ctx.array("torch.started", 1, np.bool_)
        if self.__started[0]:
            for keeper in self.__keepers:
                keeper.restore()
        self.__keep_state_around_calls(random_state)

    def build(self) -> None:
        """Runs at every launch, with torch seeded alike on all members."""
        raise InputError(f"{type(self).__name__} needs a method `build` that makes its model")

    def init(self) -> None:
        """Puts what `build` made into the view. An override calls this first."""
        torch.manual_seed(int(self.ctx.rng(("torch", self.ctx.rank), step=0).integers(2**63)))
        self.__keep()
        self.__started[0] = True

    async def average_gradients(self) -> None:
        """Give every parameter the members' gradients, summed in rank order, over their number."""
        trained = [p for p in self.__tensors.parameters.values() if p.requires_grad]
        for dtype in dict.fromkeys(p.dtype for p in trained):
            alike = [p for p in trained if p.dtype == dtype]
            parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in alike]
            used = torch.tensor([p.grad is not None for p in alike], dtype=dtype)
            flat = torch.cat([*(part.detach().reshape(-1) for part in parts), used])
            await self.ctx.allreduce(memory := flat.numpy(), out=memory)
            flat /= self.ctx.size
            *parts, used = flat.split([*(p.numel() for p in alike), len(alike)])
            for parameter, part, by_any in zip(alike, parts, used.tolist(), strict=True):
                parameter.grad = part.view_as(parameter) if by_any else None

    async def export(self, folder: Path) -> None:
        """Writes rank 0's `state_dict` of each module, as NAME.pt."""
        for name, module in self.__having(torch.nn.Module).items() if self.ctx.rank == 0 else ():
            if state := module.state_dict():
                torch.save(
                    {key: value.clone() for key, value in state.items()}, folder / f"{name}.pt"
                )

    def __having(self, kind: Any) -> dict[str, Any]:
        """Attributes of this kind, and such items of those that are lists or dicts."""
        found = {}
        for name, value in vars(self).items():
            if isinstance(value, kind):
                found[name] = value
            elif isinstance(value, dict | list | tuple):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found |= {f"{name}.{key}": it for key, it in items if isinstance(it, kind)}
        return found

    def __keep(self) -> None:
        for keeper in self.__keepers:
            keeper.keep()

    def __keep_state_around_calls(self, random_state: RandomState) -> None:
        """Whatever `export` or the constructor drew from torch's generator is undone."""

        async def step() -> None:
            if not self.__started[0]:
                raise InputError(f"{type(self).__name__}.init must call super().init()")
            random_state.restore()
            await own["step"]()
            self.__keep()

        async def init() -> None:
            if (pending := own["init"]()) is not None:
                await pending
            self.__keep()

        def kept(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                random_state.restore()
                try:
                    return method(*args)
                finally:
                    self.__keep()

            return call

        names = "init", "step", "task", "request"
        own = {name: getattr(self, name) for name in names if hasattr(self, name)}
        vars(self).update(
            {name: {"init": init, "step": step}.get(name) or kept(own[name]) for name in own}
        )
