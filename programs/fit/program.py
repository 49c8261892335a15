"""Trains a dense network on a table, one batch a step."""

from meshd.programs.kit.extras import need

need("fit", "onnx", "matplotlib")

# ruff: noqa: E402
import math
import zlib
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.shards import Shards
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import say, warn

from .batches import Batches
from .dataset import Dataset, read_columns
from .first_release import read_otherwise_today
from .learner import Learner
from .loss_check import LossCheck
from .model import Model
from .predictions import answer
from .settings import choose_info, count_shards, read_settings

MAX_DRAWN_ROWS = 5000


class Fit(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        settings = read_settings(ctx.config, ctx.given)
        restore = not settings.as_first_release
        model = Model.load(Path(settings.model), restore=restore) if settings.model else None
        info = choose_info(ctx.config, ctx.given, model.metadata if model else {})
        columns = read_columns(settings, model)
        self.batches = Batches(ctx, settings, len(columns.inputs), info.batch_size)
        ctx.default_steps(settings.epochs * self.batches.per_epoch)
        self.data = data = Dataset(columns, settings, info.loss, model, self.batches.training)
        if settings.as_first_release and ctx.rank == 0:
            for difference in read_otherwise_today(settings, info.loss, model, data):
                warn(ctx, difference)
        if model is None:
            widths = [data.encoding.width, *settings.layers, data.outputs]
            model = Model.new(widths, ctx.rng("weights", step=0))
        model.encoding = data.encoding
        self.losses = LossCheck(ctx, settings, info.loss, data, self.batches.training)

        self.learner = Learner(model, info, ctx.array)
        self.epoch_tally = ctx.array("epoch_tally", 2, np.float64)  # summed loss, and rows right
        # The runtime watches the model's file, but not the external data beside it.
        self.first_checksum = ctx.array("model_checksum", 1, np.uint32)
        self.checksum = zlib.crc32(b"".join(w.tobytes() for w in model.graph.weights.values()))

        weights = self.learner.weights
        self.shards = Shards(ctx, count_shards(settings, info, weights.size))
        self.parts = self.shards.buffer(weights.size + 2)  # each a gradient, then a tally
        self.gradients = [weights.split(part) for part in self.parts]
        self.stacked_gradients = weights.split(self.parts[: len(self.shards.mine)])

    def init(self) -> None:
        self.learner.init()
        self.first_checksum[0] = self.checksum
        for note in self.data.notes:
            say(self.ctx, note)
        for warning in self.data.warnings + self.learner.warnings():
            warn(self.ctx, warning)

    async def step(self) -> None:
        ctx, learner, shards = self.ctx, self.learner, self.shards
        self.check_model()
        rows = self.batches.rows(ctx.step)
        if learner.takes_stacks and len(shards.mine) > 1 and len(rows) % shards.count == 0:
            self.score_shards_together(rows.reshape(shards.count, -1)[ctx.rank :: ctx.size])
        else:
            self.score_each_shard(rows)
        total = await shards.total(self.parts)

        if not learner.update(total[:-2], len(rows)):
            ctx.count("skipped")
            if learner.updates == ctx.step:
                warn(
                    ctx,
                    f"the gradient of step {ctx.step} is not finite or is too large, and such "
                    f"updates are skipped: {self.losses.remedy}",
                )
        loss, right = total[-2:].tolist()
        self.epoch_tally += loss if math.isfinite(loss) else math.inf, right  # NaNs' bits vary
        ctx.metric("loss", loss / learner.divisor(len(rows)))
        self.losses.after_batch(self.epoch_tally[0], loss / len(rows))
        if (ctx.step + 1) % self.batches.per_epoch == 0:
            await self.end_epoch()

    def score_each_shard(self, rows: Array) -> None:
        for at, shard in enumerate(self.shards.mine):
            if len(mine := rows[self.shards.rows(shard, len(rows))]):
                self.parts[at, -2:] = self.tally(mine, self.gradients[at])
            else:
                self.parts[at] = 0

    def score_shards_together(self, rows: Array) -> None:
        """`rows` has a line for each of our shards. The bits are those of `score_each_shard`."""
        data, parts = self.data, self.parts[: len(rows)]
        expected = data.expected(rows.ravel()).reshape(*rows.shape, -1)
        parts[:, -2], scores = self.learner.score_stack(
            data.inputs.take(rows, 0), expected, self.stacked_gradients
        )
        parts[:, -1] = (scores.argmax(2) == data.labels[rows]).sum(1) if data.classes else 0

    def tally(self, rows: Array, gradients: dict[str, Array] | None = None) -> tuple[float, int]:
        """The rows' summed loss, and how many are given the right class."""
        data = self.data
        loss, scores = self.learner.score(data.inputs.take(rows, 0), data.expected(rows), gradients)
        right = np.count_nonzero(scores.argmax(1) == data.labels[rows]) if data.classes else 0
        return loss, int(right)

    async def end_epoch(self) -> None:
        self.ctx.metric("epoch", epoch := (self.ctx.step + 1) // self.batches.per_epoch)
        self.report("train", means := self.epoch_tally / len(self.batches.training))
        self.losses.after_epoch(epoch, means[0])
        self.epoch_tally[:] = 0
        if len(rows := self.batches.validation):
            tallies = self.shards.buffer(2, dtype=np.float64)
            for at, shard in enumerate(self.shards.mine):
                for piece in self.learner.pieces(rows[self.shards.rows(shard, len(rows))]):
                    tallies[at] += self.tally(piece)
            self.report("validation", await self.shards.total(tallies) / len(rows))

    def report(self, part: str, means: Array) -> None:
        self.ctx.metric(f"{part}_loss", means[0])
        if self.data.classes:
            self.ctx.metric(f"{part}_accuracy", means[1])

    def request(self, body: bytes) -> bytes:
        return answer(body, self.learner, self.data, self.ctx.step)

    async def export(self, folder: Path) -> None:
        self.check_model()
        if self.ctx.rank != 0:
            return
        from .picture import draw

        data, held_out = self.data, len(self.batches.validation)
        self.learner.export(folder / "model.onnx", data.metadata())
        rows = self.batches.validation if held_out else self.batches.training
        rows = rows[:: -(-len(rows) // MAX_DRAWN_ROWS)]
        expected, outputs = data.expected(rows), self.learner.predict(data.inputs[rows])
        expected, outputs = map(data.encoding.raw_outputs, (expected, outputs))
        part = "validation" if held_out else "training"
        draw(folder / "predictions.png", expected, outputs, data.classes, data.target_names, part)

    def check_model(self) -> None:
        if self.first_checksum.item() != self.checksum:
            raise meshd.InputError(
                "the model's weights have changed since this run began: restore them, or start anew"
            )
