"""What a leader decides during its term: where the ranks are, and who the deputy is.

A deputy is named in etcd only once it has all of the group's files. Nothing is acknowledged until
the deputy that etcd names has it, or etcd says that there is none:

    IDLE      a copy is wanted, or the deputy has gone      ->  COPYING, or COPIED with no deputy
    COPYING   the chosen host has the files                 ->  COPIED
              it has not                                    ->  IDLE, to try again
    COPIED    etcd names that host already                  ->  IDLE, and the copy is held
              it does not                                   ->  NAMING
    NAMING    the record was written                        ->  IDLE, and the copy is held
              it was not, or nobody knows                   ->  IDLE, to try again
"""

import math
from enum import Enum, auto

from msgspec.structs import replace

from meshd.core.cluster import messages
from meshd.core.cluster.messages import ClusterAction
from meshd.core.cluster.state import ClusterState, GroupRecord, HostId, even_out, place_ranks
from meshd.core.invariant import invariant

SILENCE_S = 10.0  # after this long without a connection, a host counts as out of reach
SECOND_HOST_S = 30.0  # how long an acknowledgement waits for one
QUARANTINE_S = 60.0  # how long a host that was out of reach gets neither ranks nor the copy
_LONGEST_QUARANTINE_S = 3600.0  # it doubles each time
EVEN_OUT_S = 2.0  # ranks move to a host that has been there for so long
RETRY_S = 0.2


class _Copy(Enum):
    IDLE = auto()
    COPYING = auto()
    COPIED = auto()
    NAMING = auto()


class Leadership:
    def __init__(self, record: GroupRecord, actions: list[ClusterAction]) -> None:
        self.record = record
        self.wake_at_s = math.inf
        self._actions = actions
        self._quarantine: dict[str, float] = {}  # until when, by host
        self._quarantine_s: dict[str, float] = {}  # how long its next lasts, by host
        self._on_one_host = self._may_even_out = False
        self._uneven_since_s = math.inf
        self._size = len(record.placement)
        self._empty = False
        self._writing = False
        self._write_again_s = 0.0

        self._wanted: dict[int, float] = {}  # when each number gives up
        self._copy = _Copy.IDLE
        self._chosen: HostId | None = None
        self._covered: list[int] = []  # the numbers that the copy under way will answer
        self._copy_again_s = 0.0
        self._failing_since_s = math.inf
        self._failure = "none has answered"
        self._deputy_in_doubt = False  # a write that names another may still take effect

    # Events.

    def handle(self, event: messages.LeaderEvent, now_s: float) -> None:
        match event:
            case messages.Emptied():
                self._empty = True
            case messages.Pinned(on_one_host, may_move):
                self._on_one_host, self._may_even_out = on_one_host, may_move
            case messages.Sized(size):
                self._size = size
            case messages.HostSilent(host, seen_from):
                is_ours = host == self.record.leader.name
                self._put_in_quarantine(
                    *((seen_from, host) if is_ours else (host, seen_from)), now_s
                )
            case messages.CopyWanted(number):
                self._wanted[number] = now_s + SECOND_HOST_S
            case messages.FilesCopied(error):
                invariant(self._copy is _Copy.COPYING, "only a copy that was asked for ends")
                self._copy = _Copy.COPIED
                if error:
                    self._copy_failed(error, now_s)

    def record_written(self, event: messages.RecordWritten, now_s: float) -> None:
        self._writing = False
        if not event.written:
            self._write_again_s = now_s + RETRY_S
        if self._copy is _Copy.NAMING:
            self._deputy_in_doubt = bool(event.error) and (event.was_sent or self._deputy_in_doubt)
            if event.written:
                self._copy_is_held()
            else:
                self._try_again(event.error or "etcd's record has changed", now_s)

    def _put_in_quarantine(self, host: str, seen_from: str, now_s: float) -> None:
        if host in self._quarantine:
            return
        link = f"the link between hosts {seen_from or self.record.leader.name} and {host} is down"
        self._actions.append(messages.Announce(f"host {host} is out of reach: {link}"))
        lasts_s = self._quarantine_s.get(host, QUARANTINE_S)
        self._quarantine[host] = now_s + lasts_s
        self._quarantine_s[host] = min(2 * lasts_s, _LONGEST_QUARANTINE_S)

    def _copy_failed(self, reason: str, now_s: float) -> None:
        self._failing_since_s = min(self._failing_since_s, now_s)
        if self._chosen and now_s > self._failing_since_s + SILENCE_S:
            self._put_in_quarantine(self._chosen.name, "", now_s)
            self._failing_since_s = math.inf
        self._try_again(reason, now_s)

    def _try_again(self, reason: str, now_s: float) -> None:
        self._copy, self._failure, self._copy_again_s = _Copy.IDLE, reason, now_s + RETRY_S

    def _copy_is_held(self) -> None:
        self._copy, self._failing_since_s = _Copy.IDLE, math.inf
        for number in self._covered:
            if self._wanted.pop(number, None) is not None:
                self._actions.append(messages.CopyHeld(number))

    # Deciding.

    def decide(self, observed: messages.Observed, record: GroupRecord, now_s: float) -> None:
        if record != self.record:
            if self.record.deputy and not record.deputy:
                self._actions.append(messages.Announce("no other host is left to hold a copy"))
            self.record = record
            self._actions.append(messages.FollowRecord(record))
        self._quarantine = {host: s for host, s in self._quarantine.items() if s > now_s}
        for number in [
            number for number, deadline_s in self._wanted.items() if deadline_s <= now_s
        ]:
            del self._wanted[number]
            error = f"no second host holds it: {self._failure}"
            self._actions.append(messages.CopyHeld(number, error))

        self._keep_ranks_placed(observed, now_s)
        if now_s >= observed.settled_at_s or observed.state.has(record.deputy) or not record.deputy:
            self._keep_a_deputy(observed.state, now_s)
        times = (
            self._write_again_s,
            self._copy_again_s,
            observed.settled_at_s,
            self._uneven_since_s + EVEN_OUT_S,
            *self._wanted.values(),
            *self._quarantine.values(),
        )
        self.wake_at_s = min((at_s for at_s in times if at_s > now_s), default=math.inf)

    def _write(self, state: ClusterState, record: GroupRecord | None, now_s: float) -> bool:
        """False if it has to wait."""
        if self._writing or now_s < self._write_again_s:
            return False
        self._writing = True
        self._actions.append(messages.WriteRecord(state, self.record.name, record))
        return True

    def _others(self, state: ClusterState) -> list[str]:
        return [
            host for host in state.fit_for(self.record.build) if host != self.record.leader.name
        ]

    def _in_reach(self, state: ClusterState) -> list[str]:
        return [host for host in self._others(state) if host not in self._quarantine]

    def _keep_ranks_placed(self, observed: messages.Observed, now_s: float) -> None:
        state, record = observed.state, self.record
        if self._empty:
            self._write(state, None, now_s)
            return
        hosts = [] if self._on_one_host else self._in_reach(state)
        before = [*record.placement, *[None] * self._size][: self._size]
        placement = place_ranks(before, record.leader.name, hosts)
        even = even_out(placement, hosts) if self._may_even_out else placement
        self._uneven_since_s = math.inf if even == placement else min(self._uneven_since_s, now_s)
        if now_s >= self._uneven_since_s + EVEN_OUT_S:
            placement = even
        may_move = self._on_one_host or now_s >= observed.settled_at_s
        if placement != record.placement and may_move and state.has(record.leader):
            self._write(state, replace(record, placement=placement), now_s)

    def _keep_a_deputy(self, state: ClusterState, now_s: float) -> None:
        named = self.record.deputy
        lacks_one = not state.has(named) and bool(named or self._in_reach(state))
        if self._copy is _Copy.IDLE and (self._wanted or lacks_one) and now_s >= self._copy_again_s:
            self._chosen, self._covered = self._choose_deputy(state), list(self._wanted)
            self._copy = _Copy.COPYING if self._chosen else _Copy.COPIED
            if self._chosen:
                self._actions.append(messages.CopyFiles(self._chosen))
        if self._copy is not _Copy.COPIED:
            return
        if self._chosen == named and not self._deputy_in_doubt:
            self._copy_is_held()
            self._keep_a_deputy(state, now_s)  # more may have been wanted meanwhile
        elif self._write(state, replace(self.record, deputy=self._chosen), now_s):
            self._copy = _Copy.NAMING

    def _choose_deputy(self, state: ClusterState) -> HostId | None:
        """One that is out of reach is still better than none: then nothing is acknowledged."""
        names = self._in_reach(state) or self._others(state)
        holders = [state.hosts[name].holder for name in names]
        return self.record.deputy if self.record.deputy in holders else next(iter(holders), None)
