"""Sparse matrices, `[from][to]`, with the little arithmetic that a graph's layers need."""

from dataclasses import dataclass

import numpy as np

import meshd
from meshd.programs.kit.weights import Array

MAX_WEIGHTS = 1 << 24  # between two nodes


def check_weight_count(count: int) -> None:
    if count > MAX_WEIGHTS:
        raise meshd.InputError(f"it needs {count:,} weights, and the limit is {MAX_WEIGHTS:,}")


@dataclass(frozen=True)
class Sparse:
    """No place occurs twice."""

    shape: tuple[int, int]
    sources: Array
    targets: Array
    values: Array

    @classmethod
    def diagonal(cls, values: Array) -> "Sparse":
        places = np.arange(len(values))
        return cls((len(values), len(values)), places, places, values)

    @classmethod
    def of_dense(cls, matrix: Array) -> "Sparse":
        sources, targets = matrix.nonzero()
        return cls((len(matrix), matrix.shape[1]), sources, targets, matrix[sources, targets])

    @classmethod
    def summed(
        cls, shape: tuple[int, int], sources: Array, targets: Array, values: Array
    ) -> "Sparse":
        places, of_each = np.unique(sources * shape[1] + targets, return_inverse=True)
        totals = np.bincount(of_each, values, len(places)).astype(float)
        return cls(shape, places // shape[1], places % shape[1], totals)

    def dense(self) -> Array:
        check_weight_count(self.shape[0] * self.shape[1])
        matrix = np.zeros(self.shape, self.values.dtype)
        matrix[self.sources, self.targets] = self.values
        return matrix

    def apply(self, vector: Array) -> Array:
        products = vector[self.sources] * self.values
        return np.bincount(self.targets, products, self.shape[1]).astype(float)

    def plus(self, other: "Sparse") -> "Sparse":
        return Sparse.summed(
            self.shape,
            np.concatenate([self.sources, other.sources]),
            np.concatenate([self.targets, other.targets]),
            np.concatenate([self.values, other.values]),
        )

    def then(self, other: "Sparse") -> "Sparse":
        """The product. Each of our entries meets every entry in one row of the other."""
        row_lengths = np.bincount(other.sources, minlength=other.shape[0])
        meetings = row_lengths[self.targets]
        (rows, middle), columns = self.shape, other.shape[1]
        dense_size = max(rows * middle, middle * columns, rows * columns)
        if dense_size <= min(MAX_WEIGHTS, meetings.sum()):
            return Sparse.of_dense(self.dense() @ other.dense())
        check_weight_count(int(meetings.sum()))
        ours = np.arange(len(meetings)).repeat(meetings)
        shifts = row_lengths.cumsum()[self.targets] - meetings.cumsum()
        theirs = np.argsort(other.sources, kind="stable")[shifts[ours] + np.arange(len(ours))]
        products = self.values[ours] * other.values[theirs]
        return Sparse.summed((rows, columns), self.sources[ours], other.targets[theirs], products)
