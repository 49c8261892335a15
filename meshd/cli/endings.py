"""Which signals end a command."""

import signal

from meshd import slurm


def ending_signals() -> list[int]:
    """Each asks for an orderly end. Under `nohup`, SIGHUP stays ignored."""
    found = {signal.SIGINT, signal.SIGTERM, *(slurm.SIGNALS if slurm.is_in_a_job() else ())}
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        found.add(signal.SIGHUP)
    return sorted(found)
