"""Averaging gradients over the members of a group, in place."""

from collections.abc import Iterable
from typing import Any

import torch

from meshd.program.context import Context

_ALONE_BYTES = 256 << 10  # a smaller gradient shares a round with the others of its type

HOLDERS = torch.nn.Parameter, torch.nn.Module, torch.optim.Optimizer


def trained_parameters(holders: Iterable[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    for it in holders:
        if isinstance(it, torch.optim.Optimizer):
            parameters = [parameter for group in it.param_groups for parameter in group["params"]]
        else:
            parameters = it.parameters() if isinstance(it, torch.nn.Module) else [it]
        found |= {id(parameter): parameter for parameter in parameters if parameter.requires_grad}
    return list(found.values())


async def average(ctx: Context, holders: list[Any]) -> None:
    trained = trained_parameters(holders)
    for dtype in dict.fromkeys(parameter.dtype for parameter in trained):
        await _average_alike(ctx, [parameter for parameter in trained if parameter.dtype == dtype])
    sparse = (it for it in holders if isinstance(it, torch.optim.SparseAdam))
    for parameter in trained_parameters(sparse):
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_sparse(1)


async def _average_alike(ctx: Context, parameters: list[Any]) -> None:
    """The first round has the small gradients, and tells which parameters any member has used."""
    used = torch.tensor([it.grad is not None for it in parameters], dtype=parameters[0].dtype)
    small = [it for it in parameters if it.nbytes < _ALONE_BYTES]
    with torch.no_grad():
        together = torch.cat([used, *(_dense_gradient(it).reshape(-1) for it in small)])
        await _average_in_place(ctx, together)
        used, *parts = together.split([len(parameters), *(it.numel() for it in small)])
        averages = iter(parts)
        for parameter, by_any in zip(parameters, used.tolist(), strict=True):
            part = next(averages) if parameter.nbytes < _ALONE_BYTES else None
            if not by_any:
                continue
            parameter.grad = gradient = _dense_gradient(parameter)
            if part is None:
                await _average_in_place(ctx, gradient)
            else:
                gradient.copy_(part.view_as(gradient))


def _dense_gradient(parameter: Any) -> Any:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


async def _average_in_place(ctx: Context, tensor: Any) -> None:
    """bfloat16, which collectives do not take, is summed as float32 and rounded once."""
    total = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).contiguous()
    memory = total.detach().numpy()
    await ctx.allreduce(memory, out=memory)
    total /= ctx.size
    if total is not tensor:
        tensor.copy_(total)
