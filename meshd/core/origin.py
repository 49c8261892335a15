"""Where a group starts from, and whether it leaves checkpoints behind."""

from dataclasses import dataclass, field

from meshd.core.commits import Commit
from meshd.core.journal import Progress
from meshd.core.pacing import CHECKPOINT_GAP_S


@dataclass(frozen=True)
class Origin:
    commit: Commit | None = None
    progress: Progress = field(default_factory=Progress)
    durable: bool = False
    inherited: bool = False  # the commit comes from a predecessor, and no checkpoint holds it yet
    counters: tuple[dict[str, int], ...] = ()
    checkpoint_gap_s: float = CHECKPOINT_GAP_S
