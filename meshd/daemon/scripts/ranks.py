"""A script's ranks, their shared memory and their snapshots.

A launch kills the old ranks and waits until they are gone. It then undoes what they did to files,
and only then starts or wakes the new ones.
"""

import math
import os
import shutil
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import trio

from meshd import limits
from meshd.core import actions, events
from meshd.daemon.machine import Machine
from meshd.daemon.scripts.console import Screen
from meshd.daemon.scripts.environment import environment_of, free_port
from meshd.daemon.scripts.processes import Child, FrozenCopy, RankProcess
from meshd.daemon.scripts.stdin import Stdin
from meshd.daemon.scripts.transcript import Transcript
from meshd.daemon.scripts.undo import Undo
from meshd.daemon.terminal import Prompts, Terminal
from meshd.daemon.workers.interface import Subreaper
from meshd.daemon.workers.output import CRASH_REPORT_BYTES, last_words_in
from meshd.daemon.workers.peering import Dump, dump_stacks
from meshd.daemon.workers.poller import Poller
from meshd.errors import Error
from meshd.mailbox.gauges import STEP
from meshd.mailbox.mailbox import Mailbox
from meshd.mailbox.region import Budget, Region
from meshd.program.scratch import Scratch
from meshd.program.script import Outcome, outcome_path, read_command
from meshd.program.spec import ScriptOptions, Spec
from meshd.relay.links import Links
from meshd.script import messages
from meshd.script.choices import LOG_BYTES
from meshd.script.redo import TABLE_BYTES
from meshd.script.snapshot.entries import CRASH, STORE, journal_folder
from meshd.worker.assignment import should_spin
from meshd.worker.channel import close_all
from meshd.worker.messages import ProgramKind

_LOG_BYTES = LOG_BYTES + TABLE_BYTES  # a rank's choices, and then its checksums
_DYING_S = 10.0  # how long closing waits for killed processes to be gone


@dataclass(frozen=True)
class Streams:
    """What a script is attached to."""

    stdout: Screen
    stderr: Screen
    read_stdin: Callable[[], Awaitable[bytes]] | None = None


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


class ScriptRanks:
    def __init__(self, spec: Spec, dependencies: ScriptDependencies) -> None:
        self._spec = spec
        self._dependencies = dependencies
        self._screens = dependencies.streams.stdout, dependencies.streams.stderr
        self._stdin = Stdin(dependencies.streams.read_stdin)
        self._transcripts = [(Transcript(), Transcript()) for _ in range(spec.size)]
        self._prompts = Prompts(dependencies.terminal, self._stdin.open_for_a_prompt)
        self._undo = Undo()
        self._poller = Poller()
        self._news: list[events.Event] = []
        self._due: actions.LaunchScript | None = None
        self._chores: list[Callable[[], object]] = []  # for a thread, in order
        self._nap = trio.CancelScope()

        self._ranks: dict[int, RankProcess] = {}
        self._copies: dict[int, dict[int, FrozenCopy]] = {}  # by snapshot and rank
        self._dying: set[Child] = set()
        self._kept = 0
        self._links: Links | None = None
        self._mailboxes: list[Mailbox] = []
        self._nudges: dict[tuple[int, int], int] = {}  # the last ticket, by rank and op
        self._calls = [0] * spec.size  # of the ranks that are not running
        self._memory = ExitStack()
        self._logs: list[Region] = []
        self._scratch: Scratch | None = None

    # The loop.

    async def serve(self) -> None:
        """For as long as the group takes events."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stdin.feed)
            while True:
                if self._chores or (self._due and not self._any_rank_dying):
                    await self._work()
                else:
                    due_s = min(screen.due_s for screen in self._screens)
                    with trio.CancelScope(deadline=due_s) as self._nap:
                        await trio.lowlevel.wait_readable(self._poller)
                for screen in self._screens:
                    screen.flush(trio.current_time())
                self._dependencies.on_news()

    @property
    def _any_rank_dying(self) -> bool:
        return any(isinstance(child, RankProcess) for child in self._dying)

    async def _work(self) -> None:
        try:
            if self._chores:
                await self._dependencies.machine.disk.offload(self._chores.pop(0))
            elif order := self._due:
                await self._take_back()
                if self._due is order:
                    self._due = None
                    self._launch(order)
        except (Error, OSError) as error:
            self._due = None
            if isinstance(error, OSError):
                error = Error(f"the system refused what the script needs: {limits.explain(error)}")
            self._news.append(events.Abort(error))

    def gather(self) -> list[events.Event]:
        self._poller.serve()
        if self._due or min(screen.due_s for screen in self._screens) < self._nap.deadline:
            self._nap.cancel()
        news, self._news = self._news, []
        return news

    # Actions.

    def carry_out(self, action: actions.WorkerAction) -> None:
        match action:
            case actions.Tell(rank, message) if rank in self._ranks:
                self._ranks[rank].send(message)
            case actions.Nudge(rank, op):
                self._nudge(rank, op)
            case actions.KeepSnapshot(number):
                self._keep(number)
            case actions.DropSnapshot(number):
                self._drop(number)
            case actions.LaunchScript():
                self._end_epoch()
                for number in self._copies.keys() - {action.snapshot}:
                    self._drop(number)
                self._due = action
                self._nap.cancel()
            case actions.Signal(number):
                for process in self._ranks.values():
                    process.signal(number)
            case actions.Kill((rank, _)):
                self._kill(rank)
            case actions.Conclude(outcome):
                self._record(outcome)
            case actions.Release():
                self._release()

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
            if copy := self._copies.get(self._kept, {}).get(rank):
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
        self._calls = [sample.step for sample in self.samples().values()] or self._calls
        while self._ranks:
            self._dismiss(self._ranks.popitem()[1])
        self._prompts.withdraw()
        self._stdin.close()
        self._memory.close()
        self._links, self._mailboxes, self._nudges = None, [], {}
        self._news = [event for event in self._news if isinstance(event, events.SnapshotLost)]

    def _release(self) -> None:
        for process in self._ranks.values():
            process.kill()
            process.drain_output()
        self._end_epoch()
        self._due = None
        for number in list(self._copies):
            self._drop(number)
        for screen in self._screens:
            screen.flush(math.inf)
        self._undo.return_strangers(at_the_end=True)
        while self._logs:
            self._logs.pop().close()
        if self._scratch:
            self._chores.append(partial(shutil.rmtree, self._scratch.path, ignore_errors=True))
            self._nap.cancel()

    async def aclose(self) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._poller.close)
            if self._scratch:
                cleanup.push(self._scratch)
            self._release()
            with trio.move_on_after(_DYING_S, shield=True):
                while self._dying:
                    await trio.lowlevel.wait_readable(self._poller)
                    self._poller.serve()
            while self._dying:
                self._dying.pop().close()

    # Snapshots.

    def _journals(self, snapshot: int) -> Path:
        return Path(os.fsdecode(journal_folder(self._folder, snapshot)))

    @property
    def _folder(self) -> bytes:
        self._scratch = self._scratch or Scratch()
        return os.fsencode(self._scratch.path.resolve())

    def _keep(self, number: int) -> None:
        for process in self._ranks.values():
            process.drain_output()
        for pair in self._transcripts:
            for transcript in pair:
                transcript.keep()
        self._stdin.keep()
        self._undo.return_strangers(at_the_end=False)
        older, self._kept = self._kept, number
        self._drop(older)

    def _drop(self, number: int) -> None:
        """A kept snapshot's journals outlast its copies, since its changes can still be undone."""
        for copy in self._copies.pop(number, {}).values():
            self._dismiss(copy)
        if number != self._kept and (folder := self._journals(number)).exists():
            self._chores.append(partial(shutil.rmtree, folder, ignore_errors=True))
            self._nap.cancel()

    def _add_copy(self, rank: int, report: messages.Forked, fd: int) -> bool:
        copy = FrozenCopy(socket.socket(fileno=fd), self._poller, self._dependencies.subreaper)
        if not copy.adopt(report.pid):
            copy.close()
            return False
        copies = self._copies.setdefault(report.number, {})
        copies[rank] = copy

        def on_exit(status: int) -> None:
            del copies[rank]
            self._news.append(events.SnapshotLost(report.number))

        copy.on_exit = on_exit
        return True

    # Launches.

    async def _take_back(self) -> None:
        if any((journals := self._journals(self._kept)).glob("*")):
            before = self._undo.aside
            await self._dependencies.machine.disk.offload(partial(self._undo.take_back, journals))
            if self._undo.aside != before:
                self._dependencies.log(f"what a recovery takes back is kept in {self._undo.aside}")

    def _launch(self, order: actions.LaunchScript) -> None:
        spec, budget = self._spec, self._dependencies.budget
        if order.snapshot != self._kept:  # that one is lost, so what came before it stays done
            self._start_over()
        if not order.snapshot:
            Path(os.fsdecode(self._folder), STORE.decode()).unlink(missing_ok=True)
        while len(self._logs) < spec.size:
            self._logs.append(Region("log of choices", _LOG_BYTES, budget, _LOG_BYTES))
        links = self._links = self._dependencies.machine.make_links(
            spec, budget, 0, range(spec.size)
        )
        self._memory.callback(links.close)
        links.start()
        for rank in range(spec.size):
            self._mailboxes.append(
                mailbox := Mailbox(1, 0, budget, (links.doors, rank), spin=False)
            )
            self._memory.callback(mailbox.close)
            mailbox.gauges[0].words[STEP] = 0 if rank in order.ranks else self._calls[rank]
            if rank not in order.ranks:
                self._news.append(events.Ready((rank, 0), ProgramKind.SCRIPT, 0))
        if order.snapshot:
            for rank in order.ranks:
                self._wake(rank, order.snapshot)
        else:
            command, port = read_command(spec), free_port()
            for rank in order.ranks:
                environment = environment_of(command.environment, rank, spec.size, spec.name, port)
                self._new_process(rank).start(command, environment)
                self._assign(rank, 0)

    def _start_over(self) -> None:
        self._stdin.start_over()
        self._transcripts = [(Transcript(), Transcript()) for _ in self._transcripts]
        older, self._kept = self._kept, 0
        self._drop(older)
        while self._logs:
            self._logs.pop().close()

    def _new_process(self, rank: int) -> RankProcess:
        for transcript in self._transcripts[rank]:
            transcript.rewind()
        stdin_fd = os.open(os.devnull, os.O_RDONLY) if rank else self._stdin.open()
        process = self._ranks[rank] = RankProcess(
            stdin_fd, self._poller, self._dependencies.subreaper, partial(self._on_output, rank)
        )
        process.on_message = partial(self._on_message, rank)
        process.on_nonsense = lambda text: self._news.append(
            events.ProtocolViolation((rank, 0), text)
        )
        process.on_exit = partial(self._on_exit, rank)
        return process

    def _wake(self, rank: int, snapshot: int) -> None:
        if not (copy := self._copies.get(snapshot, {}).get(rank)):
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
                rank, links.geometry, should_spin(self._spec), options.snapshots, options.order,
                options.sync_sends, self._folder, snapshot, options.checks_redo,
                self._prompts.has_terminal, self._spec.options.trace_folder,
            )  # fmt: skip
            fds = [self._mailboxes[rank].control.fd, self._logs[rank].fd, *links.fds_for(rank)]
            self._ranks[rank].send(assignment, fds)

    # Events.

    def _on_message(self, rank: int, message: messages.FromRank, fds: list[int]) -> None:
        if (
            isinstance(message, messages.Forked)
            and fds
            and not self._add_copy(rank, message, fds.pop())
        ):
            message = message._replace(obstacle="lost its copy")
        close_all(fds)
        size = self._spec.size
        if isinstance(message, messages.Stalled) and {len(message.released), len(message.seen)} != {
            size
        }:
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

    def _on_output(self, rank: int, stream: int, data: bytes) -> None:
        if new := self._transcripts[rank][stream].feed(data):
            self._screens[stream].show(rank, new, trio.current_time())

    def _on_exit(self, rank: int, status: int) -> None:
        del self._ranks[rank]
        last_words = ""
        if status >= 0:
            for screen, transcript in zip(self._screens, self._transcripts[rank], strict=True):
                if rest := transcript.finish():
                    screen.show(rank, rest, trio.current_time())
        else:
            with suppress(OSError), open(os.path.join(self._folder, CRASH % rank), "r+b") as crash:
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
            for rank, mailbox in enumerate(self._mailboxes)
        }  # fmt: skip

    def pids(self) -> dict[int, int]:
        return {rank: it.pid for rank, it in self._ranks.items() if it.pid is not None}

    async def dump_stacks(self) -> dict[int, Dump]:
        return await dump_stacks(self.pids())

    def hosts(self) -> dict[int, str]:
        return {}
