"""The network from (x, y) to the six fields."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from meshd.programs.kit.network import Network, dense
from meshd.programs.kit.weights import Allocate, Array, Weights, glorot

from . import jets
from .scaling import Scaling
from .settings import Model

CHUNK_POINTS = 1024  # keeps a prediction's layers in the cache


class FlowModel:
    def __init__(
        self, allocate: Allocate, settings: Model, scaling: Scaling, dtype: DTypeLike = np.float32
    ) -> None:
        hidden = [settings.neurons] * (settings.layers - 1)
        widths = [settings.in_channels, *hidden, settings.out_channels]
        nodes, shapes = dense("fields", "points", widths, jets.Tanh())
        self._residual = [settings.residual and 0 < i < len(hidden) for i in range(settings.layers)]
        nodes[::2] = [
            node._replace(operator=jets.Dense(residual))
            for node, residual in zip(nodes[::2], self._residual, strict=True)
        ]
        self.scaling = scaling
        self.weights = Weights(allocate, shapes, dtype)
        self.on_jets = Network(nodes, "points", "fields", self.weights.tensors, shapes)

    def randomise(self, rng: np.random.Generator) -> None:
        for matrix, _ in _pairs(self.weights.tensors):
            matrix[...] = glorot(rng, matrix.shape)

    def layers(self) -> list[tuple[Array, Array]]:
        """Each layer's matrix and bias. A residual layer's matrix has the identity added."""
        return [
            (matrix + np.eye(len(matrix), dtype=matrix.dtype) if residual else matrix, bias)
            for (matrix, bias), residual in zip(
                _pairs(self.weights.tensors), self._residual, strict=True
            )
        ]

    def __call__(self, points: Array) -> Array:
        *hidden, (last_matrix, last_bias) = self.layers()
        outputs = np.empty((len(points), len(last_bias)), last_bias.dtype)
        for start in range(0, len(points), CHUNK_POINTS):
            chunk = slice(start, start + CHUNK_POINTS)
            a = self.scaling.inputs(points[chunk])
            for matrix, bias in hidden:
                a = np.tanh(a @ matrix + bias)
            outputs[chunk] = a @ last_matrix + last_bias
        return self.scaling.fields(outputs)


def _pairs(tensors: Mapping[str, Array]) -> list[tuple[Array, Array]]:
    arrays = list(tensors.values())
    return list(zip(arrays[::2], arrays[1::2], strict=True))
