"""Leading a group: a daemon for it alone, whose disk is on two hosts."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import trio
from msgspec.structs import replace

from meshd.cluster import messages
from meshd.cluster.lead_crew import LeadCrew
from meshd.cluster.mirror import STATE, Mirror
from meshd.cluster.network import SILENCE_S, Unreachable
from meshd.cluster.peers import Deposed
from meshd.cluster.records import ClusterState, GroupRecord, HostId, place
from meshd.cluster.store import EtcdAway
from meshd.control.dispatch import Dispatcher
from meshd.core.actions import Action
from meshd.core.events import Event
from meshd.core.group import Group
from meshd.daemon.crew import Crew, Supplies
from meshd.daemon.machine import Machine, Result
from meshd.daemon.service import Options, open_daemon
from meshd.errors import Error
from meshd.mailbox.region import Budget
from meshd.program.spec import Spec
from meshd.relay.links import Links

if TYPE_CHECKING:
    from meshd.cluster.cluster import Cluster

SECOND_HOST_S = 30.0  # how long an acknowledgement waits for one
_SHUNNED_S = 60.0
_RETRY_S = 0.2


class Lead:
    def __init__(self, cluster: "Cluster", record: GroupRecord, *, loading: bool) -> None:
        self.cluster = cluster
        self.record = record
        self.loading = loading
        self.together = False  # a program without steps has no commits to move its ranks by
        self.crews: list[LeadCrew] = []  # two during an upgrade
        self.dispatcher: Dispatcher | None = None
        self.opened, self.ended = trio.Event(), trio.Event()
        self._folder = cluster.folder_of(record.id)
        self._scope = trio.CancelScope()
        self._callers: list[trio.CancelScope] = []
        self._mirrors: dict[HostId, Mirror] = {}
        self._mirroring = trio.Lock()
        self._shunned: dict[str, float] = {}  # hosts that etcd hears and we do not, until when
        self._nudged = trio.Event()

    async def run(self) -> None:
        cluster = self.cluster
        options = Options(
            cluster.programs, self._folder / STATE, spares=cluster.spares,
            look_up=cluster.readings.view_of,
            machine=_MirroredMachine(self),
        )  # fmt: skip
        try:
            with self._scope:
                async with (
                    open_daemon(cluster.log, options) as daemon,
                    trio.open_nursery() as tasks,
                ):
                    self.dispatcher = Dispatcher(daemon, cluster.log)
                    self.opened.set()
                    tasks.start_soon(self._keep_a_deputy)
                    await self._keep_ranks_placed()
        except* Error as errors:
            cluster.log.log(self.record.name, f"cannot lead it: {errors.exceptions[0]}")
            await trio.sleep(SILENCE_S)
        finally:
            self.end()
            self.opened.set()
            self.ended.set()

    @property
    def reads(self) -> list[str]:
        return [name for crew in self.crews for name in crew.spec.manifest.reads]

    def end(self) -> None:
        self.dispatcher = None
        for scope in (self._scope, *self._callers):
            scope.cancel()

    @contextmanager
    def serving(self) -> Iterator[Dispatcher]:
        """The block ends with Unreachable if the lead does."""
        if not self.dispatcher:
            raise Deposed(f"host {self.cluster.name} does not lead {self.record.name}")
        with trio.CancelScope() as scope:
            self._callers.append(scope)
            try:
                yield self.dispatcher
                return
            finally:
                self._callers.remove(scope)
        raise Unreachable(f"host {self.cluster.name} no longer leads {self.record.name}")

    # The record.

    def follow(self, census: ClusterState) -> None:
        record = census.groups.get(self.record.name)
        if not record or (record.id, record.term) != (self.record.id, self.record.term):
            return self.end()
        if self.record.deputy and not record.deputy:
            self.cluster.log.log(record.name, "no other host is left to hold a copy")
        self.record = record
        for crew in self.crews.copy():
            crew.follow_placement()
        self._nudge()

    def shun(self, host: str) -> None:
        self.cluster.log.log(self.record.name, f"host {host} is out of reach")
        self._shunned[host] = trio.current_time() + _SHUNNED_S
        self._nudge()

    def _nudge(self) -> None:
        self._nudged.set()
        self._nudged = trio.Event()

    def _others(self, census: ClusterState) -> list[str]:
        now_s, fit = trio.current_time(), census.fit_for(self.record.build)
        return [h for h in fit if h != self.cluster.name and self._shunned.get(h, 0) <= now_s]

    async def _change(self, census: ClusterState, record: GroupRecord | None) -> bool:
        """`census` must be the one that `follow` has just been given."""
        directory = self.cluster.directory
        done = await directory.change(census, self.record.name, record)
        self.follow(directory.census)
        return done

    def _current(self) -> ClusterState:
        census = self.cluster.directory.census
        if census.groups.get(self.record.name) != self.record:
            self.follow(census)
        return census

    async def _keep_ranks_placed(self) -> None:
        while self.dispatcher:
            census, nudged, wait_s = self._current(), self._nudged, math.inf
            await trio.lowlevel.checkpoint_if_cancelled()
            hosts = [] if self.together else self._others(census)
            placement = place(self.record.placement, self.cluster.name, hosts)
            try:
                if (
                    not self.loading and not self.dispatcher.seats()
                ):  # its load failed, or was cut short
                    await self._change(census, None)
                elif placement == self.record.placement or not census.has(self.record.leader):
                    pass
                elif self.cluster.directory.settling and not self.together:
                    wait_s = _RETRY_S
                else:
                    await self._change(census, replace(self.record, placement=placement))
            except EtcdAway:
                wait_s = _RETRY_S
            with trio.move_on_after(wait_s):
                await nudged.wait()

    def loaded(self) -> None:
        self.loading = False
        self._nudge()

    # The deputy.

    async def _keep_a_deputy(self) -> None:
        while True:
            census, nudged = self._current(), self._nudged
            if not census.has(self.record.deputy) and (self.record.deputy or self._others(census)):
                with suppress(Error):
                    await self.replicate()
            with trio.move_on_after(math.inf if self.record.deputy else _SHUNNED_S):
                await nudged.wait()

    async def replicate(self) -> None:
        """Return once the deputy has the folder as it is now, or etcd knows that there is none."""
        reason, began_s = "none has answered", trio.current_time()
        with trio.move_on_after(SECOND_HOST_S):
            async with self._mirroring:
                while True:
                    census = self._current()
                    await trio.lowlevel.checkpoint_if_cancelled()
                    deputy = self._choose_deputy(census)
                    try:
                        if await self._hand_to(deputy):
                            return
                    except Deposed:
                        self.end()
                    except Error as error:
                        reason = str(error)
                        if (
                            deputy
                            and not isinstance(error, EtcdAway)
                            and trio.current_time() > began_s + SILENCE_S
                        ):
                            self.shun(deputy.name)
                    await trio.sleep(_RETRY_S)
        raise Error(f"no second host holds it: {reason}")

    def _choose_deputy(self, census: ClusterState) -> HostId | None:
        """One that is out of reach is still better than none: then nothing is acknowledged."""
        fit = [name for name in census.fit_for(self.record.build) if name != self.cluster.name]
        holders = [census.hosts[name].holder for name in self._others(census) or fit]
        return self.record.deputy if self.record.deputy in holders else next(iter(holders), None)

    async def _hand_to(self, deputy: HostId | None) -> bool:
        """A new deputy is named only once it has everything."""
        if deputy:
            record, peers = self.record, self.cluster.peers

            async def send(names: list[str], changed: messages.Files) -> bool:
                return bool(
                    await peers.call(
                        deputy.name, messages.Copy(record.id, record.term, deputy, names, changed)
                    )
                )

            mirror = self._mirrors.get(deputy) or Mirror(self._folder, self.cluster.machine)
            self._mirrors = {deputy: mirror}
            await mirror.update(send)
        census = self._current()
        await trio.lowlevel.checkpoint_if_cancelled()
        return deputy == self.record.deputy or await self._change(
            census, replace(self.record, deputy=deputy)
        )


class _MirroredMachine(Machine):
    checkpoint_gap_s = 0.1

    def __init__(self, lead: Lead) -> None:
        self._lead = lead
        self._machine = lead.cluster.machine

    def budget(self, limit_bytes: int | None) -> Budget:
        return self._lead.cluster.budget

    def make_crew(self, spec: Spec, supplies: Supplies, on_news: Callable[[], None]) -> Crew:
        return LeadCrew(self._lead, spec, supplies, on_news)

    async def offload(self, chore: Callable[[], Result]) -> Result:
        result = await self._machine.offload(chore)
        await self._lead.replicate()
        return result

    def make_links(
        self, spec: Spec, budget: Budget, last_round: int, ranks: Sequence[int]
    ) -> Links:
        return self._machine.make_links(spec, budget, last_round, ranks)

    def replacing(self, path: Path, partial: Path) -> AbstractContextManager[BinaryIO]:
        return self._machine.replacing(path, partial)

    def sync(self, path: Path) -> None:
        self._machine.sync(path)

    def witness(self, group: Group, heard: list[Event], decided: list[Action]) -> None:
        self._machine.witness(group, heard, decided)
