"""A model and its training info, ready to train. The program and the session both drive one."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

import meshd
from meshd.programs.kit.losses import cross_entropy, squared_error
from meshd.programs.kit.network import Network, affecting
from meshd.programs.kit.operators import Softmax
from meshd.programs.kit.optimisers import Adam, Sgd
from meshd.programs.kit.weights import Allocate, Array, Weights

from .graph import Graph
from .info import Info
from .model import Model

PREDICTION_ROWS = 1024  # at a time, to bound memory


class Learner:
    """Inputs, targets and outputs are matrices here, whatever shape the model gives a row."""

    def __init__(self, model: Model, info: Info, allocate: Allocate) -> None:
        self._model, self._info = model, info
        self._graph = graph = model.graph
        self.inputs, self.outputs = graph.width(graph.source), graph.width(graph.output)
        if info.batch_size > graph.max_rows:
            raise meshd.InputError(f"`batch_size` can be at most {graph.max_rows:,} for this model")

        scored = _logits(graph) if info.loss == "cross_entropy" else graph.output
        trainable, reaching = _trainable(graph, info.trainable_ops), affecting(graph.nodes, scored)
        self._unreachable = [name for name in trainable if name not in reaching]
        shapes = {name: graph.weights[name].shape for name in trainable if name in reaching}
        self.weights = Weights(allocate, shapes)
        optimiser = Adam if info.optimizer == "adam" else Sgd
        self._optimiser = optimiser(allocate, self.weights.vector)
        self._loss = cross_entropy if info.loss == "cross_entropy" else squared_error

        tensors = graph.constants | graph.weights | self.weights.tensors
        self._scoring = Network(graph.nodes, graph.source, scored, tensors, shapes)
        self._whole = Network(graph.nodes, graph.source, graph.output, tensors, ())
        self._input_shape = (-1, *graph.row_shapes[graph.source])
        self.takes_stacks = self._scoring.takes_stacks and len(self._input_shape) == 2

    def init(self) -> None:
        for name, tensor in self.weights.tensors.items():
            tensor[...] = self._graph.weights[name]

    @property
    def updates(self) -> int:
        return int(self._optimiser.updates[0])

    @property
    def info(self) -> Info:
        return replace(self._info, steps=self._info.steps + self.updates)

    def warnings(self) -> list[str]:
        found = self._model.warnings + [
            f"{name!r} cannot reach the loss, so it is not trained" for name in self._unreachable
        ]
        if not self.weights.size:
            found.append("no weight is trained: `trainable_ops` also counts operators without any")
        return found

    @np.errstate(all="ignore")  # what is not finite is dealt with by `update`
    def score(
        self, x: Array, y: Array, gradients: Mapping[str, Array] | None = None
    ) -> tuple[float, Array]:
        """The rows' summed loss, and what it was taken of. Its gradients are written, if wanted."""
        values = self._scoring.forward(x.reshape(self._input_shape))
        scores = values[self._scoring.output]
        loss, dy = self._loss(flat := scores.reshape(y.shape), y)
        if gradients is not None:
            self._scoring.backward(values, dy.reshape(scores.shape), gradients)
        return loss, flat

    @np.errstate(all="ignore")
    def score_stack(
        self, x: Array, y: Array, gradients: Mapping[str, Array]
    ) -> tuple[Array, Array]:
        """As `score` would each of a stack of batches, in far fewer calls. See `takes_stacks`."""
        values = self._scoring.forward(x)
        losses, dy = self._loss(scores := values[self._scoring.output], y, stacked=True)
        self._scoring.backward(values, dy, gradients)
        return losses, scores

    def divisor(self, rows: int) -> int:
        """Of a batch's summed loss."""
        return 1 if self._info.reduction == "sum" else rows

    @np.errstate(all="ignore")
    def update(self, summed_gradient: Array, rows: int) -> bool:
        """False, with nothing changed, if the gradient is not finite or is too large."""
        gradient = summed_gradient / self.divisor(rows)
        return self._optimiser.update(gradient, self._info.learning_rate)

    def pieces(self, rows: Array) -> list[Array]:
        """Any number of rows, in batches that are not too large to run."""
        length = min(PREDICTION_ROWS, self._graph.max_rows)
        return [rows[start : start + length] for start in range(0, len(rows), length)]

    @np.errstate(all="ignore")
    def predict(self, x: Array) -> Array:
        outputs = [self._whole(piece.reshape(self._input_shape)) for piece in self.pieces(x)]
        return np.concatenate(outputs).reshape(len(x), self.outputs)

    def export(self, path: Path, metadata: Mapping[str, str]) -> None:
        self._model.save(path, self.weights.tensors, {**self.info.metadata(), **metadata})


def _trainable(graph: Graph, last_ops: int) -> list[str]:
    if last_ops == -1:
        return list(graph.weights)
    used = {name for node in graph.nodes[::-1][:last_ops] for name in node.inputs}
    return [name for name in graph.weights if name in used]


def _logits(graph: Graph) -> str:
    """A last Softmax is folded into the loss, where a probability of 0 does no harm."""
    name, axis = graph.output, -1
    if (node := graph.last_node()) and isinstance(node.operator, Softmax):
        name, axis = node.inputs[0], node.operator.axis
    if graph.width(name) < 2 or (0, *graph.row_shapes[name])[axis] != graph.width(name):
        raise meshd.InputError(
            "cross_entropy needs one output for each of two or more classes, and the model gives "
            f"{list(graph.row_shapes[graph.output])} for a row: set loss=mse"
        )
    return name
