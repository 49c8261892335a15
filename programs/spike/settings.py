"""The settings and their limits. Their defaults are in program.toml."""

from typing import Annotated

from msgspec import Meta, Struct

from meshd.programs.kit.settings import Positive


class Settings(Struct, frozen=True):
    network: str
    input: str
    dt: Positive
    allocator: str
    max_spikes_per_step: Annotated[int, Meta(ge=0, le=100_000)]
    history: Annotated[int, Meta(ge=0)]
    # A checkpoint that is older than these settings lacks them.
    exporter: str = ""
    rule: str = "auto"
    reset: str = "auto"
