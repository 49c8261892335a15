"""What a worker's process becomes once it knows its program: its limits, and its debugging aids."""

import faulthandler
import os
import resource
from collections.abc import Callable
from contextlib import suppress

from meshd.debugging.prompt import Wish, serve_breakpoints
from meshd.errors import InputError
from meshd.worker.messages import Assignment, Debugging


def set_up_process(assignment: Assignment, ask_user: Callable[[Debugging], str]) -> None:
    spec, manifest = assignment.spec, assignment.spec.manifest
    with suppress(OSError):  # they have been taken from us meanwhile
        os.sched_setaffinity(0, assignment.cores)
    if manifest.mem_mb is not None and not spec.options.sanitize:  # which reserves terabytes
        resource.setrlimit(resource.RLIMIT_DATA, (manifest.mem_mb << 20,) * 2)
    if manifest.nice is not None:
        try:
            os.setpriority(os.PRIO_PROCESS, 0, manifest.nice)
        except PermissionError:
            raise InputError("program.toml: this user may not lower `nice` that far") from None

    def ask(text: bytes, wish: Wish) -> str:
        return ask_user(Debugging(text, int(wish)))

    def in_source(text: str) -> str:
        return text.replace(spec.image, spec.source)

    serve_breakpoints(assignment.rank, ask if assignment.has_terminal else None, in_source)
    if spec.is_compiled:
        faulthandler.disable()  # a program.c shows its own frames
