"""MPI.Request, with its persistent and generalized kinds."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from meshd.script import requests
from meshd.script.engine import engine
from meshd.script.mpi.constants import UNDEFINED
from meshd.script.mpi.context import Context
from meshd.script.mpi.errors import SUCCESS, MPIError, error
from meshd.script.mpi.handles import Handle, State, call_users
from meshd.script.mpi.lacking import add_lacking
from meshd.script.mpi.pickling import pickle
from meshd.script.mpi.status import EMPTY, Outcome, Status
from meshd.script.requests import Receive, Task, Work

Statuses = list[Status] | None

_serve_deferred, _count_call = engine.endpoint.serve_deferred, engine.endpoint.enter


def _nothing() -> Work[None]:
    yield ()


SUCCEEDED: Task[Outcome | None] = engine.spawn(_nothing())


class Operation(State):
    """Its task is None while it is inactive."""

    receive: Receive | None = None  # what Cancel cancels
    again: Callable[["Operation"], Work[Outcome | None]] | None = None  # if it is persistent

    def __init__(
        self, context: Context | None = None, task: Task[Outcome | None] | None = None
    ) -> None:
        self.context = context
        self.task = task

    def start(self, work: Work[Outcome | None]) -> Self:
        task = engine.start(work)
        if task.error:  # its arguments were refused
            raise task.error
        self.task = task
        return self

    def outcome(self) -> Outcome:
        return (self.task and self.task.outcome()) or EMPTY

    def retire(self) -> None:
        self.task = self.receive = None

    def cancel(self) -> None:
        """Whether that is in time depends on timing, and so is a choice."""
        with engine.atomically():
            receive = self.receive or getattr(self.task, "receive", None)
            if (
                engine.choose(lambda: [bool(receive and not receive.is_matched)], blocks=True)
                and receive
            ):
                engine.inbox.cancel(receive)

    def value_of(self, outcome: Outcome) -> Any:
        return pickle.decode(outcome.pickled) if outcome.pickled else None


def conclude(outcome: Outcome, status: Status | None, context: Context | None) -> None:
    if status is not None:
        status._fill(outcome)
    if isinstance(outcome.error, MPIError) and context:
        raise context.handled(outcome.error)


def _status_at(statuses: Statuses, position: int) -> Status | None:
    if statuses is None:
        return None
    if len(statuses) <= position:
        if not isinstance(statuses, list):
            return None
        statuses.append(Status())
    statuses[position].error = SUCCESS
    return statuses[position]


def _active(requests: Sequence["Request"]) -> dict[int, Task[Any]]:
    for request in requests:
        if not isinstance(request, Request):
            raise TypeError(f"expected MPI.Request, not {type(request).__name__}")
    return {at: it._mpi.task for at, it in enumerate(requests) if it._mpi.task}


def _one_done(tasks: dict[int, Task[Any]], *, blocks: bool) -> int | None:
    def done() -> list[int]:
        return [position for position, task in tasks.items() if task.done]

    return engine.choose(done, blocks=blocks, has_rivals=len(tasks) > 1)


def _all_done(requests: Sequence["Request"], *, blocks: bool) -> bool:
    if not (tasks := list(_active(requests).values())):
        return True
    if blocks:
        _await(tasks)
        return True
    return engine.choose(lambda: [0] * _are_done(tasks), blocks=False, has_rivals=False) is not None


def _are_done(tasks: list[Task[Any]]) -> bool:
    while tasks and tasks[-1].done:
        tasks.pop()
    return not tasks


def _await(tasks: list[Task[Any]]) -> None:
    for task in tasks:
        if not task.done and not _serve_deferred(task):
            engine.wait(lambda: _are_done(tasks))
            return
    _count_call(True)


def _any(
    requests: Sequence["Request"], status: Status | None, *, blocks: bool, retires: bool = True
) -> tuple[int, bool, Any]:
    if not (tasks := _active(requests)):
        conclude(EMPTY, _status_at(None if status is None else [status], 0), None)
        return UNDEFINED, True, None
    if (position := _one_done(tasks, blocks=blocks)) is None:
        return UNDEFINED, False, None
    return position, True, requests[position]._finish(status, retires=retires)


def _finish_all(requests: Sequence["Request"], statuses: Statuses, *, retires: bool) -> list[Any]:
    values, failure = [], None
    for position, request in enumerate(requests):
        status = None if statuses is None else _status_at(statuses, position)
        try:
            values.append(request._finish(status, retires=retires))
        except MPIError as problem:
            failure = failure or (problem if status is None else error("IN_STATUS", str(problem)))
            if status is not None:
                status.error = problem.error_code
    if failure is not None:
        raise failure
    return values


def _all(
    requests: Sequence["Request"], statuses: Statuses, *, blocks: bool, retires: bool = True
) -> list[Any] | None:
    requests = list(requests)
    if not _all_done(requests, blocks=blocks):
        return None
    return _finish_all(requests, statuses, retires=retires)


def _some(
    requests: Sequence["Request"], statuses: Statuses, *, blocks: bool, retires: bool = True
) -> tuple[list[int] | None, list[Any] | None]:
    if not (tasks := _active(requests)):
        return None, None
    positions: list[int] = []
    while tasks and (position := _one_done(tasks, blocks=blocks and not positions)) is not None:
        positions.append(position)
        del tasks[position]
    positions.sort()
    return positions, _finish_all([requests[at] for at in positions], statuses, retires=retires)


class Request(Handle[Operation]):
    _error = "REQUEST"

    def _finish(self, status: Status | None, *, retires: bool = True) -> Any:
        """Once it is done. Returns the object that it has received, if any."""
        operation = self._mpi
        task = operation.task
        is_plain = task is SUCCEEDED or getattr(task, "size", -1) >= 0  # a shortcut has done it
        if is_plain and retires and status is None:
            operation.task, self._mpi = None, self._null
            return None
        try:
            outcome = operation.outcome()
        finally:
            if retires and self:
                if not operation.again:
                    self._release()
                operation.retire()
        conclude(outcome, status, operation.context)
        return operation.value_of(outcome) if retires else None

    def Free(self) -> None:
        self._live  # noqa: B018
        self._release()

    def Cancel(self) -> None:
        self._live.cancel()

    def cancel(self) -> None:
        self.Cancel()

    def wait(self, status: Status | None = None) -> Any:
        if task := self._mpi.task:
            _await([task])
        return self._finish(status)

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return _any([self], status, blocks=False)[1:]

    def Wait(self, status: Status | None = None) -> bool:
        Request.wait(self, status)
        return True

    def Test(self, status: Status | None = None) -> bool:
        return _any([self], status, blocks=False)[1]

    def Get_status(self, status: Status | None = None) -> bool:
        return _any([self], status, blocks=False, retires=False)[1]

    get_status = Get_status

    @classmethod
    def waitany(
        cls, requests: Sequence["Request"], status: Status | None = None
    ) -> tuple[int, Any]:
        return _any(requests, status, blocks=True)[::2]

    @classmethod
    def testany(cls, requests: Sequence["Request"], status: Status | None = None) -> Any:
        return _any(requests, status, blocks=False)

    @classmethod
    def Waitany(cls, requests: Sequence["Request"], status: Status | None = None) -> int:
        return _any(requests, status, blocks=True)[0]

    @classmethod
    def Testany(cls, requests: Sequence["Request"], status: Status | None = None) -> Any:
        return _any(requests, status, blocks=False)[:2]

    @classmethod
    def Get_status_any(cls, requests: Sequence["Request"], status: Status | None = None) -> Any:
        return _any(requests, status, blocks=False, retires=False)[:2]

    @classmethod
    def waitall(cls, requests: Sequence["Request"], statuses: Statuses = None) -> Any:
        return _all(requests, statuses, blocks=True)

    @classmethod
    def testall(cls, requests: Sequence["Request"], statuses: Statuses = None) -> Any:
        values = _all(requests, statuses, blocks=False)
        return values is not None, values

    @classmethod
    def Waitall(cls, requests: Sequence["Request"], statuses: Statuses = None) -> bool:
        return _all(requests, statuses, blocks=True) is not None

    @classmethod
    def Testall(cls, requests: Sequence["Request"], statuses: Statuses = None) -> bool:
        return _all(requests, statuses, blocks=False) is not None

    @classmethod
    def Get_status_all(cls, requests: Sequence["Request"], statuses: Statuses = None) -> bool:
        return _all(requests, statuses, blocks=False, retires=False) is not None

    @classmethod
    def waitsome(cls, requests: Sequence["Request"], statuses: Statuses = None) -> Any:
        return _some(requests, statuses, blocks=True)

    @classmethod
    def testsome(cls, requests: Sequence["Request"], statuses: Statuses = None) -> Any:
        return _some(requests, statuses, blocks=False)

    @classmethod
    def Waitsome(cls, requests: Sequence["Request"], statuses: Statuses = None) -> Any:
        return _some(requests, statuses, blocks=True)[0]

    @classmethod
    def Testsome(cls, requests: Sequence["Request"], statuses: Statuses = None) -> Any:
        return _some(requests, statuses, blocks=False)[0]

    @classmethod
    def Get_status_some(cls, requests: Sequence["Request"], statuses: Statuses = None) -> Any:
        return _some(requests, statuses, blocks=False, retires=False)[0]

    get_status_any, get_status_all, get_status_some = (
        Get_status_any,
        Get_status_all,
        Get_status_some,
    )


Request._define_null("REQUEST_NULL", Operation())


class Prequest(Request):
    @classmethod
    def _can_stand_for(cls, state: Operation) -> bool:
        return state is cls._null or state.again is not None

    @classmethod
    def _for(cls, context: Context, work: Callable[[Operation], Work[Outcome | None]]) -> Self:
        operation = Operation(context)
        operation.again = work
        return cls._of(operation)

    def Start(self) -> None:
        operation = self._live
        if operation.task or not operation.again:
            raise error("REQUEST", "it has been started already, and must first be waited for")
        operation.start(operation.again(operation))

    @classmethod
    def Startall(cls, requests: Sequence["Prequest"]) -> None:
        for request in requests:
            request.Start()


add_lacking(Prequest, "partitioned messages", "Pready Pready_range Pready_list Parrived")


class _UsersOperation(Operation):
    """The script says when it is done."""

    value: Any = None

    def __init__(self, query: Any, free: Any, cancel: Any, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.signal = requests.Request()
        self._callbacks = {"query": query, "free": free, "cancel": cancel}
        self._args, self._kwargs = tuple(args or ()), dict(kwargs or {})
        self.start(self._await_signal())

    def _await_signal(self) -> Work[None]:
        yield (self.signal,)

    def _call_back(self, name: str, *first: object) -> None:
        if callback := self._callbacks[name]:
            call_users(callback, *first, *self._args, **self._kwargs)

    def outcome(self) -> Outcome:
        self._call_back("query", status := Status())
        return Outcome(status.source, status.tag, status.count, status.cancelled)

    def retire(self) -> None:
        super().retire()
        self._call_back("free")

    def cancel(self) -> None:
        self._call_back("cancel", self.signal.done)

    def value_of(self, outcome: Outcome) -> Any:
        return self.value


class Grequest(Request):
    @classmethod
    def _can_stand_for(cls, state: Operation) -> bool:
        return state is cls._null or isinstance(state, _UsersOperation)

    @classmethod
    def Start(
        cls, query_fn: Any = None, free_fn: Any = None, cancel_fn: Any = None, args: Any = None,
        kwargs: Any = None,
    ) -> Self:  # fmt: skip
        return cls._of(_UsersOperation(query_fn, free_fn, cancel_fn, args, kwargs))

    def complete(self, obj: object = None) -> None:
        if not isinstance(operation := self._live, _UsersOperation):
            raise error("REQUEST", "this is no generalized request")
        operation.value = obj
        with engine.atomically():
            engine.finish(operation.signal)

    def Complete(self) -> None:
        self.complete()
