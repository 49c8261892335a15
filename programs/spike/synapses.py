"""From the lines that carry a spike to the sums that arrive at one chip's neurons.

The work grows with the spikes and their synapses, and never with the size of a matrix.
"""

import numpy as np

from meshd.programs.kit.weights import Allocate, Array

from .form import MAX_SUM
from .neurons import decay_in_place
from .wiring import Bundle

_DENSE_FROM = 1 / 8  # the share of a matrix that is not zero, from which whole rows add faster
_DENSE_WIDTH = 128  # narrower rows are not worth the calls
_FRESH_TRACE = 4096
_LIGHT_SUM = 2**29  # below it, sums are made in 32 bits, which is faster and leaves room for a bias


class Learner:
    """PES on one connection. Weights and trace are state, so they live in the view."""

    def __init__(self, bundle: Bundle, name: str, allocate: Allocate) -> None:
        self.bundle = bundle
        self.weights = allocate(f"{name}.weights", bundle.weights.shape, np.int32)
        self._trace = allocate(f"{name}.trace", (len(bundle.lines),), np.int64)
        rate, decay = (bundle.learning.rate, bundle.learning.decay) if bundle.learning else (0, 0)
        self._rate, self._kept = rate / _FRESH_TRACE, (4096 - decay) / 4096

    def notice(self, sources: Array) -> None:
        decay_in_place(self._trace, self._kept)
        np.add.at(self._trace, sources, _FRESH_TRACE)

    def learn(self, errors: Array, rng: np.random.Generator) -> None:
        change = np.outer(self._rate * self._trace, np.concatenate([-errors, errors]))
        moved = self.weights + np.floor(change + rng.random(change.shape))
        self.weights[:] = moved.clip(-MAX_SUM, MAX_SUM)


class _Sparse:
    """Each line's synapses, padded to whole rows of one width. A line usually needs just one."""

    def __init__(self, synapses: Array, line_count: int) -> None:
        lines, targets, weights = synapses[:, np.argsort(synapses[0], kind="stable")]
        counts = np.bincount(lines, minlength=line_count)
        self.heaviest = int(np.bincount(lines, np.abs(weights)).max(initial=0))  # of any one line
        width = int(
            np.clip(
                2 * len(lines) // max(1, int(np.count_nonzero(counts))), 1, max(1, counts.max())
            )
        )
        self._row_counts = -(-counts // width)
        self._first_rows = np.cumsum(self._row_counts) - self._row_counts
        self._one_each = self._row_counts.max() <= 1
        self._first_rows[counts == 0] = rows = self._row_counts.sum()  # a last row of zeros
        self._targets, self._weights = (  # narrow, since fetching rows is most of the cost
            np.zeros((rows + 1, width), np.min_scalar_type(-1 - np.abs(values).max(initial=0)))
            for values in (targets, weights)
        )
        slots = (self._first_rows * width - np.cumsum(counts) + counts)[lines] + np.arange(
            len(lines)
        )
        self._targets.flat[slots], self._weights.flat[slots] = targets, weights

    def add(self, lines: Array, q: Array) -> None:
        rows = self._first_rows[lines]
        if not self._one_each:
            counts = self._row_counts[lines]
            rows = (rows + counts - counts.cumsum()).repeat(counts)
            rows += np.arange(len(rows))
        if len(q):
            targets, weights = self._targets.take(rows, 0), self._weights.take(rows, 0)
            np.add.at(q, targets.ravel().astype(np.intp), weights.ravel().astype(q.dtype))


class Synapses:
    def __init__(
        self, bundles: dict[int, Bundle], places: dict[int, slice], line_count: int,
        allocate: Allocate,
    ) -> None:  # fmt: skip
        """`bundles` are those that end on this chip, and `places` each core's neurons there."""
        self.learners: list[Learner] = []
        self._size = max((place.stop for place in places.values()), default=0)
        self._dense: list[tuple[int, slice, Array, Learner | None]] = []
        bounds, sparse = [], [np.empty((3, 0), np.int64)]
        for number, bundle in bundles.items():
            place, weights, learner = places[bundle.core], bundle.weights, None
            if bundle.learning:
                self.learners.append(learner := Learner(bundle, f"connection{number}", allocate))
                weights = learner.weights
            elif not _is_worth_whole_rows(bundle):
                pairs = np.nonzero(weights) if bundle.pairs is None else bundle.pairs
                values = weights[tuple(pairs)] if bundle.pairs is None else weights
                sparse.append(
                    np.stack([pairs[0] + bundle.lines.start, pairs[1] + place.start, values])
                )
                continue
            elif np.abs(weights).max() < 2**15:
                weights = weights.astype(np.int16)
            self._dense.append((bundle.lines.start, place, weights, learner))
            bounds += [bundle.lines.start, bundle.lines.stop]
        self._bounds = np.array(bounds, np.int64)
        self._sparse = _Sparse(np.concatenate(sparse, 1), line_count)

    def deliver(self, lines: Array) -> Array:
        """`lines` is sorted, and has a line once for each spike on it."""
        is_light = not self._dense and len(lines) * self._sparse.heaviest < _LIGHT_SUM
        q = np.zeros(self._size, np.int32 if is_light else np.int64)
        self._sparse.add(lines, q)
        if not self._dense:
            return q
        cuts = iter(lines.searchsorted(self._bounds).tolist())
        for (first, place, weights, learner), low, high in zip(
            self._dense, cuts, cuts, strict=True
        ):
            if high > low:
                narrow = weights.itemsize == 2 and high - low < 2**16
                rows = weights.take(lines[low:high] - first, 0)
                q[place] += np.add.reduce(rows, 0, np.int32 if narrow else np.int64)
            if learner:
                learner.notice(lines[low:high] - first)
        return q


def _is_worth_whole_rows(bundle: Bundle) -> bool:
    weights = bundle.weights
    wide = bundle.pairs is None and weights.shape[1] >= _DENSE_WIDTH
    return bool(wide and np.count_nonzero(weights) >= _DENSE_FROM * weights.size)
