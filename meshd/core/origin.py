"""Where a group starts from, and what it leaves on disk."""

from dataclasses import dataclass, field

from meshd.core.commits import Commit
from meshd.core.jobs.queue import JobQueue
from meshd.core.journal import Progress
from meshd.core.pacing import CHECKPOINT_GAP_S
from meshd.program.kinds import ProgramKind
from meshd.program.script import Outcome


@dataclass(frozen=True)
class Persistence:
    checkpoints: bool = False
    journal: bool = False
    replicated: bool = False  # it is in a cluster, where a deputy holds a copy of both
    checkpoint_gap_s: float = CHECKPOINT_GAP_S
    is_spread: bool = False  # its ranks may be on several hosts


@dataclass(frozen=True)
class Origin:
    running: bool = True
    paused: bool = False
    unattended: bool = False  # it has no clients, so it cannot wait for anybody's demand
    commit: Commit | None = None
    progress: Progress = field(default_factory=Progress)
    from_journal: bool = False  # so `running` and `progress` are on disk already
    inherited_from: ProgramKind | None = None  # the commit is a predecessor's, of this kind
    counters: tuple[dict[str, int], ...] = ()
    jobs: JobQueue = field(default_factory=JobQueue)  # it shares them with any predecessor
    outcome: Outcome | None = None  # of a script that ended under an earlier daemon
