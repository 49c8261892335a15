"""One shard's experience in one step, and the advantages that follow from it."""

from dataclasses import dataclass

import numpy as np

from meshd.programs.kit.weights import Array

from .agent import Agent, Batch
from .environment import ActionRange
from .episodes import Episodes


@dataclass(frozen=True)
class Rollout:
    """Arrays start with the axes [time, environment]."""

    observations: Array
    actions: Array  # as drawn, before clipping
    log_probabilities: Array
    rewards: Array
    discounted_returns: Array  # of each episode so far, whose spread is the rewards' scale
    successors: Array  # the observations that followed, before any reset
    terminated: Array
    ended: Array  # by termination or truncation
    episode_returns: Array  # of the episodes that ended


def collect(
    agent: Agent, episodes: Episodes, envs: range, action_range: ActionRange, horizon: int,
    rng: np.random.Generator,
) -> Rollout:  # fmt: skip
    shape, current = (horizon, len(envs)), episodes.observations[envs.start : envs.stop]
    observations, successors = np.empty((2, horizon, *current.shape), np.float32)
    rewards, discounted = np.empty((2, *shape))
    terminated, ended = np.zeros((2, *shape), bool)
    noise = rng.standard_normal((*shape, len(agent.log_deviation)), np.float32)
    actions = np.exp(agent.log_deviation) * noise
    returns = []

    for t in range(horizon):
        observations[t] = current
        actions[t] += agent(current)
        for column, action in enumerate(action_range(actions[t])):
            at, index = (t, column), envs[column]
            outcome = episodes.step(index, action)
            successors[at], rewards[at] = outcome.observation, outcome.reward
            discounted[at] = episodes.discounted[index]
            if outcome.terminated or outcome.truncated:
                terminated[at], ended[at] = outcome.terminated, True
                returns.append(episodes.returns[index])
                episodes.begin(index, rng)

    return Rollout(
        observations, actions, agent.log_probability(noise), rewards, discounted, successors,
        terminated, ended, np.array(returns),
    )  # fmt: skip


@np.errstate(all="ignore")  # what is not finite ends as a skipped update
def assess(rollout: Rollout, agent: Agent, gamma: float, gae_lambda: float) -> Batch:
    """Generalised advantage estimation."""
    shape, rows = rollout.rewards.shape, rollout.rewards.size
    inputs = agent.normalise(rollout.observations.reshape(rows, -1))
    values = agent.critic(inputs).reshape(shape)
    ahead = agent.critic(agent.normalise(rollout.successors.reshape(rows, -1))).reshape(shape)

    # Nothing follows a termination. A truncation only hides what would have.
    advantages: Array = rollout.rewards + gamma * np.where(rollout.terminated, 0, ahead) - values
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += gamma * gae_lambda * np.where(rollout.ended[t], 0, advantages[t + 1])

    advantages = advantages.astype(np.float32).ravel()
    actions, log_probabilities = rollout.actions.reshape(rows, -1), rollout.log_probabilities
    return Batch(
        inputs, actions, log_probabilities.ravel(), advantages, advantages + values.ravel()
    )
