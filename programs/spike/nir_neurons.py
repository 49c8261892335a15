"""NIR's neurons, from their equations to what one step does, still in real numbers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

import meshd
from meshd.programs.kit.weights import Array, Shape

from .conventions import SNNTORCH_DT, Conventions
from .nir_file import Node, about
from .nir_layers import spread
from .quantising import decay

NEURONS = {
    "LIF": ("tau", "r", "v_leak", "v_threshold", "v_reset"),
    "CubaLIF": ("tau_syn", "tau_mem", "r", "w_in", "v_leak", "v_threshold", "v_reset"),
    "IF": ("r", "v_threshold", "v_reset"),
    "LI": ("tau", "r", "v_leak"),
    "CubaLI": ("tau_syn", "tau_mem", "r", "w_in", "v_leak"),
    "I": ("r",),
}
_OPTIONAL = {"v_reset": 0.0, "w_in": 1.0}
_TIMES = ("tau_syn", "tau_mem", "tau")
_SLACK = 1e-3  # for times that were worked out in float32
_NEAR = 0.1  # of a time constant: a step this long makes the two rules differ by 5%


@dataclass(frozen=True)
class Dynamics:
    """With x the input, a step does `u += share * gain * x - lost_u * u`, and then
    `v += u + drift - lost_v * v`. Voltages are counted from `origin`."""

    lost_u: Array
    lost_v: Array
    gain: Array
    share: Array
    drift: Array
    origin: Array
    initial_v: Array
    threshold: Array | None  # None if it never spikes


def _parameters(node: Node) -> dict[str, Array]:
    """snnTorch writes a decay of 1 as an infinite time constant, times an infinite factor."""
    return {
        key: node.numbers(key, _OPTIONAL.get(key), finite=key.startswith("v_"))
        for key in NEURONS[node.kind]
    }


def neuron_shape(node: Node, given: Shape | None) -> Shape:
    """A parameter may be one number for all neurons, or for each channel."""
    parameters = _parameters(node)
    own = max(parameters.values(), key=np.size).shape
    if given is None or (math.prod(own) == math.prod(given) and len(own) > len(given)):
        given = own
    for key, values in parameters.items():
        spread(values, given, key)
    return given


def _times(nodes: Mapping[str, Node]) -> Iterator[tuple[str, Array]]:
    """Those that are finite and above 0, with their node's name."""
    for name, node in nodes.items():
        for key, values in _parameters(node).items():
            if key in _TIMES and (times := values[(values > 0) & (values < math.inf)]).size:
                yield name, times


def step_length(nodes: Mapping[str, Node], conventions: Conventions) -> float:
    """In the file's unit of time. Norse 1.1 multiplies its time constants by dt, which leaves them
    all shorter than a step, as none can be under Euler's rule."""
    dt, longest = conventions.dt, max((it.max() for _, it in _times(nodes)), default=math.inf)
    return dt * dt if conventions.exporter == "norse" and longest < dt * (1 - _SLACK) else dt


def dynamics(name: str, node: Node, shape: Shape, conventions: Conventions, dt: float) -> Dynamics:
    each = {key: spread(values, shape, key) for key, values in _parameters(node).items()}
    zero, one = np.zeros(math.prod(shape)), np.ones(math.prod(shape))
    exporter, r, w_in = conventions.exporter, each["r"], each.get("w_in", one)
    lost_u, lost_v = one, zero
    with about(name):
        if "tau_syn" in each:
            lost_u = _lost(each["tau_syn"], dt, conventions, may_be_zero=True)
        if (tau_mem := each.get("tau_mem", each.get("tau"))) is not None:
            lost_v = _lost(tau_mem, dt, conventions, may_be_zero=False)

        share = lost_u
        if tau_mem is None:
            gain = r * (1.0 if exporter else dt)
        elif exporter == "snntorch":
            gain = _times_steps(r, tau_mem, dt)
            share = _times_steps(w_in, each["tau_syn"], dt) if "tau_syn" in each else one
        elif exporter == "sinabs" and node.kind == "LI":  # ExpLeak does not scale its input
            gain = r
        else:
            with np.errstate(invalid="ignore"):
                gain = lost_v * r * w_in
            share = one if exporter == "norse" else lost_u
        if not (np.isfinite(gain) & np.isfinite(share)).all():
            raise meshd.InputError(
                "its r and w_in must be finite; if snnTorch wrote it, set exporter=snntorch"
            )

        v_leak = each.get("v_leak", zero)
        origin = each.get("v_reset", v_leak)
        threshold = each["v_threshold"] - origin if "v_threshold" in each else None
        if threshold is not None and not (threshold > 0).all():
            raise meshd.InputError("it needs v_threshold above v_reset")
    resting = v_leak - origin
    initial_v = resting if exporter == "norse" else zero
    return Dynamics(lost_u, lost_v, gain, share, lost_v * resting, origin, initial_v, threshold)


def _lost(tau: Array, dt: float, conventions: Conventions, *, may_be_zero: bool) -> Array:
    """The share that decays in one step."""
    with np.errstate(divide="ignore"):
        steps = dt / tau
    if conventions.exporter == "snntorch" and conventions.rule == "euler":
        return steps.clip(0, 1)  # as snnTorch clips a decay that it has learned
    if not (tau >= 0 if may_be_zero else tau > 0).all():
        raise meshd.InputError("it needs time constants above 0")
    if conventions.rule == "exact":
        return decay(dt, tau)
    if (short := tau[(tau > 0) & (steps > 1 + _SLACK)]).size:
        raise meshd.InputError(
            f"Euler's rule needs dt to be at most the time constant {short.min():g}, and it is "
            f"{dt:g}: set the dt that the network was made for, or its exporter"
        )
    return steps.clip(0, 1)


def _times_steps(factor: Array, tau: Array, dt: float) -> Array:
    """`factor * dt / tau`, where two infinities cancel."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.isinf(factor) & np.isinf(tau), 1.0, factor * dt / tau)


def doubts(nodes: Mapping[str, Node], conventions: Conventions) -> Iterator[str]:
    """Signs that the settings are not those that the network was made for."""
    dt, exporter = conventions.dt, conventions.exporter
    by_snntorch = [name for name, node in nodes.items() if _has_snntorchs_gain(node)]
    if exporter:
        for name, node in nodes.items():
            if exporter == "snntorch":
                fits = name in by_snntorch
            else:  # the others write an r of 1
                fits = bool((_parameters(node)["r"] == 1).all())
            if not fits:
                yield f"node {name!r} is not as {exporter} writes its neurons: check exporter"
                break
        return
    if by_snntorch and (dt, conventions.rule) != (SNNTORCH_DT, "euler"):
        yield (
            f"node {by_snntorch[0]!r} looks like snnTorch's, which assumes dt={SNNTORCH_DT:g} and "
            "Euler's rule: set exporter=snntorch, or else dt, rule and reset"
        )
    for name, node in nodes.items():
        if node.kind in ("IF", "I") and dt != 1 and (_parameters(node)["r"] == 1).all():
            yield (
                f"node {name!r} takes in only {dt:g} of each weight, since that is dt; Sinabs and "
                "Norse add the whole weight: set exporter, or dt=1"
            )
            break
    shortest, name = min(((it.min(), name) for name, it in _times(nodes)), default=(math.inf, ""))
    if dt > shortest * (1 + _SLACK):
        yield (
            f"dt={dt:g} is longer than the time constant {shortest:.3g} of node {name!r}: set the "
            "dt that the network was made for, or its exporter"
        )
    elif dt > shortest * (_NEAR - _SLACK) and not conventions.rule_is_chosen:
        yield (
            f"dt={dt:g} is near the time constant {shortest:.3g} of node {name!r}, so the result "
            "depends on the rule: set exporter, or rule=exact or rule=euler"
        )


def _has_snntorchs_gain(node: Node) -> bool:
    if node.kind not in ("LIF", "CubaLIF"):
        return False
    each = _parameters(node)
    r, tau = each["r"], each["tau" if node.kind == "LIF" else "tau_mem"]
    return tau.shape == r.shape and np.allclose(r, tau / SNNTORCH_DT, _SLACK, 0)
