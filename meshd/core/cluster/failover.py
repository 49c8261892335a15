"""One host's part in one group: when it leads, and when it stops.

etcd's record names a leader and a deputy, and the deputy has all that was ever acknowledged. So
the group passes to the first of those two that is alive, which claims it by raising the term with
a compare-and-swap. Leading is then just opening the group's files, as a restarted daemon would.
"""

import math
from enum import Enum, auto

from msgspec.structs import replace

from meshd.core.cluster import messages
from meshd.core.cluster.leadership import RETRY_S, SILENCE_S, Leadership
from meshd.core.cluster.messages import ClusterAction, ClusterEvent
from meshd.core.cluster.state import ClusterState, GroupRecord, HostId, place_ranks
from meshd.core.invariant import invariant


class HostRole(Enum):
    FOLLOWER = auto()
    CANDIDATE = auto()  # it is writing a record that names it
    LEADER = auto()
    STEPPING_DOWN = auto()  # it is closing the group's files
    GONE = auto()  # the group has been unloaded


class Trigger(Enum):
    ITS_TURN = auto()
    WON = auto()
    LOST = auto()
    SUPERSEDED = auto()  # by a later term, by an unload, or by the daemon's end
    STOPPED = auto()
    DELETED = auto()


TRANSITIONS = {
    (HostRole.FOLLOWER, Trigger.ITS_TURN): HostRole.CANDIDATE,
    (HostRole.FOLLOWER, Trigger.DELETED): HostRole.GONE,
    (HostRole.CANDIDATE, Trigger.WON): HostRole.LEADER,
    (HostRole.CANDIDATE, Trigger.LOST): HostRole.FOLLOWER,
    (HostRole.LEADER, Trigger.SUPERSEDED): HostRole.STEPPING_DOWN,
    (HostRole.LEADER, Trigger.STOPPED): HostRole.FOLLOWER,
    (HostRole.STEPPING_DOWN, Trigger.STOPPED): HostRole.FOLLOWER,
}


class Failover:
    def __init__(self, me: HostId, group_id: str) -> None:
        self.role = HostRole.FOLLOWER
        self._me = me
        self._group_id = group_id
        self._actions: list[ClusterAction] = []
        self._observed = messages.Observed(ClusterState(), math.inf)
        self._claim: GroupRecord | None = None
        self._founding = False
        self._leadership: Leadership | None = None
        self._writing = False  # a `WriteRecord` is open, perhaps of an earlier role
        self._not_before_s = 0.0

    def handle(self, batch: list[ClusterEvent], now_s: float) -> list[ClusterAction]:
        """Call this with `Observed` first, and with no events whenever `wake_at_s` comes."""
        for event in batch:
            self._dispatch(event, now_s)
        self._decide(now_s)
        invariant((self.role is HostRole.LEADER) == bool(self._leadership), "only a leader leads")
        actions = self._actions.copy()
        self._actions.clear()
        self._writing |= any(isinstance(action, messages.WriteRecord) for action in actions)
        return actions

    @property
    def wake_at_s(self) -> float:
        if self._leadership:
            return self._leadership.wake_at_s
        if self.role is HostRole.FOLLOWER and self._passes_to_us and not self._writing:
            return max(self._not_before_s, self._observed.settled_at_s)
        return math.inf

    @property
    def _record(self) -> GroupRecord | None:
        return self._observed.state.by_id.get(self._group_id)

    @property
    def _passes_to_us(self) -> bool:
        return self._record is not None and self._observed.state.passes_to(self._record) == self._me

    def _move(self, trigger: Trigger) -> None:
        invariant((self.role, trigger) in TRANSITIONS, f"{trigger} cannot happen to {self.role}")
        self.role = TRANSITIONS[self.role, trigger]
        if self._leadership and self.role is not HostRole.LEADER:
            self._leadership = None

    def _dispatch(self, event: ClusterEvent, now_s: float) -> None:
        match event:
            case messages.Observed():
                self._observed = event
            case messages.CreateGroup(record):
                self._founding = True
                self._claim_leadership(record)
            case messages.RecordWritten():
                self._writing = False
                if self.role is HostRole.CANDIDATE:
                    self._claim_answered(event, now_s)
                elif self._leadership:
                    self._leadership.record_written(event, now_s)
            case messages.LeadingEnded(broke):
                self._move(Trigger.STOPPED)
                pause_s = SILENCE_S if broke else RETRY_S
                self._not_before_s = max(self._not_before_s, now_s + pause_s)
            case messages.Dismissed(for_good):
                if for_good:
                    self._not_before_s = math.inf
                self._step_down()
            case _ if self._leadership:
                self._leadership.handle(event, now_s)

    def _claim_leadership(self, record: GroupRecord) -> None:
        self._move(Trigger.ITS_TURN)
        self._claim = record
        self._actions.append(messages.WriteRecord(self._observed.state, record.name, record))

    def _claim_answered(self, event: messages.RecordWritten, now_s: float) -> None:
        loading, self._founding = self._founding, False
        if event.written and self._claim:
            self._move(Trigger.WON)
            self._leadership = Leadership(self._claim, self._actions)
            self._actions.append(messages.StartLeading(self._claim, loading))
        else:
            self._move(Trigger.LOST)
            self._not_before_s = max(self._not_before_s, now_s + RETRY_S)
        if loading:
            self._actions.append(messages.GroupCreated(event.written, event.error))

    def _step_down(self) -> None:
        if self.role is HostRole.LEADER:
            self._move(Trigger.SUPERSEDED)
            self._actions.append(messages.StopLeading())

    def _decide(self, now_s: float) -> None:
        record = self._record
        if self._leadership:
            if record and record.term == self._leadership.record.term:
                self._leadership.decide(self._observed, record, now_s)
            else:
                self._step_down()
        elif self.role is HostRole.FOLLOWER and record is None:
            self._move(Trigger.DELETED)
            self._actions.append(messages.DiscardFiles())
        elif record and now_s >= self.wake_at_s:
            self._claim_leadership(self._successor_of(record))

    def _successor_of(self, old: GroupRecord) -> GroupRecord:
        """As its deputy, or as a leader that has restarted with its files."""
        hosts = self._observed.state.fit_for(old.build)
        return replace(
            old,
            term=old.term + 1,
            leader=self._me,
            deputy=old.deputy if old.leader == self._me else None,
            placement=place_ranks(old.placement, self._me.name, hosts),
        )


class TermFence:
    """Refuses whatever comes from a leader whose term is over, even before etcd has told us."""

    _REMEMBERED_GROUPS = 4096

    def __init__(self) -> None:
        self._highest: dict[str, float] = {}  # by the group's id

    def admits(self, group_id: str, term: int) -> bool:
        self.raise_to(group_id, term)
        return term >= self._highest[group_id]

    def raise_to(self, group_id: str, term: float) -> None:
        """To infinity, for a group that has been unloaded."""
        self._highest[group_id] = max(term, self._highest.pop(group_id, 0))
        if len(self._highest) > self._REMEMBERED_GROUPS:
            del self._highest[next(iter(self._highest))]
