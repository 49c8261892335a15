"""A leader's crew: its own ranks, and a line to each host that has the others."""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from meshd.cluster import files, messages
from meshd.cluster.line import Line
from meshd.cluster.network import REDIAL_S, SILENCE_S, Unreachable
from meshd.cluster.peers import Deposed, exchange, result_of
from meshd.cluster.shared_crew import SharedCrew
from meshd.core import actions, events
from meshd.daemon.crew import Supplies
from meshd.errors import Code, Error, InputError, error_for
from meshd.mailbox.region import write_from
from meshd.mailbox.tickets import OP_EXPORT, Status
from meshd.program.spec import Spec
from meshd.text import name_bytes

if TYPE_CHECKING:
    from meshd.cluster.lead import Lead

MAX_VIEWS_BYTES = 256 << 20  # all of a group's, since a few commits of them travel as one message
_LINK_BYTES_PER_S = 100e6  # assumed, to space commits by what they cost to send
_FAREWELL_S = 2.0


class _OutpostLine:
    def __init__(self, hear: Callable[[messages.Dispatch], None]) -> None:
        self.line = Line[messages.Dispatch](messages.Dispatch, hear)
        self.scope = trio.CancelScope()
        self.dismissed = False


class LeadCrew(SharedCrew):
    def __init__(self, lead: "Lead", spec: Spec, supplies: Supplies, on_news: Callable[[], None]):
        super().__init__(lead.cluster, spec, supplies)
        self.spec = spec
        self._lead = lead
        self._on_news = on_news
        self._outposts: dict[str, _OutpostLine] = {}
        self._order = actions.Launch(0, None)
        self._launches = 0
        self._together = False  # as the lead's, which an upgrade's two crews may disagree on
        self._remote_samples: dict[int, events.Sample] = {}
        self._remote_pids: dict[int, int] = {}
        self._export_folder = Path()  # one export is open at a time
        self._landing = trio.Lock()
        lead.crews.append(self)

    # Actions.

    def launch(self, order: actions.Launch) -> None:
        cluster, commit, self._order = self._cluster, order.commit, order
        hosts = (cluster.name,) * self.spec.size if self._together else self._lead.record.placement
        self._launches += 1  # from 1, so that every worker checks the data files on its own host
        order, placing = (
            replace(order, epoch=self._launches),
            messages.Placing(cluster.new_id(), hosts),
        )
        for host in sorted(self._outposts.keys() - set(hosts)):
            self._dismiss_outpost(host)
        self.launch_share(order, placing)

        round, step = (commit.round, commit.step) if commit else (0, 0)
        nodes = (0,) * self.spec.manifest.nodes
        self._remote_pids, self._remote_samples = {}, {}
        for host in sorted(set(hosts) - {cluster.name}):
            views = {}
            for rank in self.placing.ranks_on(host):
                counters = commit.snapshots[rank].counters if commit else {}
                self._remote_samples[rank] = events.Sample(round, step, nodes, nodes, counters, {})
                if commit:
                    region = self._buffers.get(commit.buffer, rank)
                    views[rank] = bytes(region.read(0, commit.snapshots[rank].view_bytes))
            if host not in self._outposts:
                self._outposts[host] = _OutpostLine(partial(self._hear, host))
                cluster.nursery.start_soon(self._keep_line, host, self._outposts[host])
            self._outposts[host].line.send(messages.Launch(self.spec, order, placing, views))

    def make_buffers(self, count: int) -> None:
        if (total := sum(self.view_bytes.values())) > MAX_VIEWS_BYTES:
            raise InputError(
                f"the views need {name_bytes(total)}, and in a cluster a group's may have "
                f"{name_bytes(MAX_VIEWS_BYTES)} in all"
            )
        super().make_buffers(count)
        self._tell_all(messages.MakeBuffers(count))

    def publish(self, order: actions.Publish) -> None:
        if order.op == OP_EXPORT and order.attachment:
            self._export_folder = Path(os.fsdecode(order.attachment))
        self._tell_all(messages.Publish(order))
        super().publish(order)

    def kill(self, place: events.Place) -> None:
        if outpost := self._outposts.get(self.placing.hosts[place[0]]):
            outpost.line.send(messages.Kill(place))
        super().kill(place)

    def release(self) -> None:
        for host in list(self._outposts):
            self._dismiss_outpost(host)
        self._remote_pids = {}
        super().release()

    def close(self) -> None:
        self._lead.crews.remove(self)
        super().close()

    def _tell_all(self, order: messages.Order) -> None:
        for outpost in self._outposts.values():
            outpost.line.send(order)

    def _dismiss_outpost(self, host: str) -> None:
        outpost = self._outposts.pop(host)
        outpost.line.send(messages.Dismiss())
        outpost.dismissed, outpost.scope.deadline = True, trio.current_time() + _FAREWELL_S

    # Events.

    def gather(self) -> list[events.Event]:
        news = super().gather()
        if any(isinstance(event, events.Ready) and event.has_step for event in news):
            self._lead.together = False
        elif self._outposts and any(isinstance(e, events.Ready) for e in news):
            self._together = self._lead.together = True
            self.launch(self._order)
            return [e for e in news if isinstance(e, events.Exited) and e.place[0] == 0]
        return news

    def samples(self) -> dict[int, events.Sample]:
        return super().samples() | self._remote_samples

    def pids(self) -> dict[int, int]:
        return self._remote_pids | super().pids()

    def hosts(self) -> Sequence[str]:
        return self.placing.hosts or self._lead.record.placement

    def out_of_reach(self, host: str) -> None:
        self._lead.shun(host)

    def follow_placement(self) -> None:
        """The lead's record has changed."""
        self._lose([host for host in self._outposts if host not in self._lead.record.placement])

    def _lose(self, hosts: list[str]) -> None:
        for host in hosts:
            self._dismiss_outpost(host)
            self._news += (
                events.Exited((rank, node), -signal.SIGKILL, "", host)
                for rank in self.placing.ranks_on(host)
                for node in range(self.spec.manifest.nodes)
            )
        if hosts:
            self._on_news()

    def _hear(self, host: str, dispatch: messages.Dispatch) -> None:
        if host not in self._outposts:
            return
        match dispatch:
            case messages.Printed(rank, lines):
                self._on_lines(rank, lines)
            case messages.OutOfReach(other):
                self._lead.shun(other)
            case messages.Failed(code, text):
                self._news.append(events.Abort(error_for(Code(code), f"on host {host}: {text}")))
            case messages.News(epoch_id, reports, samples, pids):
                if current := epoch_id == self.placing.epoch_id:
                    self._remote_samples |= samples
                    self._remote_pids |= pids
                for report in reports:
                    if current or isinstance(report, messages.Exited):
                        self._take(host, report)
        if self._news:
            self._on_news()

    def _take(self, host: str, report: messages.Report) -> None:
        event: events.Event = report.event
        match report:
            case messages.Ready(ready, arrays):
                self.arrays[ready.place[0]], self.view_bytes[ready.place[0]] = (
                    arrays,
                    ready.view_bytes,
                )
            case messages.LaunchFailed(failed):
                event = replace(failed, text=f"on host {host}: {failed.text}")
            case messages.Completed(completed, (buffer, view)):
                write_from(self._buffers.get(buffer, completed.rank).fd, memoryview(view))
                event = replace(completed, cost_s=completed.cost_s + len(view) / _LINK_BYTES_PER_S)
            case messages.Completed(completed, None, exported) if exported:
                landing = completed, self._export_folder, exported, self.placing
                return self._cluster.nursery.start_soon(self._land_export, *landing)
        if isinstance(event, events.Exited) or (isinstance(event, events.Completed) and event.text):
            self._news += self.sample()  # which tells the step that it happened in
        self._news.append(event)

    async def _land_export(
        self, event: events.Completed, folder: Path, exported: messages.Files,
        placing: messages.Placing,
    ) -> None:  # fmt: skip
        """No ticket follows an open export, so this completion may be late."""
        machine = self._cluster.machine
        try:
            async with self._landing:
                await machine.offload(partial(files.unpack, folder, exported, machine))
        except Error as error:
            event = replace(event, status=Status.REFUSED, text=str(error))
        if placing == self.placing:
            self._news.append(event)
            self._on_news()

    async def _keep_line(self, host: str, outpost: _OutpostLine) -> None:
        cluster, record, line = self._cluster, self._lead.record, outpost.line
        opening = partial(messages.OpenLine, cluster.new_id(), record.id, record.term, cluster.name)
        opened, heard_s = False, trio.current_time()
        with outpost.scope:
            while True:
                try:
                    with suppress(Unreachable), cluster.directory.relying_on(host):
                        connection = await cluster.peers.dial(host)
                        try:
                            answer = await exchange(
                                connection, opening(line.received if opened else None)
                            )
                            their_count, opened = result_of(answer), True
                            await line.talk(connection, their_count)
                        finally:
                            connection.close()
                        heard_s = trio.current_time()
                except Deposed:
                    return self._lead.end()
                except Error:  # the host has restarted, or has given us up
                    return self._lose([] if outpost.dismissed else [host])
                if outpost.dismissed and opened and not line.backlog:
                    return
                if trio.current_time() > heard_s + SILENCE_S and not outpost.dismissed:
                    heard_s = trio.current_time()
                    self._lead.shun(host)
                await trio.sleep(REDIAL_S)
