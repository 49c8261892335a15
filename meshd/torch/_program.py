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

        tensors = Tensors(ctx, self._having(torch.nn.Module), self._having(torch.nn.Parameter))
        optimizers = self._having(torch.optim.Optimizer)
        self._parameters = list(tensors.parameters.values())
        self._keepers: list[Keeper] = [
            tensors,
            *(OptimizerState(ctx, name, it, tensors.parameters) for name, it in optimizers.items()),
            Numbers(ctx, optimizers, self._having(torch.optim.lr_scheduler.LRScheduler)),
            RandomState(ctx),
        ]
        self._started = ctx.array("torch.started", 1, np.bool_)
        if self._started[0]:
            for keeper in self._keepers:
                keeper.restore()
        self._keep_state_around_calls()

    def build(self) -> None:
        """Runs at every launch, with torch seeded alike on all members."""
        raise InputError(f"{type(self).__name__} needs a method `build` that makes its model")

    def init(self) -> None:
        """Puts what `build` made into the view. An override calls this first."""
        torch.manual_seed(int(self.ctx.rng(("torch", self.ctx.rank), step=0).integers(2**63)))
        self._keep()
        self._started[0] = True

    async def average_gradients(self) -> None:
        """Give every parameter the members' gradients, summed in rank order, over their number."""
        trained = [p for p in self._parameters if p.requires_grad]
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
        for name, module in self._having(torch.nn.Module).items() if self.ctx.rank == 0 else ():
            if state := module.state_dict():
                torch.save(
                    {key: value.clone() for key, value in state.items()}, folder / f"{name}.pt"
                )

    def _having(self, kind: Any) -> dict[str, Any]:
        """Attributes of this kind, and such items of those that are lists or dicts."""
        found = {}
        for name, value in vars(self).items():
            if isinstance(value, kind):
                found[name] = value
            elif isinstance(value, dict | list | tuple) and name != "_parameters":
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found |= {f"{name}.{key}": it for key, it in items if isinstance(it, kind)}
        return found

    def _keep(self) -> None:
        for keeper in self._keepers:
            keeper.keep()

    def _keep_state_around_calls(self) -> None:
        """Whatever `export` or the constructor drew from torch's generator is undone."""
        random_state = self._keepers[-1]

        async def step() -> None:
            if not self._started[0]:
                raise InputError(f"{type(self).__name__}.init must call super().init()")
            random_state.restore()
            await own["step"]()
            self._keep()

        async def init() -> None:
            if (pending := own["init"]()) is not None:
                await pending
            self._keep()

        def kept(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                random_state.restore()
                try:
                    return method(*args)
                finally:
                    self._keep()

            return call

        names = "init", "step", "task", "request"
        own = {name: getattr(self, name) for name in names if hasattr(self, name)}
        vars(self).update(
            {name: {"init": init, "step": step}.get(name) or kept(own[name]) for name in own}
        )
