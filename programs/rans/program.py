"""Solves a steady flow with a network that fits a few labels and obeys the RANS equations."""

from meshd.programs.kit.extras import need

need("rans", "matplotlib", "onnx")

# ruff: noqa: E402
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.optimisers import Adam
from meshd.programs.kit.shards import Shards
from meshd.programs.kit.weights import Array

from .accuracy import SUMS_SHAPE, relative_errors, squared_sums
from .equations import Equations
from .flows import open_flow
from .model import FlowModel
from .objective import Objective
from .scaling import Scaling
from .schedule import Schedule
from .settings import or_else, read_settings


class Rans(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        settings = read_settings(ctx.config)
        physics, batch_size = settings.physics, settings.data.batch_size

        self.flow = flow = open_flow(settings.data, ctx.rng("labels", step=0))
        self.model = FlowModel(ctx.array, settings.model, Scaling.of(flow))
        equations = Equations(or_else(physics.viscosity, flow.case.viscosity), physics.density)
        physics_weight = or_else(physics.weight, flow.case.physics_weight)
        self.objective = Objective(self.model, flow, equations, physics_weight, batch_size)

        self.adam = Adam(ctx.array, self.model.weights.vector, epsilon=1e-8)
        self.weight_decay = settings.optimizer.weight_decay
        self.schedule = Schedule(settings, flow)
        ctx.default_steps(self.schedule.steps)

        self.shards = Shards(ctx, min(settings.shards, batch_size))
        self.parts = self.shards.buffer(self.model.weights.size + 2)  # a gradient, then two losses
        self.gradients = [self.model.weights.split(part) for part in self.parts]

    def init(self) -> None:
        self.model.randomise(self.ctx.rng("weights"))

    async def step(self) -> None:
        ctx = self.ctx
        batch = self.objective.draw(ctx.rng("batch"))
        with np.errstate(all="ignore"):  # what is not finite is skipped and counted
            for index, shard in enumerate(self.shards.mine):
                rows = batch[self.shards.rows(shard, len(batch))]
                self.parts[index, -2:] = self.objective(rows, self.gradients[index])
        total = await self.shards.total(self.parts)
        self.update(total[:-2])

        on_labels, on_physics = total[-2:].tolist()
        ctx.metric("loss", on_labels + self.objective.physics_weight * on_physics)
        ctx.metric("loss_labels", on_labels)
        ctx.metric("loss_physics", on_physics)
        if self.schedule.evaluates(ctx.step):
            await self.evaluate()

    @np.errstate(all="ignore")
    def update(self, gradient: Array) -> None:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * self.model.weights.vector
        if not self.adam.update(gradient, self.schedule.rate(self.ctx.step)):
            self.ctx.count("skipped")

    async def evaluate(self) -> None:
        flow, sums = self.flow, self.shards.buffer(*SUMS_SHAPE, dtype=np.float64)
        with np.errstate(all="ignore"):
            for index, shard in enumerate(self.shards.mine):
                at = flow.unlabelled[self.shards.rows(shard, len(flow.unlabelled))]
                sums[index] = squared_sums(self.model(flow.points[at]), flow.truth[at])
        for name, error in relative_errors(await self.shards.total(sums)).items():
            self.ctx.metric(f"error_{name}", error)

    async def export(self, folder: Path) -> None:
        if self.ctx.rank != 0:
            return
        # Both libraries are slow to import.
        from .onnx_file import save_model
        from .picture import draw

        save_model(folder / "model.onnx", self.model)
        with np.errstate(all="ignore"):
            draw(folder / "fields.png", self.flow, self.model(self.flow.points))
