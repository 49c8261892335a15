"""Operators that carry derivatives by x and y forward, so that one reverse pass suffices.

A jet is `[5, points, width]`. Its parts are the value at labelled points, which need no
derivatives, and at as many collocation points the value, ∂/∂x, ∂/∂y and the Laplacian. The
equations use second derivatives only as their sum, so only that is carried.
"""

import numpy as np

from meshd.programs.kit.operators import Operator
from meshd.programs.kit.weights import Array

PARTS = 5
LABELLED, VALUE, DX, DY, LAPLACIAN = range(PARTS)
VALUES, SLOPES, DERIVATIVES = slice(0, DX), slice(DX, LAPLACIAN), slice(DX, PARTS)


def seed(labelled: Array, collocation: Array, stretch: Array) -> Array:
    """The jet of inputs that are the coordinates, shifted and multiplied by `stretch`."""
    jet = np.zeros((PARTS, *labelled.shape), labelled.dtype)
    jet[LABELLED], jet[VALUE] = labelled, collocation
    jet[DX, :, 0], jet[DY, :, 1] = stretch
    return jet


def _rows(jet: Array) -> Array:
    return jet.reshape(-1, jet.shape[-1])


class Dense(Operator):
    """a w + b, with a itself added if `residual`. A bias has no derivatives."""

    def __init__(self, residual: bool) -> None:
        self._residual = residual

    def forward(self, inputs: list[Array]) -> Array:
        a, w, b = inputs
        z: Array = (_rows(a) @ w).reshape(PARTS, -1, len(b))
        z[VALUES] += b
        if self._residual:
            z += a
        return z

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        a, w, _ = inputs
        if index == 0:
            da: Array = (_rows(dy) @ w.T.copy()).reshape(a.shape)
            return da + dy if self._residual else da
        if index == 1:
            return _rows(a).T @ _rows(dy)
        values = _rows(dy[VALUES])
        return np.ones(len(values), dy.dtype) @ values  # several times faster than a sum


class Tanh(Operator):
    """With t = tanh z and k = 1 - t²: ∇t = k ∇z, and Δt = k Δz - 2 t ∇t·∇z."""

    def forward(self, inputs: list[Array]) -> Array:
        (z,) = inputs
        y = np.empty_like(z)
        t = np.tanh(z[VALUES], out=y[VALUES])[VALUE]
        np.multiply(1 - t * t, z[DERIVATIVES], out=y[DERIVATIVES])
        y[LAPLACIAN] -= 2 * t * (y[DX] * z[DX] + y[DY] * z[DY])
        return y

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        k = 1 - y[VALUES] * y[VALUES]
        dz = np.empty_like(dy)
        np.multiply(k[LABELLED], dy[LABELLED], out=dz[LABELLED])
        np.multiply(k[VALUE], dy[VALUE:], out=dz[VALUE:])

        # k changes with z by -2 t k, and every derivative has it as a factor.
        t, t_x, t_y, t_laplacian = y[VALUE:]
        d_laplacian = dy[LAPLACIAN]
        through_k = t * (dy[DX] * t_x + dy[DY] * t_y + d_laplacian * t_laplacian)
        dz[VALUE] -= 2 * (through_k + d_laplacian * (t_x * t_x + t_y * t_y))
        dz[SLOPES] -= 4 * t * d_laplacian * y[SLOPES]
        return dz
