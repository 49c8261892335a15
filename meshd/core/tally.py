"""A group's status, and what it counts for that over all of its epochs."""

from collections import Counter, deque
from collections.abc import Mapping

from meshd.core.commits import Commit
from meshd.core.events import Sample
from meshd.core.kinds.base import Kind
from meshd.core.status import GroupStatus, MemberStatus, State
from meshd.errors import Error
from meshd.relay.links import Link

_SETBACKS_KEPT = 200


class Tally:
    def __init__(self, size: int) -> None:
        self.samples: tuple[Sample, ...] = ()  # the last of an epoch that all members had joined
        self.restarts: Counter[int] = Counter()  # by rank
        self.recoveries = 0
        self.last_fault: str | None = None
        self.setbacks: deque[tuple[int, str]] = deque(maxlen=_SETBACKS_KEPT)  # steps and reasons
        self._waited_s = [0.0] * size  # for other members, by rank
        self._waited_before_s = self._waited_s  # in the epochs before this one

    def sampled(self, members: tuple[Sample, ...]) -> None:
        self.samples = members
        waits = zip(self._waited_before_s, members, strict=True)
        self._waited_s = [before_s + member.round_wait_s for before_s, member in waits]

    def note_setback(self, reason: str) -> None:
        self.setbacks.append((min((it.step for it in self.samples), default=0), reason))

    def end_epoch(self) -> None:
        self._waited_before_s = self._waited_s

    def status(
        self, kind: Kind, state: State, error: Error | None, lateness: tuple[list[int], float],
        pids: Mapping[int, int], fields: dict[str, float], hosts: Mapping[int, str],
    ) -> GroupStatus:  # fmt: skip
        spec, commit, samples = kind.spec, kind.commit, self.samples
        (published, missed), (late, waited_s) = kind.beats, lateness
        step, committed_step = kind.progress(samples)
        return GroupStatus(
            name=spec.name,
            program=spec.manifest.name,
            state=state,
            step=step,
            steps=kind.steps,
            committed_step=committed_step,
            digest=commit.digest if commit else None,
            link=Link.RELAY if len(set(hosts.values())) > 1 else spec.link,
            recoveries=self.recoveries,
            compared_steps=kind.compared_steps,
            warning=kind.warning,
            error=str(error) if error else None,
            last_fault=self.last_fault,
            checkpoint_error=kind.checkpoint_error or kind.pipes.write_error,
            waiting_for=late,
            waited_s=round(waited_s, 1) if late else 0.0,
            published=published,
            missed=missed,
            metrics=samples[0].metrics if samples else {},
            fields=fields,
            members=self._members(commit, pids, hosts),
            script=kind.script_status(error is not None),
            pipes=kind.pipes.status(is_running=state is State.RUNNING),
        )

    def _members(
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
