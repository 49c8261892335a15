"""A Gymnasium environment as the agent sees it: flat observations, and actions around [-1, 1]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box

import meshd
from meshd.programs.kit.weights import Array

from .settings import MAX_EPISODE_STEPS

UNTIMED_EPISODE_STEPS = 1000  # for an environment with no time limit of its own
PROBE_STEPS = 32


class Outcome(NamedTuple):
    observation: Array
    reward: float
    terminated: bool
    truncated: bool


class Episode(NamedTuple):
    observations: Array
    actions: Array  # in the environment's range
    rewards: Array


class ActionRange:
    def __init__(self, low: Array, high: Array) -> None:
        self.low, self.high = low.ravel(), high.ravel()
        self.centre, self.radius = self.high / 2 + self.low / 2, self.high / 2 - self.low / 2

    def __call__(self, actions: Array) -> Array:
        scaled = self.centre + self.radius * np.minimum(np.maximum(actions, -1), 1)
        # Rounding can carry either end just past its bound.
        return np.minimum(np.maximum(scaled, self.low), self.high)


class Environment:
    def __init__(self, name: str, max_episode_steps: int = 0) -> None:
        self.name = name
        env = _make(name, max_episode_steps)
        own_limit = env.spec and env.spec.max_episode_steps
        self.max_episode_steps = min(own_limit or UNTIMED_EPISODE_STEPS, MAX_EPISODE_STEPS)
        if self.max_episode_steps != own_limit:
            env = gymnasium.wrappers.TimeLimit(env, self.max_episode_steps)

        actions = _continuous_actions(name, env.action_space)
        self.action_range = ActionRange(actions.low, actions.high)
        self.action_size, self._action_shape = actions.low.size, actions.shape

        if not env.observation_space.is_np_flattenable:
            raise meshd.InputError(
                f"{name} has observations of no fixed size, {env.observation_space}: "
                "register it with a wrapper that gives a Box"
            )
        self.observation_size = gymnasium.spaces.flatdim(env.observation_space)
        if not isinstance(env.observation_space, Box):
            env = gymnasium.wrappers.FlattenObservation(env)
        self._env = env

    def reset(self, seed: int) -> Array:
        return np.array(self._env.reset(seed=seed)[0], np.float32).ravel()

    def step(self, action: Array) -> Outcome:
        """`action` is in the environment's range. It gets a copy, which it may keep or change."""
        seen, reward, terminated, truncated, _ = self._env.step(
            action.reshape(self._action_shape).copy()
        )
        return Outcome(np.array(seen, np.float32).ravel(), float(reward), terminated, truncated)

    def play(self, seed: int, policy: Callable[[Array], Array], most: int | None = None) -> Episode:
        """One episode, or its first `most` steps. `policy` maps a batch of observations."""
        observation, steps = self.reset(seed), []
        for _ in range(most or self.max_episode_steps):
            action = self.action_range(policy(observation[None])[0])
            outcome = self.step(action)
            steps.append((observation, action, outcome.reward))
            observation = outcome.observation
            if outcome.terminated or outcome.truncated:
                break
        return Episode(*map(np.array, zip(*steps, strict=True)))

    def check_determinism(self) -> None:
        """Refuse now what would otherwise show only in the first recovery."""

        def probe() -> list[bytes]:
            rng = np.random.default_rng(0)
            shape = (1, self.action_size)
            episode = self.play(0, lambda _: rng.standard_normal(shape, np.float32), PROBE_STEPS)
            return [part.tobytes() for part in episode]

        if probe() != probe():
            raise self.not_deterministic()

    def not_deterministic(self) -> meshd.InputError:
        return meshd.InputError(
            f"{self.name} is not deterministic: the same reset seed and actions gave another "
            "episode, so it cannot be replayed after a crash. Draw only from its `np_random`, "
            "and keep nothing across `reset`"
        )


def _make(name: str, max_episode_steps: int) -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make(name, max_episode_steps or None, disable_env_checker=True)
    except gymnasium.error.DependencyNotInstalled as error:
        raise meshd.InputError(f"{name} needs a package that is missing: {error}") from None
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise meshd.InputError(
            f"cannot make the environment {name!r}: {str(error).rstrip('.')}\n"
            "Set 'env' to a Gymnasium id, such as Pendulum-v1, or to MODULE:ID if importing "
            "MODULE registers it"
        ) from None


def _continuous_actions(name: str, space: gymnasium.Space[Any]) -> Box:
    if not isinstance(space, Box) or not np.issubdtype(space.low.dtype, np.floating):
        raise meshd.InputError(
            f"{name} has the actions {space}, and ppo needs continuous ones, not discrete: "
            "choose an environment whose actions are a Box of floats, such as Pendulum-v1"
        )
    if not space.is_bounded():
        raise meshd.InputError(
            f"{name} has unbounded actions, {space}: give its action space finite bounds"
        )
    return space
