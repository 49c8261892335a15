"""The class that a PyTorch program derives from."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from meshd.errors import InputError
from meshd.program import base
from meshd.program.context import Context
from meshd.torch import _gradients
from meshd.torch._keeper import CommitKeeper, ViewKeeper, generators_untouched
from meshd.torch._reach import top_level


class Program(base.Program):
    """Make modules, optimisers and schedulers in `build`, and train them in `async def step`.
    Whatever can be reached from `self` then survives any crash, or is refused by name."""

    not_state: tuple[str, ...] = ()  # paths, such as "data" or "model.cache", that are not kept

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        if isinstance(self.not_state, str):
            raise InputError(f"`not_state` is a tuple of names, such as ({self.not_state!r},)")
        torch.manual_seed(int(ctx.rng("torch", step=0).integers(2**63)))
        self.__runner = _Runner(self, ctx)  # two underscores, so that no name of the user's is hit
        self.build()
        vars(self).update(self.__runner.wrapped_methods())

    def build(self) -> None:
        """Runs at every launch, with torch seeded alike on all members."""
        raise InputError(f"{type(self).__name__} needs a method `build` that makes its model")

    def init(self) -> None:
        """Seeds torch for this member. An override calls this first."""
        torch.manual_seed(int(self.ctx.rng(("torch", self.ctx.rank), step=0).integers(2**63)))
        self.__runner.has_seeded = True

    async def average_gradients(self) -> None:
        """Give every parameter the members' gradients, summed in rank order, over their number."""
        await _gradients.average(self.ctx, self.__runner.parameter_holders())

    async def export(self, folder: Path) -> None:
        """Writes rank 0's `state_dict` of each module, as NAME.pt."""
        for name, module in self.__runner.outer_modules().items() if self.ctx.rank == 0 else ():
            if state := module.state_dict():
                torch.save(state, folder / f"{name.replace('/', '_')}.pt")


class _Runner:
    """Stands between the worker and the program's methods."""

    def __init__(self, program: Program, ctx: Context) -> None:
        self.has_seeded = False
        self._program = program
        has_commits = hasattr(program, "step") or ctx._has_inbox
        self._keeper = (CommitKeeper if has_commits else ViewKeeper)(program, ctx)
        ctx._state.keeper = self._keeper

    def wrapped_methods(self) -> dict[str, Callable[..., Any]]:
        program, own_init, own_export = self._program, self._program.init, self._program.export

        async def init() -> None:
            await _if_awaitable(own_init())
            if not self.has_seeded and hasattr(program, "step"):
                raise InputError(f"{type(program).__name__}.init must call super().init()")
            self._keeper.after_call()

        async def export(folder: Path) -> None:
            with generators_untouched(), self._modes_untouched():
                await _if_awaitable(own_export(folder))

        def kept(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                try:
                    return method(*args)
                finally:
                    self._keeper.after_call()

            return call

        calls = {n: kept(getattr(program, n)) for n in ("task", "request") if hasattr(program, n)}
        return {"init": init, "export": export, **calls}

    @contextmanager
    def _modes_untouched(self) -> Iterator[None]:
        """A recovery does not repeat an export, so one that calls `eval` must leave no trace."""
        modes = [(it, it.training) for it in self._reachable_modules().values()]
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training

    def _reachable_modules(self) -> dict[str, Any]:
        reach = self._keeper.built.reach()
        return {found.path: found.it for found in reach if isinstance(found.it, torch.nn.Module)}

    def outer_modules(self) -> dict[str, Any]:
        """Those that the program holds itself, and any other that is no part of a module."""
        held = top_level(self._program, torch.nn.Module)
        return _outermost(self._reachable_modules()) | held

    def parameter_holders(self) -> list[Any]:
        """A walk at every step would be slow. A parameter that is made later is found if it is in
        a module or optimiser that was built, or that is an attribute of the program. Any other
        differs between the members, which the next commit reports."""
        attributes = (
            it for it in vars(self._program).values() if isinstance(it, _gradients.HOLDERS)
        )
        return list({id(it): it for it in (*self._built_holders, *attributes)}.values())

    @cached_property
    def _built_holders(self) -> list[Any]:
        found = self._keeper.built.objects.values()
        modules = {it.path: it.it for it in found if isinstance(it.it, torch.nn.Module)}
        inside = {id(it) for module in modules.values() for it in module.parameters(recurse=False)}
        others = (torch.nn.Parameter, torch.optim.Optimizer)
        loose = [it.it for it in found if isinstance(it.it, others) and id(it.it) not in inside]
        return [*_outermost(modules).values(), *loose]


def _outermost(modules: dict[str, Any]) -> dict[str, Any]:
    parts = {id(part) for module in modules.values() for part in module.children()}
    return {path: module for path, module in modules.items() if id(module) not in parts}


async def _if_awaitable(result: Awaitable[None] | None) -> None:
    if isinstance(result, Awaitable):
        await result
