"""The settings and their limits. Their defaults are in program.toml."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

import meshd
from meshd.programs.kit.settings import Count, Positive, Share, as_widths, checked
from meshd.programs.kit.shards import ShardCount

FINAL_RATE_SHARE = 0.1
MAX_EPISODE_STEPS = 100_000
MAX_VALUES = 2**26  # in any one thing whose size is a product of settings

Weight = Annotated[float, Meta(ge=0, le=1000)]
Width = Annotated[int, Meta(ge=1, le=1024)]


class Settings(Struct, frozen=True):
    env: str
    env_steps: Count
    max_episode_steps: Annotated[int, Meta(ge=0, le=MAX_EPISODE_STEPS)]
    envs: Annotated[int, Meta(ge=1, le=1024)]
    horizon: Annotated[int, Meta(ge=1, le=65_536)]
    shards: ShardCount
    layers: Annotated[tuple[Width, ...], Meta(max_length=8)]
    epochs: Annotated[int, Meta(ge=1, le=1000)]
    batch_size: Count
    learning_rate: Positive
    gamma: Share
    gae_lambda: Share
    clip_range: Annotated[float, Meta(gt=0, le=1)]
    value_weight: Weight
    entropy_weight: Weight
    max_gradient_norm: Positive
    normalise_rewards: bool
    eval_every: Count
    eval_episodes: Annotated[int, Meta(ge=0, le=1000)]

    @property
    def rollout_steps(self) -> int:
        return self.envs * self.horizon

    @property
    def rollouts(self) -> int:
        return max(1, self.env_steps // self.rollout_steps)

    def rate_at(self, step: int) -> float:
        """It falls, or a policy that has nothing left to learn would wander off on noise."""
        return self.learning_rate * max(1 - step / self.rollouts, FINAL_RATE_SHARE)


def read_settings(config: Mapping[str, Any]) -> Settings:
    settings = checked({**config, "layers": as_widths(config["layers"])}, Settings)
    if settings.envs % settings.shards:
        raise meshd.InputError(
            f"the setting 'shards' cannot be {settings.shards}: choose one that divides 'envs' "
            f"({settings.envs})"
        )
    counts = range(1, min(settings.shards, settings.batch_size) + 1)
    return replace(settings, shards=max(n for n in counts if settings.envs % n == 0))


def check_size(what: str, values: int, remedy: str) -> None:
    if values > MAX_VALUES:
        raise meshd.InputError(
            f"{what} would hold {values:,} values, and the limit is {MAX_VALUES:,}: {remedy}"
        )
