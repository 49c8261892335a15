"""The loss: the error on labelled points, plus the residuals on collocation points."""

from collections.abc import Mapping

import numpy as np

from meshd.programs.kit.weights import Array

from . import jets
from .equations import Equations
from .flows import Flow
from .model import FlowModel


class Objective:
    def __init__(
        self, model: FlowModel, flow: Flow, equations: Equations, physics_weight: float,
        batch_size: int,
    ) -> None:  # fmt: skip
        self._network, self._scaling = model.on_jets, model.scaling
        self._equations = equations
        self._batch_size = batch_size
        self.physics_weight = physics_weight

        scaling, labels = model.scaling, flow.truth[flow.labelled]
        self._labelled = scaling.inputs(flow.points[flow.labelled])
        self._collocation = scaling.inputs(flow.points[flow.unlabelled])
        self._known = known = ~np.isnan(labels) & (scaling.deviation > 0)
        self._targets = np.divide(
            labels - scaling.mean, scaling.deviation, out=np.zeros_like(labels), where=known
        )
        self._labels_in_batch = batch_size * max(1, int(known.any(0).sum()))

    def draw(self, rng: np.random.Generator) -> Array:
        """A batch. Each row picks a labelled and a collocation point."""
        counts = len(self._labelled), len(self._collocation)
        return np.stack([rng.integers(count, size=self._batch_size) for count in counts], 1)

    def __call__(self, rows: Array, gradients: Mapping[str, Array]) -> tuple[float, float]:
        """What some rows of a batch add to the loss on labels and to the unweighted loss on
        physics. What they add to the gradient is written to `gradients`."""
        labelled, collocation = rows.T
        values = self._network.forward(
            jets.seed(
                self._labelled[labelled], self._collocation[collocation], self._scaling.stretch
            )
        )
        outputs = values[self._network.output]
        d_outputs = np.empty_like(outputs)
        on_labels, d_outputs[jets.LABELLED] = self._on_labels(outputs[jets.LABELLED], labelled)
        on_physics, d_outputs[jets.VALUE :] = self._on_physics(outputs[jets.VALUE :])
        self._network.backward(values, d_outputs, gradients)
        return on_labels, on_physics

    def _on_labels(self, outputs: Array, labelled: Array) -> tuple[float, Array]:
        error = (outputs - self._targets[labelled]) * self._known[labelled]
        count = self._labels_in_batch
        return float(np.vdot(error, error)) / count, error * (2 / count)

    def _on_physics(self, outputs: Array) -> tuple[float, Array]:
        deviation, count = self._scaling.deviation[:, None], self._batch_size
        fields = np.multiply(outputs.swapaxes(1, 2), deviation, order="C")
        fields[0] += self._scaling.mean[:, None]
        residuals = self._equations.residuals(fields)
        d_fields = self._equations.backward(fields, residuals * (2 * self.physics_weight / count))
        return float(np.vdot(residuals, residuals)) / count, (d_fields * deviation).swapaxes(1, 2)
