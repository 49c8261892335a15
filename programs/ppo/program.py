"""Proximal policy optimisation for continuous actions. A step is one rollout with its updates."""

from meshd.programs.kit.extras import need

need("ppo", "gymnasium", "matplotlib", "onnx")

# ruff: noqa: E402
from dataclasses import replace
from pathlib import Path

import numpy as np

import meshd
from meshd.programs.kit.shards import Shards
from meshd.programs.kit.weights import Array, in_memory
from meshd.programs.kit.wording import warn

from .agent import Agent, Batch
from .environment import Environment, Episode
from .episodes import Episodes
from .learner import Learner
from .moments import Moments, clipped
from .rollout import Rollout, assess, collect
from .settings import check_size, read_settings

FIRST_EVALUATION_SEED = 10_000
PICTURED_EPISODES = 8


class Ppo(meshd.Program):
    def __init__(self, ctx: meshd.Context) -> None:
        self.ctx = ctx
        self.settings = settings = read_settings(ctx.config)
        self.env = env = Environment(settings.env, settings.max_episode_steps)
        env.check_determinism()
        widest = max(env.observation_size, env.action_size, sum(settings.layers))
        check_size("a rollout", settings.rollout_steps * widest, "lower 'envs' or 'horizon'")

        self.shards = Shards(ctx, settings.shards)
        self.agent = Agent(ctx.array, env.observation_size, env.action_size, settings.layers)
        self.learner = Learner(ctx, settings, self.shards, self.agent)
        self.episodes = Episodes(ctx, settings, self.shards, env)
        self.returns = Moments(ctx.array, "returns", 1)
        ctx.default_steps(settings.rollouts)

    async def init(self) -> None:
        if self.ctx.rank == 0:
            self._warn_of_hidden_state()
        self.agent.randomise(self.ctx.rng("weights"))
        for shard in self.shards.mine:
            for index in self.episodes.of(shard):
                self.episodes.begin(index, self.ctx.rng(("first episode", index)))
        await self.episodes.share()

    async def step(self) -> None:
        ctx, settings, shards = self.ctx, self.settings, self.shards
        rollouts = [self._collect(shard) for shard in shards.mine]
        await self.episodes.share()
        await self.learner.learn(await self._assess(rollouts))
        # Only now, since the updates had to see the inputs that the rollouts saw.
        await self.agent.observations.add(shards, (r.observations for r in rollouts))

        finished = ctx.step + 1
        ctx.metric("env_steps", finished * settings.rollout_steps)
        ctx.metric("deviation", np.exp(self.agent.log_deviation).mean())
        await self._report_mean("episode_return", [r.episode_returns for r in rollouts])
        if finished in (1, settings.rollouts) or finished % settings.eval_every == 0:
            await self._report_mean("eval_return", [self._evaluate(s) for s in shards.mine])

    async def export(self, folder: Path) -> None:
        if self.ctx.rank != 0:
            return
        from .onnx_file import save_policy
        from .picture import draw

        save_policy(folder / "policy.onnx", self.agent, self.env)
        env_steps = self.ctx.step * self.settings.rollout_steps
        title = f"{self.env.name} after {env_steps:,} environment steps"
        draw(folder / "policy.png", title, [self._play(i) for i in range(PICTURED_EPISODES)])

    def _warn_of_hidden_state(self) -> None:
        if self.env.keeps_state():
            warn(
                self.ctx,
                f"{self.env.name} keeps state across `reset`. Each episode gets a new "
                "instance, so a curriculum or a random stream of its own starts afresh every time. "
                "Let what should vary between episodes follow from `np_random`",
            )
        if self.env.shares_state():
            warn(
                self.ctx,
                f"the instances of {self.env.name} share state, such as a global random generator. "
                "The result depends on -n, and the run cannot recover or resume. Draw only from "
                "`np_random`, and keep all state in the instance",
            )

    def _collect(self, shard: int) -> Rollout:
        return collect(
            self.agent, self.episodes, self.episodes.of(shard), self.env.action_range,
            self.settings.horizon, self.ctx.rng(("rollout", shard)),
        )  # fmt: skip

    async def _assess(self, rollouts: list[Rollout]) -> list[Batch]:
        settings = self.settings
        if settings.normalise_rewards:
            await self.returns.add(self.shards, (r.discounted_returns for r in rollouts))
            scale = self.returns.deviation
            rollouts = [replace(r, rewards=clipped(r.rewards / scale)) for r in rollouts]
        batches = [assess(r, self.agent, settings.gamma, settings.gae_lambda) for r in rollouts]
        advantages = Moments(in_memory, "advantages", 1)
        await advantages.add(self.shards, (b.advantages for b in batches))
        return [b._replace(advantages=advantages.standardise(b.advantages)) for b in batches]

    def _play(self, episode: int) -> Episode:
        return self.env.play("an evaluation episode", FIRST_EVALUATION_SEED + episode, self.agent)

    def _evaluate(self, shard: int) -> Array:
        episodes = range(shard, self.settings.eval_episodes, self.shards.count)
        return np.array([self._play(episode).rewards.sum() for episode in episodes])

    async def _report_mean(self, name: str, by_shard: list[Array]) -> None:
        moments = Moments(in_memory, name, 1)
        await moments.add(self.shards, by_shard)
        if moments.count[0]:
            self.ctx.metric(name, moments.mean[0])
