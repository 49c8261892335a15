"""`run` and `exec` under Slurm."""

import atexit
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from meshd import slurm
from meshd.cli.options import was_given
from meshd.cli.output import complain
from meshd.errors import InputError

if TYPE_CHECKING:
    from meshd.daemon.driver import Reporter
    from meshd.daemon.service import Daemon, Options

OpenDaemon = Callable[["Reporter", "Options"], AbstractAsyncContextManager["Daemon"]]


def size_asked_for(n: int, *, is_one_run: bool) -> int:
    """Without -n, a job step has a rank for each task."""
    return slurm.required_job_step().tasks if is_one_run and not was_given("n") else n


def run_alone_or_in_step(
    main: Callable[[OpenDaemon | None], int], size: int, *, is_one_run: bool, unencrypted: bool,
    environment: Mapping[bytes, bytes] | None = None,
) -> int:  # fmt: skip
    """`main` is given what opens the daemon of a job step. Only task 0 runs it. `environment` is
    for a script's ranks on this task's node."""
    if is_one_run:
        step = slurm.required_job_step()
        if step.task:
            return _follow(step, environment, encrypts=not unencrypted)
        return _lead(step, main, size, encrypts=not unencrypted)
    if unencrypted:
        raise InputError("--unencrypted needs --slurm, since one host sends nothing")
    if (found := slurm.job_step()) and found.tasks > 1 and not found.task:
        complain(
            f"srun has started {found.tasks} tasks, and each is about to make a separate run. "
            "Add --slurm to make them one run"
        )
    return main(None)


def _lead(
    step: slurm.JobStep, main: Callable[[OpenDaemon], int], size: int, *, encrypts: bool
) -> int:
    from meshd.cli.loop import run_trio
    from meshd.cli.spool import spooled
    from meshd.cluster.slurm.leader import StepLeader
    from meshd.cluster.slurm.meeting import signal_step

    leader = StepLeader(step, size, encrypts=encrypts)
    try:
        with ExitStack() as stack:
            for fd in (1, 2):  # or a reader that pauses would make this task seem silent
                if not os.isatty(fd):
                    stack.enter_context(spooled(fd))
            return main(leader.open_daemon)
    finally:
        if not leader.has_opened:
            run_trio(leader.dismiss)
        if leader.has_stragglers:
            atexit.register(signal_step, step, "KILL")  # last of all, since it ends this task too


def _discard_stdin() -> None:
    """srun sends its stdin to every task, and stalls if one does not read it or closes it."""
    with suppress(OSError):
        while os.read(0, 64 << 10):
            pass


def _follow(
    step: slurm.JobStep, environment: Mapping[bytes, bytes] | None, *, encrypts: bool
) -> int:
    """The status of a step is the highest of its tasks', so task 0's counts if this is 0."""
    from meshd.cli.loop import run_trio
    from meshd.cluster.slurm.follower import follow
    from meshd.cluster.slurm.meeting import signal_step
    from meshd.daemon.log import Log

    threading.Thread(target=_discard_stdin, daemon=True).start()
    with closing(Log()) as log:
        fate = run_trio(partial(follow, step, log, environment, encrypts=encrypts))
    if fate and step.task == 1:
        complain(f"task 0 of the job step {fate}, and it leads the run")
    if fate:
        signal_step(step, "CONT")  # if it was stopped, it now finds us gone, and saves what it has
    return 1 if fate else 0
