"""NIR's nodes that have no state. Each is a matrix and a bias, on values in row-major order."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import meshd
from meshd.programs.kit.weights import Array, Shape

from .nir_file import Node
from .sparse import Sparse, check_weight_count
from .wiring import MAX_INPUT_SIZE

MAX_NODE_SIZE = MAX_INPUT_SIZE


class Layer(NamedTuple):
    shape: Shape  # of what it gives
    matrix: Sparse | None = None  # None passes the values on
    bias: Array | float = 0.0


class _Axis(NamedTuple):
    """How a window slides along one axis."""

    kernel: int
    stride: int
    dilation: int
    before: int  # the padding at its start
    after: int

    def steps(self, length: int) -> int:
        reach = self.dilation * (self.kernel - 1) + 1
        return (length + self.before + self.after - reach) // self.stride + 1


def check_node_size(shape: Shape) -> None:
    if not 1 <= math.prod(shape) <= MAX_NODE_SIZE:
        raise meshd.InputError(
            f"it has the shape {shape}, and the limit is 1 to {MAX_NODE_SIZE:,} values"
        )


def spread(values: Array, shape: Shape, key: str) -> Array:
    """One value for each place of `shape`."""
    if values.size == math.prod(shape):
        return values.ravel()
    try:
        return np.broadcast_to(values, shape).ravel()
    except ValueError:
        raise meshd.InputError(
            f"its {key} has the shape {values.shape}, and it is given the shape {shape}"
        ) from None


def _linear(node: Node, given: Shape) -> Layer:
    weight, bias = node.numbers("weight"), node.numbers("bias", 0.0).ravel()
    if weight.ndim != 2:
        raise meshd.InputError(f"it has weights of shape {weight.shape}")
    outputs, inputs = weight.shape
    if math.prod(given) != inputs:
        raise meshd.InputError(f"it takes {inputs} values, and is given the shape {given}")
    if len(bias) not in (1, outputs):
        raise meshd.InputError(f"it has {outputs} outputs and {len(bias)} biases")
    return Layer((outputs,), Sparse.of_dense(weight.T), bias)


def _scale(node: Node, given: Shape) -> Layer:
    return Layer(given, Sparse.diagonal(spread(node.numbers("scale"), given, "scale")))


def _flatten(node: Node, given: Shape) -> Layer:
    (first,), (last,) = (node.counts(key, -64, 1) for key in ("start_dim", "end_dim"))
    axes = range(len(given))[first : last + 1 or None]
    if not axes:
        return Layer(given)
    merged = math.prod(given[axes.start : axes.stop])
    return Layer((*given[: axes.start], merged, *given[axes.stop :]))


def _convolution(node: Node, given: Shape) -> Layer:
    weight, rank = node.numbers("weight"), 1 if node.kind == "Conv1d" else 2
    (groups,) = node.counts("groups", length=1)
    if weight.ndim != rank + 2 or not weight.size or len(weight) % groups:
        raise meshd.InputError(f"it has weights of shape {weight.shape}, in {groups} groups")
    lengths = given[-rank:]
    if "input_shape" in node.fields and node.numbers("input_shape").size <= rank:
        lengths = node.counts("input_shape", length=rank)  # more would include a batch's axis
    taken = (weight.shape[1] * groups, *lengths)
    is_flat = len(given) == 1
    if math.prod(given) != math.prod(taken) or (given[-rank:] != lengths and not is_flat):
        raise meshd.InputError(f"it takes the shape {taken}, and is given the shape {given}")

    kernels = weight.shape[2:]
    strides, dilations = (node.counts(key, length=rank) for key in ("stride", "dilation"))
    if not isinstance(padding := node.fields.get("padding"), str):
        totals = [2 * each for each in node.counts("padding", 0, rank)]
    elif padding == "valid":
        totals = [0] * rank
    elif padding == "same" and max(strides) == 1:
        totals = [gap * (kernel - 1) for gap, kernel in zip(dilations, kernels, strict=True)]
    else:
        raise meshd.InputError(f"its padding cannot be {padding[:80]!r} with the stride {strides}")
    axes = [
        _Axis(kernel, stride, dilation, total // 2, total - total // 2)
        for kernel, stride, dilation, total in zip(kernels, strides, dilations, totals, strict=True)
    ]
    layer = _slide(weight, groups, taken, axes)
    bias = spread(node.numbers("bias", 0.0), (len(weight),), "bias")
    return layer._replace(bias=bias.repeat(math.prod(layer.shape[1:])))


def _pool(node: Node, given: Shape) -> Layer:
    """A convolution of each channel with itself. An average counts the padding, as PyTorch does."""
    if len(given) < 2:
        raise meshd.InputError(f"it takes rows and columns, and is given the shape {given}")
    kernels, strides = (node.counts(key, length=2) for key in ("kernel_size", "stride"))
    axes = [
        _Axis(kernel, stride, 1, padding, padding)
        for kernel, stride, padding in zip(
            kernels, strides, node.counts("padding", 0, 2), strict=True
        )
    ]
    channels, area = math.prod(given[:-2]), math.prod(kernels)
    check_weight_count(channels * area)
    weight = np.full((channels, 1, *kernels), 1.0 if node.kind == "SumPool2d" else 1 / area)
    layer = _slide(weight, channels, (channels, *given[-2:]), axes)
    return layer._replace(shape=(*given[:-2], *layer.shape[1:]))


def _slide(weight: Array, groups: int, taken: Shape, axes: list[_Axis]) -> Layer:
    """`weight` is `[output channel][input channel of its group][place in the window...]`."""
    lengths = taken[1:]
    shape = (len(weight), *(axis.steps(n) for axis, n in zip(axes, lengths, strict=True)))
    if min(shape) < 1:
        raise meshd.InputError(f"its window of {weight.shape[2:]} does not fit the shape {taken}")
    check_node_size(shape)
    check_weight_count(weight.size * math.prod(shape[1:]))

    # Begin with every pair of channels, and cross the list with one axis after another.
    targets, inner = np.indices(weight.shape[:2]).reshape(2, -1)
    sources = targets // (len(weight) // groups) * weight.shape[1] + inner
    taps = np.arange(len(targets))
    for axis, length, steps in zip(axes, lengths, shape[1:], strict=True):
        step, tap = np.indices((steps, axis.kernel)).reshape(2, -1)
        place = step * axis.stride + tap * axis.dilation - axis.before
        inside = (place >= 0) & (place < length)
        sources = np.add.outer(sources * length, place[inside]).ravel()
        targets = np.add.outer(targets * steps, step[inside]).ravel()
        taps = np.add.outer(taps * axis.kernel, tap[inside]).ravel()
    sizes = math.prod(taken), math.prod(shape)
    return Layer(shape, Sparse(sizes, sources, targets, weight.ravel()[taps]))


LAYERS: dict[str, Callable[[Node, Shape], Layer]] = {
    "Affine": _linear,
    "Linear": _linear,
    "Scale": _scale,
    "Flatten": _flatten,
    "Conv1d": _convolution,
    "Conv2d": _convolution,
    "SumPool2d": _pool,
    "AvgPool2d": _pool,
    "Identity": lambda _, given: Layer(given),
}
