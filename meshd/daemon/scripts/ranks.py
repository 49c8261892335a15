"""A script's ranks, their shared memory and their snapshots.

A launch kills the old ranks and waits until they are gone. It then undoes what they did to files,
and only then starts or wakes the new ones. Across hosts the lines come between the first two, so
no host undoes anything while another's old ranks still run, and the hosts then undo in turns.
"""

import math
import os
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from meshd import limits
from meshd.core import actions, events
from meshd.daemon.machine import Machine
from meshd.daemon.scripts.console import Streams
from meshd.daemon.scripts.copies import Copies
from meshd.daemon.scripts.environment import Meeting, environment_of, free_port
from meshd.daemon.scripts.printing import Printing
from meshd.daemon.scripts.processes import Child, RankProcess
from meshd.daemon.scripts.stdin import Stdin
from meshd.daemon.scripts.undo import InTurns, Undo
from meshd.daemon.scripts.unseen import UnseenChanges
from meshd.daemon.terminal import Prompts, Terminal
from meshd.daemon.workers.inspection import Dump, dump_stacks
from meshd.daemon.workers.interface import Share, Subreaper
from meshd.daemon.workers.output import CRASH_REPORT_BYTES, last_words_in
from meshd.daemon.workers.poller import Poller
from meshd.errors import Error
from meshd.mailbox.gauges import STEP
from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.region import Budget, Region
from meshd.program.kinds import ProgramKind
from meshd.program.script import Command, Outcome, outcome_path, read_command
from meshd.program.spec import ScriptOptions, Spec
from meshd.relay.links import Links
from meshd.script import messages
from meshd.script.choices import LOG_BYTES
from meshd.script.redo import TABLE_BYTES
from meshd.script.snapshot.entries import CRASH, STORE
from meshd.worker.assignment import should_spin
from meshd.worker.channel import close_all

_LOG_BYTES = LOG_BYTES + TABLE_BYTES  # a rank's choices, and then its checksums
_DYING_S = 10.0  # how long closing waits for killed processes to be gone


@dataclass(frozen=True)
class ScriptDependencies:
    machine: Machine
    budget: Budget
    subreaper: Subreaper
    streams: Streams
    is_listed: bool  # in a state file, so that it outlasts the daemon
    log: Callable[[str], None]
    on_news: Callable[[], None]  # there is something to gather
    terminal: Terminal | None = None
    command: Callable[[], Command] | None = None  # by default it is read from the image
    wait_for_room: Callable[[], Awaitable[None]] | None = None  # for more output


class _Due(NamedTuple):
    order: actions.LaunchScript
    share: Share | None
    meeting: Meeting
    in_turns: InTurns | None


class ScriptRanks:
    def __init__(self, spec: Spec, dependencies: ScriptDependencies) -> None:
        self._spec = spec
        self._dependencies = dependencies
        self.printing = Printing(dependencies.streams, spec.size)
        self._stdin = Stdin(dependencies.streams.read_stdin)
        self._prompts = Prompts(dependencies.terminal, self._stdin.open_for_a_prompt)
        self._undo, self._unseen = Undo(), UnseenChanges()
        self._poller = Poller()
        self._news: list[events.Event] = []
        self._due: _Due | None = None
        self._chores: list[Callable[[], object]] = []  # for a thread, in order
        self._nap, self._taking_back = trio.CancelScope(), trio.CancelScope()

        self._own_ranks: Sequence[int] = ()
        self._ranks: dict[int, RankProcess] = {}
        self._copies = Copies(
            self._poller, dependencies.subreaper, self._dismiss, self._add_chore,
            lambda event: self._news.append(event),
        )  # fmt: skip
        self._dying: set[Child] = set()
        self._absent: tuple[int, ...] = ()  # the ranks that had ended by the epoch's snapshot
        self._links: Links | None = None
        self._mailboxes: dict[int, Mailbox] = {}
        self._nudges: dict[tuple[int, int], int] = {}  # the last ticket, by rank and op
        self._calls: dict[int, int] = {}  # of the ranks that are not running
        self._memory = ExitStack()
        self._logs: dict[int, Region] = {}

    # The loop.

    async def serve(self) -> None:
        """For as long as the group takes events."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stdin.feed)
            while True:
                if self._chores or self._may_go_on_launching:
                    await self._work()
                else:
                    with trio.CancelScope(deadline=self.printing.due_s) as self._nap:
                        await trio.lowlevel.wait_readable(self._poller)
                self.printing.flush(trio.current_time())
                if self._dependencies.wait_for_room:
                    await self._dependencies.wait_for_room()
                self._dependencies.on_news()

    @property
    def _may_go_on_launching(self) -> bool:
        any_dying = any(isinstance(child, RankProcess) for child in self._dying)
        return bool(self._due) and not any_dying and (not self._links or self._links.is_ready)

    def _add_chore(self, chore: Callable[[], object]) -> None:
        self._chores.append(chore)
        self._nap.cancel()

    async def _work(self) -> None:
        try:
            if self._chores:
                await self._dependencies.machine.disk.offload(self._chores.pop(0))
            elif (due := self._due) and not self._links:
                self._open_epoch(due.share)
            elif due:
                with trio.CancelScope() as self._taking_back:
                    await self._take_back(due.in_turns)
                if self._due is due:
                    self._due = None
                    self._start_ranks(due)
        except (Error, OSError) as error:
            self._due = None
            if isinstance(error, OSError):
                error = Error(f"the system refused what the script needs: {limits.explain(error)}")
            self._news.append(events.Abort(error))

    def gather(self) -> list[events.Event]:
        self._poller.serve()
        if self._may_go_on_launching or self.printing.due_s < self._nap.deadline:
            self._nap.cancel()
        news, self._news = self._news, []
        return news

    # Actions.

    def carry_out(self, action: actions.WorkerAction) -> None:
        match action:
            case actions.Tell(rank, message) if rank in self._ranks:
                self._ranks[rank].send(message)
            case actions.Nudge(rank, op) if rank in self._mailboxes:
                self._nudge(rank, op)
            case actions.KeepSnapshot(number):
                self._keep(number)
            case actions.DropSnapshot(number):
                self._copies.drop(number)
            case actions.LaunchScript():
                self.launch(action, None, Meeting("127.0.0.1", free_port()))
            case actions.Signal(number):
                for process in self._ranks.values():
                    process.signal(number)
            case actions.Kill((rank, _)) if rank in self._own_ranks:
                self._kill(rank)
            case actions.Conclude(outcome):
                self._record(outcome)
            case actions.Release():
                self._release()

    def launch(
        self,
        order: actions.LaunchScript,
        share: Share | None,
        meeting: Meeting,
        in_turns: InTurns | None = None,
    ) -> None:
        self._end_epoch()
        self._copies.drop_all(but=order.snapshot)
        self._due = _Due(order, share, meeting, in_turns)
        self._own_ranks = share.ranks if share else range(self._spec.size)
        self._nap.cancel()

    def command(self) -> Command:
        return (self._dependencies.command or partial(read_command, self._spec))()

    def _record(self, outcome: Outcome) -> None:
        """If this fails, a later daemon runs the script again, and says so."""
        path, disk = outcome_path(self._spec), self._dependencies.machine.disk
        if self._dependencies.is_listed:
            with suppress(OSError), disk.replacing(path, path.with_suffix(".partial")) as file:
                file.write(msgspec.json.encode(outcome))

    def _nudge(self, rank: int, op: int) -> None:
        mailbox = self._mailboxes[rank]
        for ticket in list(mailbox.open):
            mailbox.collect(ticket)
        if self._nudges.get((rank, op)) not in mailbox.open:
            self._nudges[rank, op] = mailbox.publish(op, 0)

    def _kill(self, rank: int) -> None:
        if (process := self._ranks.get(rank)) and process.pid is not None:
            process.kill()
        else:  # its frozen copy does not answer
            self._news.append(events.Exited((rank, 0), -9, ""))
            if copy := self._copies.get(self._copies.kept, rank):
                copy.kill()

    def _dismiss(self, child: Child) -> None:
        child.kill()
        child.on_message = lambda message, fds: close_all(fds)
        child.on_nonsense = lambda text: None
        child.on_exit = lambda status: self._dying.discard(child)
        if child.pid is None:
            child.close()
        else:
            self._dying.add(child)

    def _end_epoch(self) -> None:
        self._taking_back.cancel()
        self._calls |= {rank: sample.step for rank, sample in self.samples().items() if sample.step}
        while self._ranks:
            self._dismiss(self._ranks.popitem()[1])
        self._prompts.withdraw()
        self._stdin.close()
        self._memory.close()
        self._links, self._mailboxes, self._nudges = None, {}, {}
        self._news = [event for event in self._news if isinstance(event, events.SnapshotLost)]

    def _release(self) -> None:
        for process in self._ranks.values():
            process.kill()
            process.drain_output()
        self._end_epoch()
        self._due = None
        self._copies.drop_all()
        self.printing.flush(math.inf)
        self._undo.return_strangers(at_the_end=True)
        while self._logs:
            self._logs.popitem()[1].close()
        if scratch := self._copies.scratch:
            self._add_chore(partial(shutil.rmtree, scratch.path, ignore_errors=True))

    async def aclose(self) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._poller.close)
            if self._copies.scratch:
                cleanup.push(self._copies.scratch)
            self._release()
            with trio.move_on_after(_DYING_S, shield=True):
                while self._dying:
                    await trio.lowlevel.wait_readable(self._poller)
                    self._poller.serve()
            while self._dying:
                self._dying.pop().close()

    # Snapshots.

    def _keep(self, number: int) -> None:
        for process in self._ranks.values():
            process.drain_output()
        self.printing.keep()
        self._stdin.keep()
        self._undo.return_strangers(at_the_end=False)
        self._unseen.count_from_now()
        self._copies.keep(number)

    # Launches.

    async def _take_back(self, in_turns: InTurns | None) -> None:
        journals, disk = (
            self._copies.journals_of(self._copies.kept),
            self._dependencies.machine.disk,
        )
        if self._unseen.is_counting and not in_turns:  # other hosts' journals are out of reach
            look = partial(self._unseen.warning, self.command().cwd, journals)
            if warning := await disk.offload(look):
                self._dependencies.log(warning)
        if aside := await self._undo.run(journals, disk, in_turns):
            self._dependencies.log(f"what a recovery takes back is kept in {aside}")

    def _open_epoch(self, share: Share | None) -> None:
        spec, budget = self._spec, self._dependencies.budget
        ranks = share.ranks if share else range(spec.size)
        links = self._links = self._dependencies.machine.make_links(spec, budget, 0, ranks)
        self._memory.callback(links.close)
        links.start()
        for rank in ranks:
            self._mailboxes[rank] = Mailbox(1, 0, budget, (links.doors, rank), spin=False)
            self._memory.callback(self._mailboxes[rank].close)
        if share and links.spans_hosts:
            self._memory.enter_context(share.connect(links, self._on_connection_news))

    def _on_connection_news(self, broke: events.LineBroke | None) -> None:
        self._news += [broke] if broke else []
        self._nap.cancel()

    def _start_ranks(self, due: _Due) -> None:
        spec, (order, share, meeting, _) = self._spec, due
        self._absent = tuple(rank for rank in range(spec.size) if rank not in order.ranks)
        if order.snapshot != self._copies.kept:  # that one is lost, so what came before stays done
            self._start_over()
        self._unseen.count_from_now()
        if not order.snapshot:
            Path(os.fsdecode(self._copies.folder), STORE.decode()).unlink(missing_ok=True)
        hosts = share.hosts if share else (0,) * spec.size
        for rank, mailbox in self._mailboxes.items():
            if rank not in self._logs:
                budget = self._dependencies.budget
                self._logs[rank] = Region("log of choices", _LOG_BYTES, budget, _LOG_BYTES)
            if rank in self._absent:
                mailbox.gauges[0].words[STEP] = self._calls.get(rank, 0)
                self._news.append(events.Ready((rank, 0), ProgramKind.SCRIPT, 0))
            elif order.snapshot:
                self._wake(rank, order.snapshot)
            else:
                command = self.command()
                environment = environment_of(command.environment, rank, hosts, spec.name, meeting)
                self._new_process(rank).start(command, environment)
                self._assign(rank, 0)

    def _start_over(self) -> None:
        self._stdin.start_over()
        self.printing.start_over()
        self._copies.keep(0)
        while self._logs:
            self._logs.popitem()[1].close()

    def _new_process(self, rank: int) -> RankProcess:
        self.printing.rewind(rank)
        stdin_fd = os.open(os.devnull, os.O_RDONLY) if rank else self._stdin.open()
        on_output = partial(self.printing.feed, rank)
        process = self._ranks[rank] = RankProcess(
            stdin_fd, self._poller, self._dependencies.subreaper, on_output
        )
        process.on_message = partial(self._on_message, rank)
        process.on_nonsense = lambda text: self._news.append(
            events.ProtocolViolation((rank, 0), text)
        )
        process.on_exit = partial(self._on_exit, rank)
        return process

    def _wake(self, rank: int, snapshot: int) -> None:
        if not (copy := self._copies.get(snapshot, rank)):
            return  # the core is about to hear of its loss
        process = self._new_process(rank)

        def on_woken(pid: int) -> None:
            if self._ranks.get(rank) is not process:
                return  # it finds its channel closed, and ends
            if process.adopt(pid):
                self._assign(rank, snapshot)
            else:
                self._on_exit(rank, process.close())

        process.wake_from(copy, on_woken)

    def _assign(self, rank: int, snapshot: int) -> None:
        if links := self._links:
            options = self._spec.script or ScriptOptions()
            assignment = messages.Assignment(
                rank, links.geometry, should_spin(self._spec, links), options.snapshots,
                options.order, options.sync_sends, self._copies.folder, snapshot,
                options.checks_redo, self._prompts.has_terminal, self._spec.options.trace_folder,
                links.wiring and links.wiring._replace(absent=self._absent),
            )  # fmt: skip
            fds = [self._mailboxes[rank].control.fd, self._logs[rank].fd, *links.fds_for(rank)]
            self._ranks[rank].send(assignment, fds)

    # Events.

    def _on_message(self, rank: int, message: messages.FromRank, fds: list[int]) -> None:
        if (
            isinstance(message, messages.Forked)
            and fds
            and not self._copies.add(rank, message, fds.pop())
        ):
            message = message._replace(obstacle="lost its copy")
        close_all(fds)
        if isinstance(message, messages.Stalled) and {*map(len, message[:3])} != {self._spec.size}:
            raise ValueError("it reports a stall in a group of another size")
        if isinstance(message, messages.Joined):
            self._news.append(events.Ready((rank, 0), ProgramKind.SCRIPT, 0))
        elif isinstance(message, messages.Debugging):
            self._prompt(rank, message)
        elif counters := self._counters(rank):
            self._news.append(events.Said(rank, message, counters))

    def _prompt(self, rank: int, asked: messages.Debugging) -> None:
        (process := self._ranks[rank]).drain_output()
        if error := self._prompts.ask(
            (rank, 0), *asked, lambda it: process.send(messages.Typed(it))
        ):
            self._news.append(events.Abort(error))

    def _counters(self, rank: int) -> events.Counters | None:
        if not self._links:
            return None
        relay, calls = self._links.relay, self._mailboxes[rank].gauges[0].words[STEP]
        return events.Counters(relay.released(rank), *relay.flow_counters(rank), calls)

    def _on_exit(self, rank: int, status: int) -> None:
        del self._ranks[rank]
        last_words = ""
        if status >= 0:
            self.printing.finish(rank)
        else:
            with (
                suppress(OSError),
                open(os.path.join(self._copies.folder, CRASH % rank), "r+b") as crash,
            ):
                last_words = last_words_in(crash.read(CRASH_REPORT_BYTES))
                crash.truncate(0)
        self._news.append(events.Exited((rank, 0), status, last_words, None, self._counters(rank)))

    # What the driver reads.

    def samples(self) -> dict[int, events.Sample]:
        if not (links := self._links):
            return {}
        links.charge_for_channels()
        return {
            rank: events.Sample(
                links.relay.released(rank), mailbox.gauges[0].words[STEP], (0,), {}, {},
                links.slept_s(rank),
            )
            for rank, mailbox in self._mailboxes.items()
        }  # fmt: skip

    def pids(self) -> dict[int, int]:
        return {rank: it.pid for rank, it in self._ranks.items() if it.pid is not None}

    async def dump_stacks(self) -> dict[int, Dump]:
        return await dump_stacks(self.pids())

    def hosts(self) -> dict[int, str]:
        return {}
