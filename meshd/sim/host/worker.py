"""A simulated worker. The daemon holds it by the same descriptors as a real one."""

import os
import socket
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from meshd.daemon.workers.output import LAST_WORDS_BYTES
from meshd.program.spec import Spec
from meshd.sim.host.links import SimulatedLinks
from meshd.sim.host.process import SimulatedProcess
from meshd.sim.host.session import SimulatedSession
from meshd.sim.world.world import HostLife, World
from meshd.worker import messages
from meshd.worker.channel import Channel
from meshd.worker.imports import ImportLog
from meshd.worker.main import exit_status
from meshd.worker.session import Owner, run_epoch

_FORK_S = 0.002


class SimulatedSpawner:
    def __init__(self, world: World, life: HostLife) -> None:
        self.links: dict[int, SimulatedLinks] = {}  # by the inode of each of their pages
        self._world = world
        self._life = life

    def for_program(self, spec: Spec) -> "SimulatedSpawner":
        return self

    def spawn(self) -> "SimulatedWorker":
        return SimulatedWorker(self._world, self._life, self.links)

    def learn(self, imported: messages.Imported) -> None:
        pass

    def close(self) -> None:
        pass


class SimulatedWorker:
    def __init__(self, world: World, life: HostLife, links: dict[int, SimulatedLinks]) -> None:
        self._links = links
        self._cleanup = cleanup = ExitStack()
        near_end, self._far_end = socket.socketpair(
            type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
        )
        cleanup.enter_context(self._far_end)
        self.channel = Channel[messages.FromWorker](near_end, messages.FromWorker)
        cleanup.callback(self.channel.close)
        self.output_fd, self._last_words_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._exit_fd = os.eventfd(0, os.EFD_CLOEXEC)
        for fd in (self.output_fd, self._last_words_fd, self._exit_fd):
            cleanup.callback(os.close, fd)
        on_exit = partial(os.eventfd_write, self._exit_fd, 1)
        self._process = SimulatedProcess(world, life.host, self._main, on_exit)
        world.timeline.after(world.stretch(_FORK_S), self._process.resume)
        if not life.alive:
            self.kill()

    def adopt(self, pid: int) -> int:
        return self._exit_fd

    def has_debugger(self) -> bool:
        return False

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> int:
        self.kill()
        self._cleanup.close()
        return self._process.status or 0

    def _main(self) -> int:
        process = self._process
        owner = Owner(_WorkersChannel(self._far_end, process), ImportLog())
        try:
            run_epoch(owner, process.pid, partial(SimulatedSession, process, self._links))
        except SystemExit as leaving:
            frames = traceback.walk_tb(leaving.__traceback__)
            if any(frame.f_globals.get("__name__") == "pdb" for frame, _ in frames):
                raise KeyboardInterrupt from None  # Python 3.14's `quit`, in place of BdbQuit
            return exit_status(leaving)
        except Exception:
            if not process.has_exited():
                os.write(self._last_words_fd, traceback.format_exc().encode()[-LAST_WORDS_BYTES:])
            return 1
        return 0


class _WorkersChannel(Channel[messages.ToWorker]):
    def __init__(self, sock: socket.socket, process: SimulatedProcess) -> None:
        super().__init__(sock, messages.ToWorker)
        self._process = process

    def send(self, message: object, fds: Sequence[int] = (), *, recurs: bool = False) -> None:
        self._process.on_send(message)
        super().send(message, fds, recurs=recurs)
        self._process.world.alert_daemon()

    def receive(self) -> tuple[messages.ToWorker, list[int]]:
        while True:
            try:
                return super().receive()
            except BlockingIOError:
                pass
            self._process.wait_for_daemon()
