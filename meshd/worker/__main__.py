"""`python -m meshd.worker ROLE CHANNEL_FD [LIFELINE_FD]`: a fork server, or a lone worker."""

import gc
import os
import signal
import sys

from meshd import slurm


def _outlast_slurms_signals() -> None:
    """They go to every process, and the daemon needs its workers for the last checkpoint. Unlike
    SIG_IGN, a handler does not pass to the commands that a program runs."""
    if slurm.is_in_a_job():
        for number in (signal.SIGINT, *slurm.SIGNALS):
            signal.signal(number, lambda number, frame: None)


def main() -> None:
    role, channel_fd = sys.argv[1], int(sys.argv[2])
    os.set_inheritable(channel_fd, False)
    _outlast_slurms_signals()
    gc.disable()  # imports make no garbage, and collections would only look for some
    from msgspec import msgpack

    from meshd.debugging.stacks import write_stack_on_a_crash
    from meshd.worker.fork_server import serve_forks
    from meshd.worker.main import work
    from meshd.worker.messages import ToWorker
    from meshd.worker.process import Role

    msgpack.Decoder(ToWorker)  # msgspec keeps what it learns of the types, so no fork has to
    gc.freeze()  # what is imported so far stays for good, which makes later collections quick
    gc.enable()
    write_stack_on_a_crash(sys.stderr.fileno(), all_threads=True)
    sys.dont_write_bytecode = True  # an image never changes
    for stop in (signal.SIGTTIN, signal.SIGTTOU):  # a prompt on the terminal fails, and never waits
        signal.signal(stop, signal.SIG_IGN)
    if role == Role.WORKER:
        work(channel_fd, int(sys.argv[3]))
    if role == Role.SANITIZING:
        os.environ.pop("LD_PRELOAD", None)  # the compiler must do without it
    serve_forks(channel_fd)


main()
