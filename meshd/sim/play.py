"""Playing one plan: the real daemon under trio, through as many lives as the plan costs it."""

import os
import shutil
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import TextIOBase
from types import FrameType

import trio
from msgspec.structs import replace

from meshd.daemon.service import Options, open_daemon
from meshd.program.kinds import ProgramKind
from meshd.program.manifest import Policy
from meshd.program.spec import MAX_STEPS, Spec
from meshd.relay.links import geometry_of
from meshd.sim.cluster.cluster import SimulatedCluster
from meshd.sim.host.clients import Clients
from meshd.sim.host.machine import SimulatedMachine
from meshd.sim.host.neighbours import Neighbours
from meshd.sim.host.process import Overrun
from meshd.sim.plan import FaultKind, Plan
from meshd.sim.record import History, Probe, Record, Sign
from meshd.sim.world.world import Audience, Subject, World
from meshd.worker.messages import name_exit

_PATIENCE_S = 30.0
_CLUSTER_PATIENCE_S = 120.0
_RESTART_S = 0.02


def play(
    subject: Subject, plan: Plan, *, script: History | None = None, probe: Probe | None = None,
    audience: Audience | None = None, rounds_per_step: float = 1.0,
) -> Record:  # fmt: skip
    """With a `script`, the group runs those tasks at those steps and no others."""
    world = World(subject, plan, probe, audience or Audience())
    pace, size = plan.pace, subject.spec.size
    round_s = pace.latency_s + geometry_of(size).slot_bytes * size / pace.bytes_per_s
    step_s = (pace.step_s + max(1.0, rounds_per_step) * round_s) * (1 + pace.jitter)
    spec = replace(subject.spec, link=plan.link)
    if script is not None and subject.has_commits:
        manifest = replace(spec.manifest, policy=Policy.ON_DEMAND, hz=None)
        spec = replace(spec, manifest=manifest, steps=MAX_STEPS if subject.has_step else None)
    # Ten minutes take long to sample, and the program's own limit may be less than a stall.
    hangs = any(fault.kind is FaultKind.HANG for fault in plan.faults)
    deadline_ms = min(2**31, int(1000 + 10_000 * step_s)) if hangs else 2**31
    spec = replace(spec, manifest=replace(spec.manifest, task_ms=deadline_ms))
    patience_s = _CLUSTER_PATIENCE_S if subject.hosts > 1 else _PATIENCE_S
    _watch_progress(world, patience_s + 1000 * step_s, None)

    try:
        with _repeatable_trio(plan.seed), _watched(world), muted(not (audience and audience.tell)):
            try:
                trio.run(_attend, world, spec, script, clock=world.timeline)
            finally:
                world.unwinding = True
                for process in world.processes:
                    process.unwind()
    finally:
        for disk in (
            subject.scratch.glob(f"disk-{os.getpid()}-*")
            if plan.durable or subject.hosts > 1 or subject.kind is ProgramKind.JOB
            else ()
        ):
            shutil.rmtree(disk)
    if world.escaped and not isinstance(world.escaped, Overrun):
        raise world.escaped
    return world.record


async def _attend(world: World, spec: Spec, script: History | None) -> None:
    if script is None and world.subject.hosts > 1:
        return await SimulatedCluster(world, spec).run()
    while not world.over:
        machine = SimulatedMachine(world)
        state = machine.path / "state" if world.plan.durable else None
        neighbours = Neighbours(world, machine.life)
        options = Options(state=state, machine=machine, home=machine, plumbing=neighbours)
        with machine.powered():
            async with open_daemon(machine, options) as daemon, trio.open_nursery() as around:
                if spec.manifest.has_pipes:
                    around.start_soon(neighbours.run)
                async with trio.open_nursery() as requests:
                    clients = Clients(world, machine, spec, daemon, neighbours, requests)
                    await (clients.see_through() if script is None else clients.follow(script))
                around.cancel_scope.cancel()
        if not world.over:
            await trio.sleep(_RESTART_S)


def _watch_progress(world: World, patience_s: float, before: object) -> None:
    """Once faults stop, the group must get on."""
    now = world.step, len(world.record.fired)
    if now == before:
        world.end(Sign.STUCK, f"it stood at step {world.step} for {patience_s:.0f} simulated s")
    elif not world.over:
        world.timeline.after(patience_s, lambda: _watch_progress(world, patience_s, now))


@contextmanager
def _watched(world: World) -> Iterator[None]:
    """An endless loop takes no virtual time. This counts CPU time, so a debugger may pause.

    A loop in native code keeps `look` from running. Then SIGPROF ends the process."""
    task_ms, before = world.subject.spec.manifest.task_ms, None

    def look(number: int, frame: FrameType | None) -> None:
        nonlocal before
        signal.setitimer(signal.ITIMER_PROF, 2 * period_s)
        if before == (before := world.timeline.now_s) and frame:
            spec = world.subject.spec
            stack = [f for f in traceback.extract_stack(frame) if f.filename.startswith(spec.image)]
            where = "".join(traceback.format_list(stack)).replace(spec.image, spec.source)
            world.end(Sign.STUCK, f"it computed for over {task_ms} ms (`task_ms`) in\n{where}")
            raise Overrun

    handler = signal.signal(signal.SIGVTALRM, look)
    period_s = max(task_ms / 1000, 10.0)  # a first launch imports libraries, which may take long
    signal.setitimer(signal.ITIMER_VIRTUAL, period_s, period_s)
    signal.setitimer(signal.ITIMER_PROF, 2 * period_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGVTALRM, handler)


def name_end(status: int) -> str:
    """Of a process that was playing."""
    is_overdue = status == -signal.SIGPROF
    return "computed for longer than `task_ms` in native code" if is_overdue else name_exit(status)


@contextmanager
def _repeatable_trio(seed: int) -> Iterator[None]:
    """trio shuffles its runnable tasks. These two are what it offers Hypothesis to seed that."""
    loop = sys.modules["trio._core._run"]
    vars(loop)["_ALLOW_DETERMINISTIC_SCHEDULING"] = True
    loop._r.seed(seed)
    try:
        yield
    finally:
        vars(loop)["_ALLOW_DETERMINISTIC_SCHEDULING"] = False


class _Nowhere(TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


@contextmanager
def muted(mute: bool) -> Iterator[None]:
    """Only a replay prints, or stops at a breakpoint."""
    if not mute:
        yield
        return
    hook, sys.breakpointhook = sys.breakpointhook, lambda *args, **kwargs: None
    try:
        with redirect_stdout(_Nowhere()), redirect_stderr(_Nowhere()):
            yield
    finally:
        sys.breakpointhook = hook
