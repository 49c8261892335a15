"""The episodes under way.

An environment's state is outside the view. Its reset seed and the actions since are inside, on all
members, so any member can rebuild any environment after a launch.
"""

import numpy as np

import meshd
from meshd.programs.kit.shards import Shards
from meshd.programs.kit.weights import Array

from .environment import Environment, Instance, Outcome
from .settings import Settings, check_size


class Episodes:
    def __init__(
        self, ctx: meshd.Context, settings: Settings, shards: Shards, env: Environment
    ) -> None:
        self._settings, self._shards, self._env = settings, shards, env
        envs = settings.envs
        log = (envs, env.max_episode_steps, env.action_size)
        check_size("the log of actions", int(np.prod(log)), "lower 'envs' or 'max_episode_steps'")

        self.seeds = ctx.array("episode.seed", envs, np.int64)
        self.lengths = ctx.array("episode.length", envs, np.int64)
        self.actions = ctx.array("episode.actions", log, env.action_range.low.dtype)
        self.returns = ctx.array("episode.return", envs, np.float64)
        self.discounted = ctx.array("episode.discounted_return", envs, np.float64)
        self.observations = ctx.array(
            "episode.observation", (envs, env.observation_size), np.float32
        )
        self._live: dict[int, Instance] = {}

    def of(self, shard: int) -> range:
        """The environments of a shard."""
        return range(self._settings.envs)[self._shards.rows(shard, self._settings.envs)]

    def begin(self, index: int, rng: np.random.Generator) -> None:
        if index in self._live:
            self._live.pop(index).close()
        self._live[index] = self._new_instance(index)
        seed = int(rng.integers(2**31))  # some environments pass it on as a C int
        self.observations[index] = self._live[index].reset(seed)
        self.seeds[index] = seed
        self.lengths[index] = self.returns[index] = self.discounted[index] = 0

    def step(self, index: int, action: Array) -> Outcome:
        if index not in self._live:
            self._live[index] = self._replay(index)
        outcome = self._live[index].step(action)
        self.actions[index, self.lengths[index]] = action
        self.lengths[index] += 1
        self.returns[index] += outcome.reward
        self.discounted[index] = self._settings.gamma * self.discounted[index] + outcome.reward
        self.observations[index] = outcome.observation
        return outcome

    async def share(self) -> None:
        """Make the arrays equal again, after each member has stepped its own shards."""
        shards = self._shards
        for array in (
            self.seeds, self.lengths, self.actions, self.returns, self.discounted, self.observations
        ):  # fmt: skip
            by_shard = array.reshape(shards.count, -1)
            buffer = shards.buffer(by_shard.shape[1], dtype=array.dtype)
            buffer[: len(shards.mine)] = by_shard[list(shards.mine)]
            by_shard[:] = await shards.gather(buffer)

    def _new_instance(self, index: int) -> Instance:
        return Instance(self._env, f"a training episode in environment {index}")

    def _replay(self, index: int) -> Instance:
        instance = self._new_instance(index)
        observation, total = instance.reset(int(self.seeds[index])), 0.0
        for action in self.actions[index, : self.lengths[index]]:
            observation, reward, _, _ = instance.step(action)
            total += reward
        if total != self.returns[index] or (observation != self.observations[index]).any():
            raise self._env.not_deterministic(
                "If this run resumed a checkpoint, its episodes may come from another version of "
                "the environment, or from an older meshd, which ran many episodes in one instance: "
                "start again with an empty folder"
            )
        return instance
