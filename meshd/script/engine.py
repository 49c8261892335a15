"""Progress and waiting, for all of a rank's requests and threads.

Nothing moves in the background. Whichever thread is in a call takes every action that can be taken,
for all requests, under one lock. Of the threads that then have to wait, one watches the shared
counters, and the others wait for that one.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from meshd import native
from meshd.script import marks
from meshd.script.choices import Choices
from meshd.script.matching import Inbox
from meshd.script.messages import Choice
from meshd.script.redo import RedoCheck
from meshd.script.requests import (
    RECEIPTS,
    Bytes,
    Letter,
    Receive,
    Request,
    Result,
    Round,
    Send,
    Task,
    Work,
)

_BOUND_S = 0.1  # a wait is reported after this long
_CHOOSERS_BOUND_S = 0.0002  # or after this, if the daemon has to know of it to let anybody go on
_TAKE_IN_S = 5.0


class Supervisor(Protocol):
    """The rank's dealings with the daemon. The engine's lock is held in each."""

    def attend_to_tickets(self) -> None: ...
    def report_stall(self) -> None: ...
    def retract_stall(self) -> None: ...
    def report_mismatch(self, reason: str) -> None: ...
    def report_difference(self, where: str) -> None: ...


class Waiter:
    """One thread's wait."""

    def __init__(self, choice: Callable[[], Choice] | None, is_bounded: bool) -> None:
        self.choice = choice or (lambda: Choice.NONE)
        self.is_bounded = is_bounded
        self.may_choose = False


class Engine:
    rank: int
    size: int
    host = 0  # the index of this rank's host
    supervisor: Supervisor

    def __init__(self) -> None:
        self.endpoint = native.Endpoint()
        self.choices = Choices()
        self.redo = RedoCheck(lambda where: self.supervisor.report_difference(where))
        self.inbox = Inbox(self.endpoint, self.choices, self.finish, self._send_receipt)
        self.waiters: dict[int, Waiter] = {}  # by thread
        self.outbox: dict[int, deque[Send]] = {}  # by rank. A queue is removed when it empties
        self.unsent_bytes = 0
        self.sync_sends = False
        self.refusal: str | None = None  # why no call can be made
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._sending: set[int] = set()  # the ranks whose first send has begun
        self._rounds: deque[Round] = deque()
        self._has_begun_round = False
        self._runnable: deque[Task[Any]] = deque()
        self._receipts = 0
        self._depth = 0
        self._is_watched = False
        self._is_frozen = False

    @property
    def is_in_call(self) -> bool:
        return self._depth > 0

    # Calls. Those that a script always makes alike are counted; polls are not.

    def run(self, work: Work[Result]) -> Result:
        self.enter()
        try:
            task = self._spawn_call(work)
            if not task.done:
                self.await_(lambda: task.done)
        finally:
            self.leave()
        return task.outcome()

    def start(self, work: Work[Result]) -> Task[Result]:
        self.enter()
        try:
            return self._spawn_call(work)
        finally:
            self.leave()

    def _spawn_call(self, work: Work[Result]) -> Task[Result]:
        number = self.endpoint.calls
        is_watched = number <= self.redo.last_watched
        return self.spawn(self.redo.watched(work, number) if is_watched else work)

    def wait(self, is_over: Callable[[], object], timeout_s: float | None = None) -> None:
        self.enter()
        try:
            self.await_(is_over, timeout_s=timeout_s)
        finally:
            self.leave()

    def choose(
        self, options: Callable[[], list[int]], *, blocks: bool, has_rivals: bool = True
    ) -> int | None:
        """One of the outcomes that are possible, now or if it `blocks` then later. Without
        `has_rivals` there can only ever be one."""
        self.enter(counts=blocks)
        try:
            number = self.choices.take_number()
            if self.choices.seed is not None:
                return self._choose_by_seed(number, options, blocks, has_rivals)
            if expected := self.choices.expected.get(number):
                self.await_(lambda: expected[0] in options() or not self.choices.expected)
            if expected and expected[0] in options():
                outcome = expected[0]
            elif blocks:
                self.await_(options)
                outcome = options()[0]
            else:
                self._catch_up(options)
                if self.choices.failed_before(number) or not (possible := options()):
                    return None
                outcome = possible[0]
            self.choices.record(number, outcome)
            return outcome
        finally:
            self.leave()

    def _choose_by_seed(
        self, number: int, options: Callable[[], list[int]], blocks: bool, has_rivals: bool
    ) -> int | None:
        def choice() -> Choice:
            return Choice.PICK if options() else Choice.NONE if blocks else Choice.SAY_NO

        if not blocks and self.choices.pick(-number, self.rank, [False, True]):
            return None  # a poll may always come too early
        self.await_(lambda: not has_rivals and options(), choice)
        return self.choices.pick(number, self.rank, possible) if (possible := options()) else None

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """No other thread makes a call meanwhile, unless this one waits."""
        self.enter(counts=False)
        try:
            yield
        finally:
            self.leave()

    def enter(self, *, counts: bool = True) -> None:
        if self.refusal:
            raise RuntimeError(self.refusal)
        self.lock.acquire()
        self._depth += 1
        self.endpoint.is_quiet = False
        try:
            for task in self.endpoint.hand_over() if self.endpoint.deferred_count else ():
                task.take_over()
            if self.endpoint.enter(counts):
                self.supervisor.attend_to_tickets()
        except BaseException:
            self.leave()
            raise

    def leave(self) -> None:
        self._depth -= 1
        if self.waiters:
            self._tell_other_threads()
        inbox = self.inbox
        self.endpoint.is_quiet = not (
            self._depth or self.outbox or self._rounds or self._runnable or self.sync_sends
            or inbox.posted or inbox.letters or inbox.arriving
            or self.endpoint.calls < self.redo.last_watched
        )  # fmt: skip
        self.lock.release()

    def _tell_other_threads(self) -> None:
        """What this one has done may end their waits."""
        self._changed.notify_all()
        if self._is_watched:
            self.endpoint.poke()

    # For work.

    def spawn(self, work: Work[Result]) -> Task[Result]:
        task = Task(work)
        task.done = task.resume()
        return task

    def send(self, to: int, context: int, tag: int, marked: int, data: Bytes) -> Request:
        send = Send(context, tag, marked, data)
        if self.redo.call and context != RECEIPTS:
            self.redo.sending(to, tag, data)
        if to == self.rank:
            letter = Letter(to, context, tag, marked, len(data))
            letter.data, letter.is_whole, send.done = bytearray(data), True, True
            self.inbox.add(letter)
        else:
            self.outbox.setdefault(to, deque()).append(send)
            self.unsent_bytes += len(data)
            self._begin_sends(to)
        return send

    def send_synchronously(
        self, to: int, context: int, tag: int, marked: int, data: Bytes
    ) -> list[Request]:
        self._receipts = number = (self._receipts + 1) & 0xFFFFFFFF
        marked |= marks.WANTS_RECEIPT | number << marks.SERIAL_SHIFT
        return [self.receive(to, RECEIPTS, number, None), self.send(to, context, tag, marked, data)]

    def _send_receipt(self, letter: Letter) -> None:
        if letter.marks & marks.WANTS_RECEIPT:
            self.send(letter.source, RECEIPTS, letter.marks >> marks.SERIAL_SHIFT, 0, b"")

    def receive(self, source: int, context: int, tag: int, into: memoryview | None) -> Receive:
        self.inbox.post(receive := Receive(source, context, tag, into))
        return receive

    def round(self, round: Round | None) -> Round:
        """With None, the one that a shortcut has begun."""
        if round is None:
            round, self._has_begun_round = Round(0, 0, 0, b"", b""), True
        elif self.redo.call:
            self.redo.sending(self.rank, 0, round.x)
        self._rounds.append(round)
        self._follow_rounds()
        return round

    # Progress.

    def finish(self, request: Request) -> None:
        request.done = True
        if task := request.awaited_by:
            request.awaited_by = None
            task.awaits -= 1
            if not task.awaits:
                self._runnable.append(task)

    def _begin_sends(self, to: int) -> None:
        while to in self.outbox and to not in self._sending and not self._is_frozen:
            send = self.outbox[to][0]
            if self.endpoint.send(to, send.context, send.tag, send.marks, send.data):
                self._end_send(to)
            else:
                self._sending.add(to)

    def _end_send(self, to: int) -> None:
        send = self.outbox[to].popleft()
        self.unsent_bytes -= len(send.data)
        send.data = b""
        if not self.outbox[to]:
            del self.outbox[to]
        self.finish(send)

    def _follow_rounds(self) -> bool:
        """Returns whether any has ended."""
        endpoint, count = self.endpoint, len(self._rounds)
        while self._rounds and endpoint.round_outcome == native.DONE and not self._is_frozen:
            if self._has_begun_round:
                self.finish(self._rounds.popleft())
            else:
                endpoint.begin_round(*self._rounds[0].arguments)
            self._has_begun_round = not self._has_begun_round
        if endpoint.round_outcome == native.MISMATCH:
            self.supervisor.report_mismatch("their calls, sizes, dtypes or operations differ")
        return len(self._rounds) < count

    def _advance(self, last_round: int | None = None) -> bool:
        """Returns whether anything has happened."""
        inbox, moved = self.inbox, False
        for news in self.endpoint.advance(last_round):
            what, rank = news[:2]
            if what == native.RELEASED:
                self._sending.remove(rank)
                self._end_send(rank)
                self._begin_sends(rank)
            elif what == native.FILLED:
                inbox.filled(rank)
            elif rank in inbox.arriving:
                continue
            else:
                inbox.add(Letter(*news[1:]))
            moved = True
        if self._rounds:
            moved |= self._follow_rounds()
        while self._runnable and not self._is_frozen:
            moved = True
            if (task := self._runnable.popleft()).resume():
                self.finish(task)
        return moved

    def _catch_up(self, is_over: Callable[[], object]) -> None:
        """A sender that never pauses must not keep a poll from returning."""
        self._check_replay()
        for _ in range(1000):
            if not (self._advance() or self.inbox.admit()) or is_over():
                return

    def _check_replay(self) -> bool:
        """Returns whether it has given up on the logged outcomes, which may let a receive end."""
        if has_departed := bool(self.choices.expected) and self.choices.drop_if_departed():
            self.inbox.match_again()
        return has_departed

    def await_(
        self, is_over: Callable[[], object], choice: Callable[[], Choice] | None = None,
        timeout_s: float | None = None,
    ) -> None:  # fmt: skip
        """Between `enter` and `leave`. With a `choice`, it also ends when the daemon allows
        that."""
        while not is_over():
            if not self._advance():
                break
        else:
            return
        waiter = Waiter(choice, timeout_s is not None)
        deadline_s = time.monotonic() + (timeout_s or 0)
        thread = threading.get_ident()
        outer, self.waiters[thread] = self.waiters.get(thread), waiter
        bound_s = _CHOOSERS_BOUND_S if choice or self.choices.seed is not None else _BOUND_S
        next_bound_s = bound_s
        self._tell_other_threads()
        try:
            while not is_over() and not waiter.may_choose:
                if self.endpoint.enter(False):
                    self.supervisor.attend_to_tickets()
                elif self._advance() or self.inbox.admit():
                    next_bound_s = bound_s
                    self._tell_other_threads()
                elif waiter.is_bounded and time.monotonic() >= deadline_s:
                    return
                elif self._sleep(next_bound_s):
                    if not self._check_replay():
                        self.supervisor.report_stall()
                    next_bound_s = _BOUND_S
                else:
                    next_bound_s = bound_s
        finally:
            del self.waiters[thread]
            if outer:  # a signal handler has made a call
                self.waiters[thread] = outer
            self.supervisor.retract_stall()

    def _sleep(self, bound_s: float) -> bool:
        """Returns whether nothing happened for all of that time."""
        if self._is_watched:
            self._changed.wait(_BOUND_S)
            return False
        self._is_watched = True
        held = self.lock._release_save()  # type: ignore[attr-defined]  # however often it is held
        try:
            return self.endpoint.wait(bound_s, True) != native.DONE
        finally:
            self.lock._acquire_restore(held)  # type: ignore[attr-defined]
            self._is_watched = False
            if len(self.waiters) > 1:
                self._changed.notify_all()

    # For the supervisor.

    def best_choice(self) -> Choice:
        if self.choices.seed is not None and any(self.inbox.undecided()):
            return Choice.PICK
        return max((waiter.choice() for waiter in self.waiters.values()), default=Choice.NONE)

    def make_choice(self) -> None:
        """No other rank can move."""
        if self.choices.seed is not None:
            for receive, sources in self.inbox.undecided():
                receive.source = self.choices.pick(receive.choice or 0, self.rank, sources)
                self.inbox.match_again()
                return
        if best := self.best_choice():
            next(it for it in self.waiters.values() if it.choice() == best).may_choose = True
            self._tell_other_threads()

    def take_in(self, last_round: int, sent: tuple[int, ...]) -> bool:
        """For a snapshot: empty the channels, and release nothing until `thaw`. False if that
        cannot be done in time."""
        self._is_frozen = True
        deadline_s = time.monotonic() + _TAKE_IN_S
        while True:
            moved = self._advance(last_round) or self.inbox.admit(past_the_limit=True)
            if self.endpoint.has_reached(last_round, sent):
                return True
            if not moved:
                is_too_large = any(it.data is None for it in self.inbox.arriving.values())
                if is_too_large or time.monotonic() > deadline_s:
                    return False
                self.endpoint.wait(_BOUND_S, False)

    def thaw(self) -> None:
        self._is_frozen = False
        for to in list(self.outbox):
            self._begin_sends(to)


engine = Engine()
