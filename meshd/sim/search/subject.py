"""Loading the program that is to be simulated."""

import faulthandler
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import msgspec

from meshd import limits
from meshd.errors import InputError
from meshd.mailbox.region import Budget
from meshd.program.items import names_a_file, parse_set, read_item_file
from meshd.program.kinds import ProgramKind, kind_of_program
from meshd.program.loader import load_class, take_modules
from meshd.program.manifest import Policy
from meshd.program.scratch import Scratch
from meshd.program.spec import LoadRequest, Spec, prepare
from meshd.sim.host.ambient import virtualised
from meshd.sim.play import muted
from meshd.sim.world.world import Subject

MAX_SIMULATED_MEMBERS = 256
MAX_MEMBER_STEPS = 2_000_000  # the view's digest is kept for each
MAX_ITEMS = 10_000


@contextmanager
def open_subject(
    request: LoadRequest, hosts: int = 1, items: str | None = None
) -> Iterator[Subject]:
    """Until the block ends, this process's clocks and generators belong to the simulator."""
    if not 1 <= request.size <= MAX_SIMULATED_MEMBERS:
        raise InputError(
            f"-n: a simulated group has 1 to {MAX_SIMULATED_MEMBERS} members, not {request.size}"
        )
    limits.raise_descriptor_limit()
    with ExitStack() as stack:
        scratch = stack.enter_context(Scratch()).path
        spec = prepare(request if hosts > 1 else replace(request, size=1), scratch)
        steps = spec.manifest.sim_steps if request.steps is None else request.steps
        lines = _items_of(spec, str(steps) if items is None else items, given=items is not None)
        steps = len(lines) if spec.manifest.policy is Policy.JOB else steps
        if steps * request.size > MAX_MEMBER_STEPS:
            raise InputError(
                f"--steps times -n can be at most {MAX_MEMBER_STEPS:,} in a simulation"
            )
        if not spec.is_compiled:  # a program.c shows its own frames
            faulthandler.enable(sys.__stderr__ or sys.stderr)
        stack.enter_context(virtualised())
        stack.enter_context(chdir("."))  # and back, if the program has moved
        stack.callback(setattr, sys, "path", sys.path.copy())
        methods = _methods(spec.image, spec.source)
        has_step = "step" in methods
        kind = kind_of_program(has_step, spec.manifest)
        if hosts > 1 and (kind is ProgramKind.TASK or spec.manifest.has_pipes):
            raise InputError("--hosts needs a step or job program without pipes")
        spec = msgspec.structs.replace(spec, size=request.size, steps=steps if has_step else None)
        gc.freeze()  # what is imported so far stays, which makes later collections quick
        stack.callback(gc.unfreeze)
        yield Subject(
            spec, steps, kind, "request" in methods, scratch, Budget().limit_bytes, hosts, lines
        )


def _items_of(spec: Spec, items: str, *, given: bool) -> tuple[bytes, ...]:
    if spec.manifest.policy is not Policy.JOB:
        if given:
            raise InputError(f'--items is for programs with `policy = "job"`, unlike {spec.name}')
        return ()
    if names_a_file(items):
        lines = read_item_file(Path(items))
    else:
        lines = (b"%d" % item for start, end in parse_set(items) for item in range(start, end))
    if len(found := tuple(islice(lines, MAX_ITEMS + 1))) > MAX_ITEMS:
        raise InputError(f"a simulated job has at most {MAX_ITEMS:,} items")
    return found


def _methods(image: str, source: str) -> list[str]:
    try:
        with muted(True):
            return dir(load_class(image, source))
    except (Exception, SystemExit):  # the first launch will report it
        return ["step"]
    finally:
        take_modules(image)
