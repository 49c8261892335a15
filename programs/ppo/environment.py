"""A Gymnasium environment as the agent sees it: flat observations, and actions around [-1, 1]."""

import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box

import meshd
from meshd.programs.kit.weights import Array

from .checks import ObservationReader, Unusable, read_flag, read_reward
from .settings import MAX_EPISODE_STEPS

UNTIMED_EPISODE_STEPS = 1000  # for an environment with no time limit of its own
TRIAL, TRIAL_STEPS = "the trial episode", 32
MEND_IT = "Correct the environment, or register it with a wrapper that does"

Policy = Callable[[Array], Array]  # from a batch of observations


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
    """What all episodes share. Each runs in an `Instance` of its own, since some environments, such
    as BipedalWalker, keep state across `reset` that a replay could not rebuild."""

    def __init__(self, name: str, max_episode_steps: int = 0) -> None:
        self.name, self._asked_steps = name, max_episode_steps
        env = _make(name, max_episode_steps)
        own_limit = env.spec and env.spec.max_episode_steps
        action_space, self.observation_space = env.action_space, env.observation_space
        _close(env)
        self.max_episode_steps = min(own_limit or UNTIMED_EPISODE_STEPS, MAX_EPISODE_STEPS)
        self._needs_limit = self.max_episode_steps != own_limit

        actions = _continuous_actions(name, action_space)
        self.action_range = ActionRange(actions.low, actions.high)
        self.action_size, self.action_shape = actions.low.size, actions.shape

        if not self.observation_space.is_np_flattenable:
            raise meshd.InputError(
                f"{name} has observations of no fixed size, {self.observation_space}: "
                "register it with a wrapper that gives a Box"
            )
        self.observation_size = gymnasium.spaces.flatdim(self.observation_space)

    def make(self) -> gymnasium.Env[Any, Any]:
        env = _make(self.name, self._asked_steps)
        if self._needs_limit:
            return gymnasium.wrappers.TimeLimit(env, self.max_episode_steps)
        return env

    def play(self, purpose: str, seed: int, policy: Policy) -> Episode:
        with closing(Instance(self, purpose)) as instance:
            return instance.play(seed, policy, self.max_episode_steps)

    def check_determinism(self) -> None:
        """Refuse now what would otherwise show only in the first recovery."""
        if self._trials(1) != self._trials(1):
            raise self.not_deterministic()

    def keeps_state(self) -> bool:
        """Whether a short trial shows that an episode depends on the one before it."""
        try:
            first, second = self._trials(2)
        except meshd.InputError:  # of the second, since `check_determinism` has played the first
            return True
        return first != second

    def shares_state(self) -> bool:
        """Whether a short trial shows that one instance disturbs another, as they do if `reset`
        seeds a global generator."""
        with closing(Instance(self, TRIAL)) as one, closing(Instance(self, TRIAL)) as other:
            try:
                disturbed = _trial(one, meanwhile=lambda: _trial(other, seed=1, steps=1))
            except meshd.InputError:  # training names the fault, if it meets it too
                return False
        return [disturbed] != self._trials(1)

    def not_deterministic(self, *other_causes: str) -> meshd.InputError:
        cause = (
            f"{self.name} is not deterministic: the same reset seed and actions gave another "
            "episode, so it cannot be replayed after a crash. Draw only from its `np_random`, "
            "once `reset` has seeded it, and share nothing between instances"
        )
        return meshd.InputError(". ".join([cause, *other_causes]))

    def _trials(self, count: int) -> list[list[bytes]]:
        """The same seed and actions, so many times over, in one new instance."""
        with closing(Instance(self, TRIAL)) as instance:
            return [_trial(instance) for _ in range(count)]


class Instance:
    """A newly made environment. `purpose` names its episode in errors."""

    def __init__(self, environment: Environment, purpose: str) -> None:
        self.environment, self._purpose = environment, purpose
        self._env = environment.make()
        # It closes the environment once, even if this object is dropped without `close`.
        self._finalizer = weakref.finalize(self, _close, self._env)

    def close(self) -> None:
        self._finalizer()

    def reset(self, seed: int) -> Array:
        self._seed, self._steps = seed, 0
        self._read_observation = ObservationReader(self.environment.observation_space)
        result = self._env.reset(seed=seed)
        seen = result[0] if isinstance(result, tuple | list) and result else result
        try:
            return self._read_observation(seen)
        except Unusable as fault:
            raise self._refusal(str(fault)) from None

    def step(self, action: Array) -> Outcome:
        """`action` is in the environment's range. It gets a copy, which it may keep or change."""
        self._steps += 1
        try:
            seen, reward, terminated, truncated, _ = self._env.step(
                action.reshape(self.environment.action_shape).copy()
            )
            return Outcome(
                self._read_observation(seen),
                read_reward(reward),
                read_flag("terminated", terminated),
                read_flag("truncated", truncated),
            )
        except Unusable as fault:
            if np.isnan(action).any():
                raise self._refusal("the policy's action is nan", "Lower 'learning_rate'") from None
            raise self._refusal(str(fault)) from None
        except ValueError as error:
            # Gymnasium's time limit unpacks the result before we see it.
            if "values to unpack (expected 5" not in str(error):
                raise
            raise self._refusal(
                f"`step` must return (observation, reward, terminated, truncated, info): {error}"
            ) from None

    def play(self, seed: int, policy: Policy, most: int) -> Episode:
        """An episode, or its first `most` steps."""
        observation, steps = self.reset(seed), []
        for _ in range(most):
            action = self.environment.action_range(policy(observation[None])[0])
            outcome = self.step(action)
            steps.append((observation, action, outcome.reward))
            observation = outcome.observation
            if outcome.terminated or outcome.truncated:
                break
        return Episode(*map(np.array, zip(*steps, strict=True)))

    def _refusal(self, fault: str, remedy: str = MEND_IT) -> meshd.InputError:
        moment = f"step {self._steps}" if self._steps else "the reset"
        return meshd.InputError(
            f"{self.environment.name}, at {moment} of {self._purpose} (reset seed {self._seed}): "
            f"{fault}. {remedy}"
        )


def _trial(
    instance: Instance, seed: int = 0, steps: int = TRIAL_STEPS,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[bytes]:  # fmt: skip
    """The bits of an episode's start under fixed actions. `meanwhile` runs before each step."""
    rng, shape = np.random.default_rng(0), (1, instance.environment.action_size)

    def policy(_: Array) -> Array:
        meanwhile()
        return rng.standard_normal(shape, np.float32)

    return [part.tobytes() for part in instance.play(seed, policy, steps)]


def _close(env: gymnasium.Env[Any, Any]) -> None:
    # Its episode is over, so a faulty `close` spoils no result.
    with suppress(Exception):
        env.close()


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
            "choose an environment whose actions are a Box of floats, such as "
            f"{_continuous_twin(name)}"
        )
    if not space.is_bounded():
        raise meshd.InputError(
            f"{name} has unbounded actions, {space}: give its action space finite bounds"
        )
    return space


def _continuous_twin(name: str) -> str:
    """Gymnasium has LunarLanderContinuous-v3 beside LunarLander-v3, for example."""
    twin = name.replace("-v", "Continuous-v")
    return twin if twin != name and twin in gymnasium.registry else "Pendulum-v1"
