"""A rank's place in its group, and its dealings with the daemon."""

import faulthandler
import os
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NoReturn

from meshd import native
from meshd.debugging.prompt import Wish, serve_breakpoints
from meshd.debugging.spans import Spans
from meshd.debugging.stacks import write_stack_on_a_crash, write_stack_when_asked
from meshd.mailbox.gauges import STEP, Gauges
from meshd.mailbox.lifeline import arm_lifeline
from meshd.mailbox.region import map_whole
from meshd.script import marks, messages, places, streams, team
from meshd.script.choices import LOG_BYTES
from meshd.script.engine import engine
from meshd.script.requests import ANY, OF_COLLECTIVES, RECEIPTS
from meshd.script.snapshot import process
from meshd.script.snapshot.changes import journal
from meshd.script.snapshot.entries import CRASH
from meshd.script.tracing import trace_calls

_LETTERS_SHOWN = 4


class Rank:
    def __init__(self, channel_fd: int, lifeline_fd: int) -> None:
        self.pid = 0  # of the process that is this rank, as opposed to one that it has forked
        self.has_failed = False
        self._fds: list[int] = []  # the epoch's
        self._stall: messages.Stalled | None = None
        self._has_mismatched = False
        self._is_pausing = False
        self._snapshots = process.Snapshots()
        engine.supervisor = self
        journal.on_first_change = self._announce_change
        self._join(channel_fd, lifeline_fd)
        crash = os.path.join(self.assignment.folder, CRASH % engine.rank)
        self._crash_fd = os.open(crash, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if not faulthandler.is_enabled():
            write_stack_on_a_crash(self._crash_fd, all_threads=False)
        self._own_fds = [self._crash_fd, write_stack_when_asked()]
        if folder := self.assignment.trace_folder:
            trace_calls(spans := Spans(folder, engine.rank, engine.size))
            self._own_fds.append(spans.fd)
        serve_breakpoints(engine.rank, self._ask_user if self.assignment.has_terminal else None)

    def _join(self, channel_fd: int, lifeline_fd: int) -> None:
        self.pid = os.getpid()
        arm_lifeline(lifeline_fd)
        for fd in (channel_fd, lifeline_fd):
            os.set_inheritable(fd, False)
        self._channel = socket.socket(fileno=channel_fd)
        self._channel.setblocking(True)  # whatever default timeout the script has set
        given, fds = self._receive()
        self.assignment: messages.Assignment = given
        size, _, _, is_relayed = given.geometry
        mapped = [*fds[:3], fds[4]] if is_relayed else fds[: 2 + size + 1]
        control, log, *pages, doors = map(map_whole, mapped)
        self._node = native.Node(control, 0, 0, -1, given.spin)
        engine.rank, engine.size, engine.sync_sends = given.rank, size, given.sync_sends
        engine.endpoint.join(
            pages * size if is_relayed else pages, doors, given.geometry, given.rank,
            fds[2] if is_relayed else fds[2 + given.rank], fds[3] if is_relayed else -1,
            self._node, Gauges(control, 0).words[STEP : STEP + 1],
        )  # fmt: skip
        self._wire = None
        if given.wiring:
            from meshd.relay.wire import Wire, Wiring

            self._wire = Wire(engine.endpoint, wiring := Wiring(*given.wiring), given.rank, fds[2:])
            engine.host = wiring.hosts[given.rank]
        engine.choices.seed = given.order
        engine.choices.attach(memoryview(log)[:LOG_BYTES])
        if given.checks_redo:
            engine.redo.attach(memoryview(log)[LOG_BYTES:])
            engine.redo.watch_from(engine.endpoint.calls)
        self._fds, self._stall = [lifeline_fd, *fds], None
        journal.begin(given.folder, given.snapshot, given.rank)
        self._ask(messages.Joined())

    def _send(self, message: messages.FromRank, fds: Sequence[int] = ()) -> None:
        try:
            messages.send(self._channel, message, fds)
        except ConnectionError:
            os._exit(1)  # the daemon has gone, and the lifeline is about to end us anyway

    def _receive(self) -> tuple[Any, list[int]]:
        try:
            kind, fields, fds = messages.receive(self._channel)
        except (EOFError, ConnectionError):
            os._exit(1)
        return kind(*fields), fds

    def _ask(self, message: messages.FromRank, fds: Sequence[int] = ()) -> Any:
        self._send(message, fds)
        return self._receive()[0]

    def _ask_user(self, text: bytes, wish: Wish) -> str:
        if os.getpid() != self.pid:
            return "continue\n"  # a fork of the script's has no way to the terminal
        with engine.lock, _signals_blocked():
            return str(self._ask(messages.Debugging(text, wish)).line)

    # Snapshots.

    def attend_to_tickets(self) -> None:
        if self._node.closed():
            os._exit(1)
        while ticket := self._node.claim():
            self._node.complete(ticket[0], 0, 0)
            if ticket[1] == messages.OP_CHOOSE:
                self._stall = None
                engine.make_choice()
            elif obstacle := process.busy_with():
                self._send(messages.Blocked(obstacle))
            else:
                self._pause(by_its_wish=False)

    def offer_to_pause(self, *, forks: bool) -> None:
        """The script is about to start a thread or a process, which will prevent snapshots."""
        is_of_use = self.assignment.takes_snapshots and engine.endpoint.calls
        is_free = not (engine.refusal or engine.is_in_call or self._is_pausing)
        if is_of_use and is_free and forks:
            process.let_feeders_end()
        if is_of_use and is_free and not process.busy_with():
            with engine.atomically():
                self._pause(by_its_wish=True)

    def _pause(self, *, by_its_wish: bool) -> None:
        with _signals_blocked(), journal.looking_away():
            self._is_pausing = True
            try:
                order = self._ask(messages.Paused(by_its_wish))
                if isinstance(order, messages.Fork):
                    self._fork(order)
            finally:
                self._is_pausing = False
                engine.thaw()

    def _fork(self, order: messages.Fork) -> None:
        try:
            if not engine.take_in(order.last_round, order.sent):
                raise process.Obstacle("a long message that has not been received")
            ours = {*self._fds, self._channel.fileno(), journal.fd, *self._own_fds}
            ours.update([self._wire.fd] if self._wire else [])
            outcome = self._snapshots.take(
                order.number, ours, self._leave_epoch, self.assignment.folder
            )
        except process.Obstacle as obstacle:
            self._ask(messages.Forked(order.number, obstacle=str(obstacle)))
            return
        if isinstance(outcome, process.Awake):
            self._join(outcome.channel_fd, outcome.lifeline_fd)
            return
        with outcome.control:
            forked = messages.Forked(order.number, outcome.pid, outcome.later_cost_s)
            self._send(forked, [outcome.control.fileno()])
        if self._receive()[0].granted:
            engine.choices.restart_log()
            engine.redo.watch_from(engine.endpoint.calls)
            journal.begin(self.assignment.folder, order.number, engine.rank)

    def _leave_epoch(self) -> None:
        """In a frozen copy."""
        self._channel.close()
        if self._wire:
            self._wire.close()
        for fd in self._fds:
            os.close(fd)

    def _announce_change(self) -> None:
        if os.getpid() == self.pid:
            self._send(messages.Changed())

    # Waits.

    def report_stall(self) -> None:
        if not (counters := engine.endpoint.stall()):
            return
        frames, waiters = sys._current_frames(), engine.waiters
        may_move = (
            bool(engine.choices.expected)
            or any(waiter.is_bounded for waiter in waiters.values())
            or any(places.may_call_us(*it) for it in frames.items() if it[0] not in waiters)
        )
        stall = messages.Stalled(
            *counters,
            calls=tuple(_with_awaited(places.describe_call(frames[it])) for it in waiters)[:8],
            in_collective=engine.endpoint.round_outcome != native.DONE
            or any(context & OF_COLLECTIVES for context in engine.inbox.posted),
            may_move=may_move,
            choice=engine.best_choice(),
            choices_made=engine.choices.made,
            letters=tuple(islice(_letters(), _LETTERS_SHOWN)),
            inbox_is_full=engine.inbox.is_full,
            history=team.history(),
        )
        if stall != self._stall:
            self._stall = stall
            self._send(stall)

    def retract_stall(self) -> None:
        if self._stall:
            self._stall = None
            self._send(messages.Moving())

    def report_mismatch(self, reason: str) -> None:
        if not self._has_mismatched:
            self._has_mismatched = True
            self._send(messages.Mismatched(reason))

    def report_difference(self, where: str) -> None:
        self._send(messages.Differed(where))

    # Ends.

    def end(self) -> None:
        """At the interpreter's exit."""
        if os.getpid() == self.pid and not self.has_failed:
            _finish_sending()
            if engine.redo.wants_redo:
                with engine.lock, _signals_blocked():
                    self._ask(messages.Unchecked())
            self._send(messages.Ending(team.history()))

    def fail(self, status: int, summary: str, *, aborts: bool = False) -> bool:
        """Returns whether to say why, once it is this rank's turn."""
        if os.getpid() != self.pid:
            return True
        with engine.lock, _signals_blocked():
            self.has_failed = True
            streams.mark_both(messages.MARK_OF_FAILURE)
            return bool(self._ask(messages.Failing(status, summary, aborts)).granted)

    def abort(self, status: int, reason: str) -> NoReturn:
        with suppress(Exception):  # the script may have replaced or closed it
            sys.stdout.flush()
        self.fail(status & 0xFF or 1, reason, aborts=True)
        os._exit(status & 0xFF or 1)


def _finish_sending() -> None:
    if engine.outbox or not engine.endpoint.is_flushed():
        engine.wait(lambda: not engine.outbox and engine.endpoint.is_flushed())


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A handler that raised between a question and its answer would leave the two sides at odds."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


_ALL_SIGNALS = range(1, 32)


def _with_awaited(call: tuple[str, str]) -> tuple[str, str]:
    """A call such as `Wait` does not say what it is for."""
    text, where = call
    if (endpoint := engine.endpoint).round_outcome == native.MISMATCH and endpoint.round_bytes:
        text += f" of {endpoint.round_bytes:,} bytes of {marks.name_dtype(endpoint.round_dtype)}"
    receives = (
        receive
        for context, receives in engine.inbox.posted.items()
        for receive in receives
        if not context & OF_COLLECTIVES
    )
    if (receive := next(receives, None)) and text.lower().startswith("wait"):
        source = "any rank" if receive.source == ANY else f"rank {receive.source}"
        tag = "" if receive.tag == ANY else f" with tag {receive.tag}"
        awaited = f"a message from {source}{tag}"
        text += f", for {f'{source} to receive' if receive.context == RECEIPTS else awaited}"
    return text, where


def _letters() -> Iterator[str]:
    for context, letters in engine.inbox.letters.items():
        for letter in letters if not context & OF_COLLECTIVES else ():
            yield f"rank {letter.source} sent rank {engine.rank} a message with tag {letter.tag}"
