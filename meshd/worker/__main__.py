"""A worker process: `python -m meshd.worker CHANNEL_FD`."""

import faulthandler
import gc
import signal
import socket
import sys
from contextlib import suppress


def main() -> None:
    gc.disable()  # imports make no garbage, and collections would only look for some
    from meshd.worker import messages
    from meshd.worker.channel import Channel
    from meshd.worker.loop import Owner, WorkerSession, stay

    gc.freeze()  # what is imported so far stays for good, which makes later collections quick
    gc.enable()
    faulthandler.enable()  # a crash in native code leaves a traceback among the last words
    sys.dont_write_bytecode = True  # an image never changes
    for stop in (signal.SIGTTIN, signal.SIGTTOU):  # a prompt on the terminal fails, and never waits
        signal.signal(stop, signal.SIG_IGN)
    sock = socket.socket(fileno=int(sys.argv[1]))
    sock.set_inheritable(False)
    owner = Owner(Channel(sock, messages.ToWorker))
    with suppress(EOFError, BrokenPipeError):
        while True:
            stay(owner, WorkerSession)
            gc.collect()  # a program is often a cycle, and it holds the old view's memory


main()
