"""Cutting a graph's nodes of neurons into blocks that each fit a core."""

import math
from collections.abc import Mapping

import numpy as np

import meshd
from meshd.programs.kit.weights import Array, Shape

from .sparse import Sparse
from .wiring import CORE_AXONS, CORE_NEURONS


class Parts:
    """A node's neurons, by block."""

    def __init__(self, members: list[Array]) -> None:
        self.members = members
        self.sizes = [len(it) for it in members]
        self.order = np.argsort(np.concatenate(members))  # each neuron's place, through all blocks
        self.block = np.arange(len(members)).repeat(self.sizes)[self.order]
        self.place = np.concatenate([np.arange(size) for size in self.sizes])[self.order]

    @classmethod
    def of_shape(cls, shape: Shape) -> "Parts":
        """All channels of one place stay together, since they share their sources."""
        neurons = np.arange(size := math.prod(shape))
        if size > CORE_NEURONS:
            channels = next(length for length in shape if length > 1)
            neurons = neurons.reshape(channels, -1).T.ravel()
        return cls(np.array_split(neurons, -(-size // CORE_NEURONS)))

    def names(self, node: str) -> list[str]:
        return [node] if len(self.sizes) == 1 else [f"{node}[{n}]" for n in range(len(self.sizes))]

    def halved(self, crowded: Array) -> "Parts":
        pieces = zip(self.members, 1 + crowded, strict=True)
        return Parts([half for it, count in pieces for half in np.array_split(it, count)])


def split(
    shapes: Mapping[str, Shape], weights: Mapping[tuple[str, str], Sparse]
) -> dict[str, Parts]:
    """`weights` are by source and target, and a source without a shape is an input. Blocks with
    too many axons are halved, which costs their sources more axons, until all fit."""
    parts = {name: Parts.of_shape(shape) for name, shape in shapes.items()}
    while True:
        axons_in, axons_out = _count_axons(parts, weights)
        axons = axons_in if _any_crowded(axons_in) else axons_out
        if not _any_crowded(axons):
            return parts
        for name, counts in axons.items():
            crowded = counts > CORE_AXONS
            if (alone := counts[crowded & (np.array(parts[name].sizes) == 1)]).size:
                raise meshd.InputError(
                    f"a single neuron of node {name!r} needs {alone.max()} "
                    f"{'input' if axons is axons_in else 'output'} axons, and a core has "
                    f"{CORE_AXONS}"
                )
            parts[name] = parts[name].halved(crowded)


def _any_crowded(axons: Mapping[str, Array]) -> bool:
    return any(counts.max() > CORE_AXONS for counts in axons.values())


def _count_axons(
    parts: Mapping[str, Parts], weights: Mapping[tuple[str, str], Sparse]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Into and out of each block, as `Wiring` counts them."""
    axons_in, axons_out = (
        {name: np.zeros(len(it.sizes), np.int64) for name, it in parts.items()} for _ in range(2)
    )
    for (source, target), matrix in weights.items():
        blocks = len(parts[target].sizes)
        axons = np.unique(matrix.sources * blocks + parts[target].block[matrix.targets])
        arriving = np.bincount(axons % blocks, minlength=blocks)
        if source in parts:
            np.add.at(axons_out[source], parts[source].block[axons // blocks], 1)
        elif matrix.shape[0] <= CORE_AXONS:
            arriving[arriving > 0] = matrix.shape[0]
        axons_in[target] += arriving
    return axons_in, axons_out
