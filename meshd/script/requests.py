"""What can be under way: a send, a receive, or a task that is made of those."""

from collections.abc import Generator, Sequence
from typing import Any, Generic, TypeVar

ANY = -1  # as a source or a tag
RECEIPTS = 0  # the context in which a receiver says that a synchronous send has been matched
OF_COLLECTIVES = 1  # added to a communicator's context, which is even

Bytes = bytes | bytearray | memoryview
Result = TypeVar("Result")
Work = Generator[Sequence["Request"], None, Result]  # it yields what it must wait for


class Request:
    done = False
    awaited_by: "Task[Any] | None" = None


class Send(Request):
    def __init__(self, context: int, tag: int, marks: int, data: Bytes) -> None:
        self.context = context
        self.tag = tag
        self.marks = marks
        self.data = data


class Letter:
    """A message that has reached this rank, in whole or in part."""

    data: Bytes | None = None  # once it has somewhere to go
    is_whole = False
    is_stored = False  # it counts towards the inbox's limit
    receive: "Receive | None" = None

    def __init__(self, source: int, context: int, tag: int, marks: int, size: int) -> None:
        self.source = source
        self.context = context
        self.tag = tag
        self.marks = marks
        self.size = size


class Receive(Request):
    """Its message goes `into` a buffer, as far as that has room, or else to `letter.data`."""

    letter: Letter
    is_matched = False
    choice: int | None = None  # for a receive from any source: its number in the log of choices

    def __init__(self, source: int, context: int, tag: int, into: memoryview | None) -> None:
        self.source = source
        self.context = context
        self.tag = tag
        self.into = into

    def takes(self, letter: Letter) -> bool:
        return self.source in (letter.source, ANY) and self.tag in (letter.tag, ANY)


class Round(Request):
    def __init__(self, stamp: int, operation: int, dtype: int, x: Bytes, out: Bytes) -> None:
        self.x = x
        self.arguments = stamp, operation, dtype, x, out


class Task(Request, Generic[Result]):
    """Runs its work a stretch at a time, whenever all that it has yielded is done."""

    result: Result
    error: Exception | None = None
    awaits = 0

    def __init__(self, work: Work[Result]) -> None:
        self._work = work

    def resume(self) -> bool:
        """Returns whether the work has ended."""
        try:
            while not self.awaits:
                for request in next(self._work):
                    if not request.done:
                        request.awaited_by = self
                        self.awaits += 1
        except StopIteration as end:
            self.result = end.value
        except Exception as error:
            self.error = error
        return not self.awaits

    def outcome(self) -> Result:
        if self.error:
            raise self.error
        return self.result
