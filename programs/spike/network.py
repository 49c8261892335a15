"""Building a network from time constants."""

import math
import os
import warnings
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

import meshd
from meshd.programs.kit.files import writing
from meshd.programs.kit.weights import Array

from . import form
from .conventions import Conventions
from .network_file import read_form
from .quantising import THRESHOLD, decay, decays, whole

ERROR_SCALE = 100


def _floats(values: ArrayLike, what: str, *ndims: int) -> Array:
    try:
        numbers = np.asarray(values, float)
    except (TypeError, ValueError):
        raise meshd.InputError(f"{what} must be numbers, in rows of one length") from None
    if numbers.ndim not in ndims:
        raise meshd.InputError(f"{what} cannot have the shape {numbers.shape}")
    return numbers


class Network:
    """Inputs, blocks of neurons, connections and probes, each known by its name.

    A neuron follows `tau_syn du/dt = -u + Σ weight δ(spike)` and `tau_mem dv/dt = -v + u + bias`,
    or without a leak `dv/dt = u + bias`. It spikes when v passes 1.
    """

    def __init__(self, dt: float = 0.001) -> None:
        if not 0 < dt < math.inf:
            raise meshd.InputError(f"dt must be a time above 0, not {dt}")
        self._dt = float(dt)
        self._form = form.Form([])
        self._gains: dict[str, float] = {}  # by block: from a weight to the chip's

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], dt: float = 0.001, *, exporter: str = "",
        rule: str = "auto", reset: str = "auto",
    ) -> "Network":  # fmt: skip
        """From JSON, or from NIR, for which the other arguments are the program's settings."""
        conventions = Conventions(dt, exporter, rule, reset)
        network = cls(conventions.dt)
        network._form, findings = read_form(Path(path), conventions)
        for warning in findings.warnings:
            warnings.warn(warning, stacklevel=2)
        return network

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network as JSON, which the `spike` program reads."""
        with writing(Path(path)) as file:
            file.write(msgspec.json.encode(self._form))

    def add_input(self, name: str, size: int, spikes: ArrayLike = ()) -> None:
        """`spikes` are those known beforehand, as pairs of a step and an index."""
        what = f"the spikes of input {name!r}"
        pairs = whole(_floats(spikes, what, 2 if np.size(np.array(spikes, object)) else 1), what)
        self._form.inputs.append(form.Input(name, int(size), [tuple(pair) for pair in pairs]))

    def add_block(
        self, name: str, size: int, *, tau_syn_s: float = 0.005, tau_mem_s: float | None = 0.02,
        refractory_s: float = 0.0, bias: ArrayLike = 0.0,
    ) -> None:  # fmt: skip
        """Add `size` neurons, which spike when their voltage passes 1. They leak, unless
        `tau_mem_s` is None."""
        dt, what = self._dt, f"block {name!r}"
        for time_s in (tau_syn_s, 1 if tau_mem_s is None else tau_mem_s, refractory_s):
            _floats(time_s, f"a time constant of {what}", 0)
        if not (tau_syn_s >= 0 and refractory_s >= 0 and (tau_mem_s is None or tau_mem_s > 0)):
            raise meshd.InputError(f"block {name!r}: a time constant cannot be negative")
        lost_u, lost_v = decay(dt, tau_syn_s), 0.0 if tau_mem_s is None else decay(dt, tau_mem_s)
        if tau_mem_s is not None and lost_v < 1 / 8192:
            raise meshd.InputError(
                f"{what}: no chip leaks as slowly as tau_mem_s={tau_mem_s}, which is in seconds"
            )
        gain = THRESHOLD * float(lost_v or dt)
        self._gains[name] = gain * float(lost_u) / dt
        block = form.Block(
            name, int(size), **decays(lost_u, lost_v), threshold=THRESHOLD,
            refractory=1 + whole(refractory_s / dt, "refractory_s"),
            bias=whole(gain * _floats(bias, f"{what}: bias", 0, 1), f"{what}: bias"),
        )  # fmt: skip
        self._form.blocks.append(block)

    def connect(
        self, source: str, target: str, weights: ArrayLike, *, learning_rate: float | None = None,
        tau_trace_s: float = 0.01,
    ) -> None:  # fmt: skip
        """`weights[from][to]`. With a `learning_rate`, an error of 1 moves a weight that far for
        each spike that has crossed it."""
        if target not in self._gains:
            raise meshd.InputError(
                f"only a block from add_block takes connections, and {target!r} is none"
            )
        gain, lost = self._gains[target], float(decay(self._dt, tau_trace_s))
        what = f"the weights from {source!r} to {target!r}"
        matrix = gain * _floats(weights, what, 2)
        if (np.abs(matrix) > form.MAX_SUM).any():
            raise meshd.InputError(
                f"{what} would overflow: the largest that fits is {form.MAX_SUM / gain:.3g}"
            )
        connection = form.Connection(source, target, whole(matrix, what))
        if learning_rate is not None:
            rate = float(learning_rate) * gain * lost / ERROR_SCALE
            connection.learning = form.Learning(rate, round(4096 * lost))
        self._form.connections.append(connection)

    def probe(
        self, name: str, block: str, key: Literal["current", "voltage", "spiked"] = "spiked", *,
        weights: ArrayLike | None = None, tau_s: float = 0.0,
    ) -> None:  # fmt: skip
        """`weights[neuron][output]` are applied first, and then a low-pass filter."""
        matrix = (
            None if weights is None else _floats(weights, f"probe {name!r}: weights", 2).tolist()
        )
        self._form.probes.append(form.Probe(name, block, key, matrix, float(tau_s) / self._dt))


def built_in() -> form.Form:
    """Two bursts of input each set a wave running down a chain of three blocks."""
    network, size = Network(), 32
    lanes = np.arange(size)
    bursts = [
        (start + 3 * lane + beat, lane) for start in (5, 150) for lane in lanes for beat in (0, 2)
    ]
    network.add_input("sweep", size, bursts)
    source = "sweep"
    for name in ("first", "second", "third"):
        network.add_block(name, size, refractory_s=0.004, bias=0.5)
        network.connect(source, name, 0.02 * np.maximum(0, 1 - np.abs(lanes - lanes[:, None]) / 2))
        network.probe(source := name, name)
    network.probe("voltage", "third", "voltage")
    return network._form
