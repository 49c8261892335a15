"""A group's worker processes on this host: starting them, hearing them and reaping them.

    asked for  ->  started  ->  assigned  ->  dead, which is reported
                                          ->  dismissed  ->  dead, which is not

A worker runs no user's code before it is assigned, so until then it suits any epoch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from meshd.core.events import Place
from meshd.daemon.workers.interface import ProgramSpawner, WorkerProcess
from meshd.daemon.workers.output import Output
from meshd.daemon.workers.poller import Poller
from meshd.worker import messages
from meshd.worker.channel import close_all

_MESSAGES_PER_TURN = 256  # more than a full ring can need explained
_MAX_FORK_ATTEMPTS = 12  # every spare may be dead, and so may both fork servers


class ProcessListener(Protocol):
    def on_message(self, place: Place, message: messages.FromWorker) -> None:
        """Raises ValueError if no sound worker would have sent it."""

    def on_nonsense(self, place: Place, text: str) -> None: ...
    def on_lines(self, rank: int, lines: list[str]) -> None: ...
    def on_exit(self, place: Place, status: int, last_output: str) -> None: ...


@dataclass(eq=False)
class _Worker:
    place: Place
    process: WorkerProcess
    attempt: int
    output: Output = field(default_factory=Output)
    pid: int | None = None  # once it has started
    exit_fd: int = -1
    assigned: bool = False


class Processes:
    def __init__(self, spawner: ProgramSpawner, poller: Poller, listener: ProcessListener) -> None:
        self.libraries: set[str] = set()  # that workers have imported
        self._spawner = spawner
        self._listener = listener
        self._workers: dict[Place, _Worker] = {}
        self._dismissed: list[_Worker] = []
        self._poller = poller

    # What the owner reads.

    @property
    def any_dying(self) -> bool:
        return bool(self._dismissed)

    def has(self, place: Place) -> bool:
        return place in self._workers

    def has_started(self, place: Place) -> bool:
        return place in self._workers and self._workers[place].pid is not None

    def pids(self) -> dict[Place, int]:
        return {place: it.pid for place, it in self._workers.items() if it.pid is not None}

    def has_debugger(self, rank: int) -> bool:
        return any(
            it.process.has_debugger() for it in self._workers.values() if it.place[0] == rank
        )

    # Starting and ending.

    def spawn(self, place: Place, attempt: int = 1) -> None:
        if place not in self._workers:
            worker = self._workers[place] = _Worker(place, self._spawner.spawn(), attempt)
            channel_fd = worker.process.channel.socket.fileno()
            self._poller.watch(channel_fd, partial(self._read_messages, worker))
            self._poller.watch(worker.process.output_fd, partial(self._read_output, worker))

    def assign(self, place: Place, assignment: messages.Assignment, fds: list[int]) -> None:
        self.tell(place, assignment, *fds)
        self._workers[place].assigned = True

    def tell(self, place: Place, message: messages.ToWorker, *fds: int) -> None:
        """A worker that cannot be told something is dead, or has stopped reading."""
        if worker := self._workers.get(place):
            try:
                worker.process.channel.send(
                    message, fds, recurs=isinstance(message, messages.Attachment)
                )
            except (BlockingIOError, ConnectionError):
                worker.process.kill()

    def kill(self, place: Place) -> None:
        """Its exit is reported."""
        if (worker := self._workers.get(place)) and worker.pid is None:
            self._spawner.close()  # it is the fork server that does not answer
            self._reap(worker)
        elif worker:
            worker.process.kill()

    def dismiss(self, keep: Callable[[Place], bool] = lambda place: False) -> None:
        """Kill every worker, except unassigned ones that are worth keeping."""
        for place, worker in list(self._workers.items()):
            if worker.assigned or not keep(place):
                del self._workers[place]
                worker.process.kill()
                self._poller.unwatch(worker.process.channel.socket.fileno())
                if worker.pid is None:
                    self._close(worker)
                else:
                    self._dismissed.append(worker)

    def release(self) -> None:
        self.dismiss()
        self._spawner.close()

    def close(self) -> None:
        self.release()
        while self._dismissed:
            self._close(self._dismissed.pop())

    def _reap(self, worker: _Worker) -> None:
        if worker in self._dismissed:
            self._dismissed.remove(worker)
            self._close(worker)
            return
        if worker.pid is not None:
            self._read_messages(worker)
        del self._workers[worker.place]
        self._listener.on_exit(worker.place, self._close(worker), worker.output.last_words())

    def _close(self, worker: _Worker) -> int:
        process = worker.process
        process.kill()  # its children too, so that the output ends
        self._drain_output(worker)
        if lines := worker.output.feed(b""):
            self._listener.on_lines(worker.place[0], lines)
        for fd in (process.channel.socket.fileno(), process.output_fd, worker.exit_fd):
            self._poller.unwatch(fd)
        return process.close()

    def _failed_to_start(self, worker: _Worker) -> None:
        if worker.attempt == _MAX_FORK_ATTEMPTS:
            self._reap(worker)
        else:
            self._close(self._workers.pop(worker.place))
            self.spawn(worker.place, worker.attempt + 1)

    # Listening.

    def read_messages(self, place: Place) -> None:
        if (worker := self._workers.get(place)) and worker.assigned:
            self._read_messages(worker)

    def _read_messages(self, worker: _Worker) -> None:
        channel = worker.process.channel
        if not self._poller.is_watching(channel.socket.fileno()):
            return
        try:
            for _ in range(_MESSAGES_PER_TURN):
                message, fds = channel.receive()
                close_all(fds)
                self._on_message(worker, message)
        except BlockingIOError:
            pass
        except (EOFError, ConnectionError, ChildProcessError):
            self._poller.unwatch(
                channel.socket.fileno()
            )  # if it had started, its exit will say more
            if worker.pid is None:
                self._failed_to_start(worker)
        except ValueError as error:
            self._poller.unwatch(channel.socket.fileno())
            self._listener.on_nonsense(worker.place, str(error))

    def _on_message(self, worker: _Worker, message: messages.FromWorker) -> None:
        if isinstance(message, messages.Started) and worker.pid is None:
            worker.exit_fd, worker.pid = worker.process.adopt(message.pid), message.pid
            self._poller.watch(worker.exit_fd, partial(self._reap, worker))
        elif isinstance(message, messages.Imported):
            self._spawner.learn(message)
            self.libraries.update(it.module.partition(".")[0] for it in message.libraries)
        else:
            self._listener.on_message(worker.place, message)

    def read_output(self) -> None:
        """Catch up with everything printed so far."""
        for worker in (*self._dismissed, *self._workers.values()):
            self._drain_output(worker)

    def _drain_output(self, worker: _Worker) -> None:
        self._poller.drain(worker.process.output_fd, partial(self._on_output, worker))

    def _read_output(self, worker: _Worker) -> None:
        self._poller.read(worker.process.output_fd, partial(self._on_output, worker))

    def _on_output(self, worker: _Worker, data: bytes) -> None:
        if lines := worker.output.feed(data):
            self._listener.on_lines(worker.place[0], lines)
