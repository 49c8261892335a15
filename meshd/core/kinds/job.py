"""What to publish for a job program: client tasks to all members, and a lease to each idle worker.

Members do not wait for each other, and the view is not committed. So a lost worker is replaced
alone, and only a lost host ends the epoch.
"""

from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec import msgpack

from meshd.core.actions import Reply, Ticket, WriteJobs
from meshd.core.events import Call, Completed, Place, Ready, RunTask, Sample
from meshd.core.faults import Fault
from meshd.core.jobs.job import Job
from meshd.core.jobs.queue import BUDGET_S, OpenLease
from meshd.core.kinds.base import KindDependencies, Verdict
from meshd.core.kinds.task import TaskKind, is_exclusive
from meshd.errors import Error
from meshd.mailbox.tickets import OP_INIT, OP_LEASE, TicketStatus
from meshd.program.kinds import ProgramKind
from meshd.worker.leases import MARK_OF_RETRY, MARK_SHIFT, LeaseReport

MAX_IDLE_CRASHES = 5  # in a row, of a worker that is at no item
_OVERDUE_S = 1.5 * BUDGET_S
_ABANDONED_S = 1.0  # after which an item of a job that has ended is not worth waiting for

_Setting = tuple[int, int]  # a job, and the upper half of its items


class JobKind(TaskKind):
    name = ProgramKind.JOB
    spans_hosts = True
    members_wait = False

    def __init__(self, dependencies: KindDependencies, ready: Ready) -> None:
        super().__init__(dependencies, ready)
        self._jobs = self.origin.jobs
        self._leases: dict[int, OpenLease] = {}  # by serial number
        self._marks: dict[Place, int] = {}
        self._away: set[Place] = set()
        self._faults: dict[OpenLease, tuple[int, Fault]] = {}  # whose tickets have yet to close
        self._idle_crashes: Counter[Place] = Counter()
        self._settings: dict[int, _Setting] = {}  # by rank: what its view has been set up for

    @property
    def wake_at_s(self) -> float:
        return self._jobs.wake_at_s if self.initialised else super().wake_at_s

    @property
    def checkpoint_error(self) -> str | None:
        return self._jobs.write_error if self._leases or self._jobs.has_unwritten else None

    # Epochs and losses.

    def suspend(self) -> None:
        if self.initialised:
            error = Error("a host was lost during the task, which may have run in part")
            self.actions += (Reply(call, error) for call in self._open_calls())
        for held in self._leases.values():
            self._jobs.give_up(held)
        self._leases, self._marks, self._faults, self._settings = {}, {}, {}, {}
        self._away.clear()
        super().suspend()

    def abandon_calls(self) -> list[Call]:
        self._initialised = False  # so that `suspend` answers nobody
        return super().abandon_calls()

    def sampled(self, members: Sequence[Sample], now_s: float) -> dict[Place, str]:
        unwanted = {}
        for rank, member in enumerate(members):
            for node, mark in enumerate(member.marks):
                self._marks[rank, node] = mark % MARK_OF_RETRY
                held, begun = self._lease_at((rank, node))
                if not held or (rank, node) in self._away:
                    continue
                if now_s - held.began_s >= _OVERDUE_S:
                    self._jobs.cut(held, begun)
                if held.job.is_closed and now_s - held.began_s >= _ABANDONED_S:
                    unwanted[rank, node] = "was killed, because its job had ended"
        return unwanted

    def _lease_at(self, place: Place) -> tuple[OpenLease | None, int]:
        """With the count of its items that the worker there has begun."""
        serial, begun = divmod(self._marks.get(place, 0), 1 << MARK_SHIFT)
        held = self._leases.get(serial)
        return (held, begun) if held and held.rank == place[0] else (None, 0)

    def lost(self, place: Place, fault: Fault) -> bool:
        held, begun = self._lease_at(place)
        was_working, self._marks[place] = place not in self._away, 0
        self._away.add(place)
        self._settings.pop(place[0], None)
        if held and was_working:
            self._faults[held] = begun, fault
            self._idle_crashes.pop(place, None)
            return True
        if fault.own:
            self._idle_crashes[place] += 1
        if self._idle_crashes[place] >= MAX_IDLE_CRASHES:
            raise Error(
                f"{fault}\nThat happened {MAX_IDLE_CRASHES} times outside an item, so meshd gave up"
            )
        return was_working and not fault.own

    def joined(self, place: Place) -> None:
        self._away.discard(place)

    # Leases.

    def completed(self, completion: Completed, now_s: float) -> Verdict:
        held = self.tickets.open[completion.ticket].purpose
        if isinstance(held, RunTask) and held.op == OP_INIT:
            self._settings.clear()  # so that a job's setup runs again
        if not isinstance(held, OpenLease):
            return super().completed(completion, now_s)
        self.tickets.complete(completion)
        del self._leases[held.lease.serial]
        if report := _report_in(completion, held):
            self._jobs.reported(held, report, now_s)
            self._idle_crashes.clear()
            self.retries.rested()
        elif blame := self._faults.pop(held, None) or self._blame(completion, held):
            self._jobs.lost(held, *blame, now_s)
            self._settings.pop(held.rank, None)
        else:
            self._jobs.give_up(held)
        return Verdict.GO_ON

    def _blame(self, completion: Completed, held: OpenLease) -> tuple[int, Fault] | None:
        """For a lease that has no report, though its worker lives."""
        if completion.status is TicketStatus.LOST:
            return None
        places = ((held.rank, node) for node in range(self.spec.manifest.nodes))
        begun = next((begun for it, begun in map(self._lease_at, places) if it is held), 0)
        if not begun and not held.lease.setup:
            raise Error(f"rank {held.rank} could not run its items: {completion.text}")
        return begun, Fault(held.rank, None, True, "raised an exception", completion.text)

    def decide(self, now_s: float, running: bool) -> None:
        super().decide(now_s, running)
        if self.initialised:
            self._jobs.end_overdue_jobs(now_s)
            if running and not self._finished and not self._is_wanted_alone:
                self._hand_out(now_s)
        if self._jobs.has_unwritten:
            self.actions.append(WriteJobs())

    @property
    def _is_wanted_alone(self) -> bool:
        """Whether a request that must have the view to itself is open, or is next."""
        return is_exclusive(self._oldest()) or (bool(self.queue) and is_exclusive(self.queue[0]))

    def _hand_out(self, now_s: float) -> None:
        nodes = self.spec.manifest.nodes
        busy = Counter(held.rank for held in self._leases.values())
        busy.update(rank for rank, _ in self._away)
        for rank in range(self.spec.size):
            for _ in range(nodes - busy[rank]):
                job = self._jobs.next_job(rank)
                if not job or not self.tickets.has_room(ranks=(rank,)):
                    break
                if not self._give_lease(job, rank, now_s):
                    break

    def _give_lease(self, job: Job, rank: int, now_s: float) -> bool:
        """A member's nodes share its view, so they are all at rest while that is set up."""
        manifest, known = self.spec.manifest, self._settings.get(rank)
        upper_half = 0 if manifest.job_base is None else (job.value_of(job.next_index) or 0) >> 32
        setting = job.number, upper_half
        others = [held for held in self._leases.values() if held.rank == rank]
        changes_view = setting != known and bool(job.options.setup or manifest.job_base is not None)
        if others and (changes_view or any(held.lease.setup for held in others)):
            return False
        self._settings[rank] = setting
        sets_up = known is None or known[0] != job.number
        held = self._jobs.lease(job, rank, self.spec.size * manifest.nodes, now_s, sets_up=sets_up)
        self._leases[held.lease.serial] = held
        self.tickets.publish(held, Ticket.task(OP_LEASE, 0, msgpack.encode(held.lease)), (rank,))
        return True


def _report_in(completion: Completed, held: OpenLease) -> LeaseReport | None:
    if completion.status is not TicketStatus.OK or completion.response is None:
        return None
    try:
        report = msgpack.decode(completion.response, type=LeaseReport)
    except msgspec.DecodeError:
        return None
    first, indices = held.lease.first, report.results.keys() | report.failures.keys()
    is_sound = (
        0 <= report.count <= held.lease.count
        and report.took_s >= 0
        and len(indices) == len(report.results) + len(report.failures)
        and (not indices or first <= min(indices) <= max(indices) < first + report.count)
    )
    return report if is_sound else None
