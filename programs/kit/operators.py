"""The operators of a dense network, named as in ONNX, each with its reverse pass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from meshd.programs.kit.weights import Array, Shape


class Operator(ABC):
    def takes_stacks(self, shapes: list[Shape | None]) -> bool:
        """Whether it also takes a stack of matrices, and gives each the bits that it would get
        alone. `shapes` has those of its inputs that are weights, whose gradients are stacks too."""
        return False

    @abstractmethod
    def forward(self, inputs: list[Array]) -> Array: ...

    @abstractmethod
    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        """The gradient of one input, given that of the output `y`. It changes no argument."""


def _unbroadcast(gradient: Array, shape: Shape) -> Array:
    """Sum over the axes along which an input of this shape was repeated."""
    if gradient.shape == shape:
        return gradient
    if gradient.shape[1:] != shape:
        padded = (1,) * (gradient.ndim - len(shape)) + shape
        axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
        return np.add.reduce(gradient, axes).reshape(shape)
    return np.add.reduce(gradient, 0)


@dataclass(frozen=True)
class Gemm(Operator):
    """alpha a b + beta c, of two matrices and an optional bias."""

    alpha: float = 1.0
    beta: float = 1.0
    transpose_a: bool = False
    transpose_b: bool = False

    def _factors(self, inputs: list[Array]) -> tuple[Array, Array]:
        a, b = inputs[:2]
        return a.T if self.transpose_a else a, b.T if self.transpose_b else b

    def takes_stacks(self, shapes: list[Shape | None]) -> bool:
        a, b, *bias = shapes
        if a is not None or b is None or self.transpose_a:
            return False
        return all(it == (b[not self.transpose_b],) for it in bias)

    def forward(self, inputs: list[Array]) -> Array:
        a, b = self._factors(inputs)
        y: Array = a @ b
        if self.alpha != 1:
            y *= self.alpha
        if len(inputs) == 3:
            y += inputs[2] if self.beta == 1 else self.beta * inputs[2]
        return y

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        a, b = self._factors(inputs)
        if index == 0:
            gradient = b @ dy.T if self.transpose_a else dy @ b.T
        elif index == 1:
            gradient = dy.swapaxes(-1, -2) @ a if self.transpose_b else a.swapaxes(-1, -2) @ dy
        elif dy.ndim == 3:
            gradient = np.add.reduce(dy, 1)
        else:
            gradient = _unbroadcast(dy, inputs[2].shape)
        scale = self.beta if index == 2 else self.alpha
        return gradient if scale == 1 else scale * gradient


class MatMul(Operator):
    def forward(self, inputs: list[Array]) -> Array:
        return inputs[0] @ inputs[1]

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        a, b = inputs
        if b.ndim == 1:
            b, dy = b[:, None], dy[..., None]
        if a.ndim == 1:
            a, dy = a[None], dy[..., None, :]
        gradient = a.swapaxes(-1, -2) @ dy if index else dy @ b.swapaxes(-1, -2)
        return _unbroadcast(gradient, (a, b)[index].shape).reshape(inputs[index].shape)


class Add(Operator):
    def forward(self, inputs: list[Array]) -> Array:
        return inputs[0] + inputs[1]

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        return _unbroadcast(dy, inputs[index].shape)


class _Activation(Operator):
    def takes_stacks(self, shapes: list[Shape | None]) -> bool:
        return shapes == [None]


class Relu(_Activation):
    def forward(self, inputs: list[Array]) -> Array:
        return np.maximum(inputs[0], 0)

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        return dy * (y > 0)


class Tanh(_Activation):
    def forward(self, inputs: list[Array]) -> Array:
        return np.tanh(inputs[0])

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        return dy * (1 - y * y)


class Sigmoid(_Activation):
    def forward(self, inputs: list[Array]) -> Array:
        small = np.exp(-np.abs(inputs[0]))  # which cannot overflow
        return np.where(inputs[0] < 0, small, 1) / (1 + small)

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        return dy * y * (1 - y)


@dataclass(frozen=True)
class Softmax(Operator):
    axis: int = -1

    def forward(self, inputs: list[Array]) -> Array:
        y: Array = np.exp(inputs[0] - inputs[0].max(self.axis, keepdims=True))
        y /= y.sum(self.axis, keepdims=True)
        return y

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        return y * (dy - (dy * y).sum(self.axis, keepdims=True))


@dataclass(frozen=True)
class Reshape(Operator):
    """Gives each row of a batch this shape. With none it is Identity."""

    row_shape: Shape | None = None

    def forward(self, inputs: list[Array]) -> Array:
        x = inputs[0]
        return x if self.row_shape is None else x.reshape(len(x), *self.row_shape)

    def backward(self, index: int, dy: Array, y: Array, inputs: list[Array]) -> Array:
        return dy.reshape(inputs[0].shape)
