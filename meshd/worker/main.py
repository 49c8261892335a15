"""A worker process, from its start to its exit."""

import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from meshd import slurm
from meshd.debugging.stacks import write_stack_when_asked
from meshd.mailbox.lifeline import arm_lifeline
from meshd.worker import messages
from meshd.worker.channel import Channel
from meshd.worker.imports import ImportLog
from meshd.worker.session import Owner, run_epoch
from meshd.worker.tracing import make_session


def work(channel_fd: int, lifeline_fd: int) -> NoReturn:
    """It exits without waiting for the program's threads, which may never end."""
    status = 1
    try:
        arm_lifeline(lifeline_fd)
        if not slurm.is_in_a_job():  # so that a KeyboardInterrupt is the program's own
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.register_at_fork(after_in_child=_heed_sigterm)
        write_stack_when_asked()
        sys.meta_path.insert(0, imports := ImportLog())
        owner = Owner(Channel(socket.socket(fileno=channel_fd), messages.ToWorker), imports)
        run_epoch(owner, os.getpid(), make_session)
        status = 0
    except SystemExit as leaving:
        status = exit_status(leaving)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):  # the program may have replaced or closed it
            sys.stdout.flush()
        os._exit(status)


def _heed_sigterm() -> None:
    """Under Slurm a worker does not, but `multiprocessing` ends a program's children with it."""
    if slurm.is_in_a_job():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def exit_status(leaving: SystemExit) -> int:
    """As the interpreter does, this prints a code that is no number."""
    if leaving.code is None or isinstance(leaving.code, int):
        return (leaving.code or 0) & 0xFF
    print(leaving.code, file=sys.stderr)
    return 1
