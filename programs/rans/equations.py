"""The steady Reynolds-averaged Navier-Stokes equations in two dimensions.

Both methods take `[4, 6, points]`: the value, ∂/∂x, ∂/∂y and Laplacian of u, v, p, uu, uv and vv.
"""

from dataclasses import dataclass

import numpy as np

from meshd.programs.kit.weights import Array

U, V, P, UU, UV, VV = range(6)
VELOCITY = slice(U, P)


@dataclass(frozen=True)
class Equations:
    viscosity: float
    density: float

    def residuals(self, fields: Array) -> Array:
        """Of momentum along x, momentum along y, and continuity."""
        f, f_x, f_y, laplacian = fields
        nu, rho = self.viscosity, self.density
        transport = f[U] * f_x[VELOCITY] + f[V] * f_y[VELOCITY] - nu * laplacian[VELOCITY]
        return np.array([
            transport[U] + f_x[P] / rho + f_x[UU] + f_y[UV],
            transport[V] + f_y[P] / rho + f_x[UV] + f_y[VV],
            f_x[U] + f_y[V],
        ])  # fmt: skip

    def backward(self, fields: Array, d_residuals: Array) -> Array:
        """The gradient by `fields`, given that by the residuals."""
        f, f_x, f_y, _ = fields
        along_x, along_y, continuity = d_residuals
        momentum = d_residuals[VELOCITY]
        d, d_x, d_y, d_laplacian = gradient = np.zeros_like(fields)

        d[U] = along_x * f_x[U] + along_y * f_x[V]
        d[V] = along_x * f_y[U] + along_y * f_y[V]
        d_x[VELOCITY], d_y[VELOCITY] = momentum * f[U], momentum * f[V]
        d_laplacian[VELOCITY] = -self.viscosity * momentum
        d_x[P], d_y[P] = momentum / self.density
        d_x[UU] = d_y[UV] = along_x
        d_x[UV] = d_y[VV] = along_y
        d_x[U] += continuity
        d_y[V] += continuity
        return gradient
