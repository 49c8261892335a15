"""Which message goes to which receive, by MPI's rules: a message goes to the oldest receive that
takes it, and a receive takes the oldest such message."""

from collections import deque
from collections.abc import Callable, Iterator

from meshd import native
from meshd.script.choices import Choices
from meshd.script.requests import ANY, Bytes, Letter, Receive, Request

MAX_INBOX_BYTES = 256 << 20  # once its unreceived messages reach this, a rank admits no more
_LETTER_BYTES = 256  # about what Python needs for one, apart from its payload


class Inbox:
    def __init__(
        self, endpoint: native.Endpoint, choices: Choices, finish: Callable[[Request], None],
        on_match: Callable[[Letter], None],
    ) -> None:  # fmt: skip
        self.posted: dict[int, deque[Receive]] = {}  # by context, and never empty, like the next
        self.letters: dict[int, deque[Letter]] = {}  # that no receive has taken
        self.arriving: dict[int, Letter] = {}  # by source: its payload is still in the channel
        self._stored_bytes = 0
        self._endpoint = endpoint
        self._choices = choices
        self._finish = finish
        self._on_match = on_match

    @property
    def is_full(self) -> bool:
        return self._stored_bytes >= MAX_INBOX_BYTES

    # Receives.

    def post(self, receive: Receive) -> None:
        if receive.source == ANY:
            receive.choice = self._choices.take_number()
        if self._choices.seed is None:
            for letter in self.letters.get(receive.context, ()):
                if self._may_take(receive, letter):
                    self.withdraw(letter)
                    self.deliver(letter, receive)
                    return
        self.posted.setdefault(receive.context, deque()).append(receive)
        if self._choices.seed is not None:
            self.match_again()

    def cancel(self, receive: Receive) -> bool:
        if receive.is_matched or receive.done:
            return False
        _remove(self.posted, receive.context, receive)
        self._finish(receive)
        return True

    def _may_take(self, receive: Receive, letter: Letter) -> bool:
        expected = receive.choice and self._choices.expected.get(receive.choice)
        return receive.takes(letter) and (not expected or expected[0] == letter.source)

    def oldest_of_each_source(self, wanted: Receive) -> dict[int, Letter]:
        """The letters that a receive could take, oldest first."""
        found: dict[int, Letter] = {}
        for letter in self.letters.get(wanted.context, ()):
            if wanted.takes(letter):
                found.setdefault(letter.source, letter)
                if self._choices.seed is None and not self._choices.expected:
                    break
        return found

    def undecided(self) -> Iterator[tuple[Receive, list[int]]]:
        """With a seed: the receives from any source that have a choice, and their sources."""
        for _, receives in sorted(self.posted.items()):
            for receive in receives:
                if receive.source == ANY and (sources := self.oldest_of_each_source(receive)):
                    yield receive, list(sources)

    # Letters.

    def add(self, letter: Letter) -> None:
        if letter.is_whole:
            self._store(letter)
        else:
            self.arriving[letter.source] = letter
        if self._choices.seed is None and (receive := self._taker_of(letter)):
            _remove(self.posted, letter.context, receive)
            self.deliver(letter, receive)
            return
        self.letters.setdefault(letter.context, deque()).append(letter)
        if self._choices.seed is not None:
            self.match_again()

    def _taker_of(self, letter: Letter) -> Receive | None:
        for receive in self.posted.get(letter.context, ()):
            if self._may_take(receive, letter):
                return receive
        return None

    def match_again(self) -> None:
        """After the sources that wildcard receives may take have changed."""
        for context in self.letters.keys() & self.posted.keys():
            held_up = set()  # these sources' next letters wait for a choice
            for letter in list(self.letters[context]):
                if letter.source in held_up or not (receive := self._taker_of(letter)):
                    continue
                if receive.source == ANY and self._choices.seed is not None:
                    held_up.add(letter.source)
                    continue
                _remove(self.posted, context, receive)
                self.withdraw(letter)
                self.deliver(letter, receive)

    def withdraw(self, letter: Letter) -> None:
        _remove(self.letters, letter.context, letter)

    def deliver(self, letter: Letter, receive: Receive) -> None:
        letter.receive, receive.letter, receive.is_matched = receive, letter, True
        if receive.choice:
            self._choices.record(receive.choice, letter.source)
        self._on_match(letter)
        if letter.is_whole:
            self._hand_over(letter, receive)
        elif letter.data is None:
            into = receive.into
            fits = into is not None and letter.size <= len(into)
            self._accept(letter, into if into is not None and fits else bytearray(letter.size))

    def admit(self, *, past_the_limit: bool = False) -> bool:
        """Move waiting letters into private memory, so that their senders and the messages behind
        them can go on. Returns whether there were any."""
        waiting = [letter for letter in self.arriving.values() if letter.data is None]
        for count, letter in enumerate(waiting):
            if self.is_full and (not past_the_limit or letter.size > MAX_INBOX_BYTES):
                return count > 0
            self._store(letter)
            self._accept(letter, bytearray(letter.size))
        return bool(waiting)

    def _store(self, letter: Letter) -> None:
        letter.is_stored = True
        self._stored_bytes += letter.size + _LETTER_BYTES

    def _accept(self, letter: Letter, data: Bytes) -> None:
        letter.data = data
        if self._endpoint.accept(letter.source, data):
            self.filled(letter.source)

    def filled(self, source: int) -> None:
        letter = self.arriving.pop(source)
        letter.is_whole = True
        if letter.receive:
            self._hand_over(letter, letter.receive)

    def _hand_over(self, letter: Letter, receive: Receive) -> None:
        if letter.is_stored:
            self._stored_bytes -= letter.size + _LETTER_BYTES
        if receive.into is not None:
            if letter.data is not receive.into and letter.data and (room := len(receive.into)):
                receive.into[: letter.size] = memoryview(letter.data)[:room]
            letter.data = receive.into = None
        letter.receive = None
        self._finish(receive)


def _remove(
    queues: dict[int, deque[Receive]] | dict[int, deque[Letter]], context: int, item: object
) -> None:
    queues[context].remove(item)  # type: ignore[arg-type]
    if not queues[context]:
        del queues[context]
