"""A Gaussian policy, a critic, and the gradient of PPO's loss."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from meshd.programs.kit.network import Network, dense
from meshd.programs.kit.operators import Tanh
from meshd.programs.kit.weights import Allocate, Array, Weights

from .moments import Moments, clipped
from .settings import Settings, check_size

LOSSES = ("policy_loss", "value_loss", "kl")


class Batch(NamedTuple):
    inputs: Array  # normalised observations
    actions: Array  # as drawn, before clipping
    log_probabilities: Array
    advantages: Array
    targets: Array  # for the critic

    def take(self, rows: Array | slice) -> "Batch":
        return Batch(*[column[rows] for column in self])


class Agent:
    def __init__(
        self, allocate: Allocate, observation_size: int, action_size: int, layers: Sequence[int],
        dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        widths = [observation_size, *layers]
        self.actor_nodes, actor = dense("actor", "inputs", [*widths, action_size], Tanh())
        critic_nodes, critic = dense("critic", "inputs", [*widths, 1], Tanh())
        shapes = actor | critic | {"log_deviation": (action_size,)}
        check_size("the networks", sum(map(math.prod, shapes.values())), "narrow 'layers'")

        self.weights = Weights(allocate, shapes, dtype)
        tensors = self.weights.tensors
        self.actor = Network(self.actor_nodes, "inputs", "actor", tensors, actor)
        self.critic = Network(critic_nodes, "inputs", "critic", tensors, critic)
        self.log_deviation = tensors["log_deviation"]
        self.observations = Moments(allocate, "observations", observation_size)

    def randomise(self, rng: np.random.Generator) -> None:
        for tensor in self.weights.tensors.values():
            if tensor.ndim == 2:
                tensor[:] = rng.normal(0, math.sqrt(2 / max(tensor.shape)), tensor.shape)
        # The first policy is then noise around the middle of the range, whatever it observes.
        _, last_weight, _ = self.actor_nodes[-1].inputs
        self.weights.tensors[last_weight] *= 0.01

    def normalise(self, observations: Array) -> Array:
        return clipped(self.observations.standardise(observations))

    def __call__(self, observations: Array) -> Array:
        """The likeliest actions, before clipping."""
        return self.actor(self.normalise(observations))

    def log_probability(self, noise: Array) -> Array:
        """Of the actions `mean + deviation * noise`, less a constant that cancels in each ratio."""
        return -np.add.reduce(0.5 * noise * noise + self.log_deviation, -1)

    @np.errstate(all="ignore")  # a gradient that is not finite is dealt with later
    def differentiate(
        self, batch: Batch, settings: Settings, into: Mapping[str, Array]
    ) -> tuple[float, float, float]:
        """Write the gradient of the sum over rows of

            -min(ratio A, clip(ratio) A) + value_weight (V - target)² - entropy_weight entropy

        and return the sums of `LOSSES`.
        """
        actor, critic = self.actor.forward(batch.inputs), self.critic.forward(batch.inputs)
        deviation = np.exp(self.log_deviation)
        noise = (batch.actions - actor["actor"]) / deviation
        log_ratio = self.log_probability(noise) - batch.log_probabilities
        ratio = np.exp(log_ratio)
        gain = ratio * batch.advantages
        # Clipping the ratio binds on one side only, which the advantage's sign picks.
        ceiling = batch.advantages + settings.clip_range * np.abs(batch.advantages)
        error = critic["critic"] - batch.targets[:, None]

        by_log_probability = (-gain * (gain <= ceiling))[:, None]
        self.actor.backward(actor, by_log_probability * noise / deviation, into)
        self.critic.backward(critic, 2 * settings.value_weight * error, into)
        by_log_deviation = by_log_probability * (noise * noise - 1) - settings.entropy_weight
        np.add.reduce(by_log_deviation, 0, out=into["log_deviation"])
        return (
            -np.minimum(gain, ceiling).sum(),
            np.vdot(error, error),
            (ratio - 1 - log_ratio).sum(),
        )
