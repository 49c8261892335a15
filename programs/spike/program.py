"""A spiking network, with one chip to a member. Spikes cross chips in each step's round."""

import zipfile
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.files import writing
from meshd.programs.kit.settings import checked
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import joined, say, warn

from . import picture
from .chip import Chip, count_spikes, lines_of
from .conventions import Conventions, Findings
from .inbox import Inbox
from .messages import MAX_REPLY_NEURONS, WORD
from .network import built_in
from .network_file import read_form
from .probes import readouts
from .settings import Settings
from .stimulus import Stimulus
from .stimulus_file import add_spikes
from .wiring import Wiring

MAX_HISTORY_BYTES = 1 << 30
RASTER_NEURONS = 512


class Spike(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        self.settings = settings = checked(ctx.config, Settings)
        conventions = Conventions(
            settings.dt, settings.exporter, settings.rule, settings.reset,
            narrow_voltage="rule" not in ctx.config,
        )  # fmt: skip
        if settings.network:
            network, self.findings = read_form(Path(settings.network), conventions)
        else:
            conventions.refuse_without_nir()
            network, self.findings = built_in(), Findings()
        rows = add_spikes(network, Path(settings.input), self.findings) if settings.input else 0
        if self.findings.input_shapes and not (rows or settings.history):
            self.findings.warnings.append("the graph is given no input spikes: set input")
        self.wiring = wiring = Wiring(network)
        self.stimulus = Stimulus(wiring)
        chips = wiring.allocate(ctx.size, settings.allocator)
        cores = [core for core, chip in enumerate(chips) if chip == ctx.rank]
        self.spiked = ctx.array("spiked", wiring.neuron_count, wiring.spike_type)
        self.chip = Chip(wiring, cores, lambda *array: ctx.array(*array, local=True))
        self.inbox = Inbox(ctx, wiring, settings.max_spikes_per_step)

        length = self.findings.lag + (rows or max(100, -(-self.stimulus.last_step // 100) * 100))
        if not settings.history:
            ctx.default_steps(length)
        self._make_history(settings.history or (length if ctx.steps is None else ctx.steps))
        self.warned = ctx.array("warned", 2, np.bool_)  # of overflows, and of dropped spikes

    def _make_history(self, steps: int) -> None:
        """Two rings, in which step t has row (t - 1) modulo their length."""
        words = len(self.chip.report.probed)
        if steps * words * WORD.itemsize > MAX_HISTORY_BYTES:
            raise meshd.InputError(
                f"{steps:,} steps of {words:,} probed neurons are past the limit of "
                f"{MAX_HISTORY_BYTES >> 20} MiB; probe less, or keep only the last `history` steps"
            )
        self.probed = self.ctx.array("probed", (max(1, steps), words), WORD)
        self.drawn = slice(None, None, -(-self.wiring.neuron_count // RASTER_NEURONS))
        shape = max(1, min(steps, picture.MAX_STEPS)), len(self.spiked[self.drawn])
        self.raster = self.ctx.array("raster", shape, np.bool_)

    def init(self) -> None:
        for learner in self.chip.synapses.learners:
            learner.weights[:] = learner.bundle.weights
        if quantised := self.findings.errors:
            self.ctx.metric("quantisation_error", max(quantised.values()))
            errors = [f"{error:.2%} in {what}" for what, error in quantised.items()]
            say(self.ctx, f"the largest quantisation errors are {joined(errors)}")
        for note in self.findings.notes:
            say(self.ctx, note)
        for warning in self.findings.warnings:
            warn(self.ctx, warning)

    async def step(self) -> None:
        ctx, chip, report = self.ctx, self.chip, self.chip.report
        lines = lines_of(self.spiked)
        if self.wiring.inputs:
            lines = np.concatenate([lines, self.stimulus.lines_of(ctx.step), self.inbox.turn()])
            lines.sort()
        chip.step(ctx.step, lines)
        if self.inbox.errors:
            self._learn()

        await ctx.allreduce(report.words, out=report.words)
        self.spiked[:] = report.spiked
        self.probed[ctx.step % len(self.probed)] = report.probed
        self.raster[ctx.step % len(self.raster)] = report.spiked[self.drawn]
        ctx.metric("spikes", ctx.count("spikes", count_spikes(report.spiked)))
        if overflows := int(report.overflows[0]):
            ctx.count("overflows", overflows)
            self._warn_once(
                0, f"a current overflowed in step {ctx.step + 1}; see the counter `overflows`"
            )

    def _learn(self) -> None:
        for core, errors in self.inbox.errors.items():
            learners = [it for it in self.chip.synapses.learners if it.bundle.core == core]
            if learners and errors.any():
                rng = self.ctx.rng(("core", core))
                for learner in learners:
                    learner.learn(errors, rng)
            errors[:] = 0

    def request(self, body: bytes) -> bytes:
        """Takes the host's message for the coming step, if any, and gives the last step's."""
        if (neurons := self.probed.shape[1]) > MAX_REPLY_NEURONS:
            raise meshd.InputError(
                f"a reply holds at most {MAX_REPLY_NEURONS:,} probed neurons, and the network has "
                f"{neurons:,}: probe less, or run on input that is known beforehand"
            )
        if body and (dropped := self.inbox.put(body)):
            self.ctx.count("dropped_spikes", dropped)
            limit = self.settings.max_spikes_per_step
            self._warn_once(
                1,
                f"the host's spikes past {limit} in a step are dropped; raise max_spikes_per_step",
            )
        step = self.ctx.step
        return (
            np.array(step % 2**31, WORD).tobytes()
            + self.probed[(step - 1) % len(self.probed)].tobytes()
        )

    async def export(self, folder: Path) -> None:
        if self.ctx.rank != 0:
            return
        rows = self._in_order(self.probed)
        # Not np.savez, which refuses some names.
        with writing(folder / "probes.npz") as file, zipfile.ZipFile(file, "w") as archive:
            for name, readout in readouts(self.wiring).items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, readout.read(rows))
        blocks, spiked = self.wiring.network.blocks, self._in_order(self.raster)
        cores = np.repeat(range(len(blocks)), [block.size for block in blocks])[self.drawn]
        first_step = self.ctx.step - len(spiked) + 1
        picture.draw(folder / "raster.png", spiked, first_step, cores, [b.name for b in blocks])

    def _in_order(self, ring: Array) -> Array:
        step = self.ctx.step
        return ring[np.arange(max(0, step - len(ring)), step) % len(ring)]

    def _warn_once(self, which: int, text: str) -> None:
        if not self.warned[which]:
            self.warned[which] = True
            warn(self.ctx, text)
