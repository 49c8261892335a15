"""What a group counts for its status, over all of its epochs."""

from collections import Counter
from collections.abc import Mapping

from meshd.core.commits import Commit
from meshd.core.events import Sample
from meshd.core.status import MemberStatus


class Tally:
    def __init__(self, size: int) -> None:
        self.samples: tuple[Sample, ...] = ()  # the last of an epoch that all members had joined
        self.restarts: Counter[int] = Counter()  # by rank
        self.recoveries = 0
        self.last_fault: str | None = None
        self._waited_s = [0.0] * size  # for other members, by rank
        self._waited_before_s = self._waited_s  # in the epochs before this one

    def sampled(self, members: tuple[Sample, ...]) -> None:
        self.samples = members
        waits = zip(self._waited_before_s, members, strict=True)
        self._waited_s = [before_s + member.round_wait_s for before_s, member in waits]

    def end_epoch(self) -> None:
        self._waited_before_s = self._waited_s

    def members(
        self, commit: Commit | None, pids: Mapping[int, int], hosts: Mapping[int, str]
    ) -> list[MemberStatus]:
        return [
            MemberStatus(
                rank=rank,
                host=hosts.get(rank),
                pid=pids.get(rank),
                restarts=self.restarts[rank],
                digest=commit.member_digest(rank, replicated=True) if commit else None,
                local_digest=commit.member_digest(rank, replicated=False) if commit else None,
                counters=self.samples[rank].counters if self.samples else {},
                round_wait_s=round(waited_s, 6),
            )
            for rank, waited_s in enumerate(self._waited_s)
        ]
