"""What a step program's member tells its owner when it cannot go on, so that the owner can tell a
deadlock from a slow peer. It is read off the parked coroutines, and so costs a call nothing."""

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
from msgspec.structs import replace

from meshd.mailbox.tickets import U32_MAX
from meshd.native import TIMED_OUT
from meshd.program.spec import Spec
from meshd.relay.communicator import OF_COLLECTIVES, Collective, Communicator, Subgroup
from meshd.relay.exchange import Activity, Exchange, Mismatch
from meshd.relay.rounds import Rounds
from meshd.relay.stall import Letter, Stall, WaitingCall
from meshd.worker import messages
from meshd.worker.awaiting import Work
from meshd.worker.device import INITS, Device
from meshd.worker.stepper import Ring

Ticket = tuple[int, int, int, int]

_SHOWN_ARGUMENTS = "to", "source", "tag", "root", "op"


class StallReporter:
    def __init__(
        self, spec: Spec, device: Device, exchange: Exchange, ring: Ring,
        send: Callable[[messages.Stalled], None],
    ) -> None:  # fmt: skip
        self._spec = spec
        self._device = device
        self._exchange = exchange
        self._ring = ring
        self._send = send
        self._tickets = 0
        self._last: Stall | None = None

    def take_ticket(self) -> Ticket | None:
        """Wait for the next one, emptying the channels meanwhile. None once the ring is closed."""
        ring, has_told = self._ring, False
        while not ring.closed():
            if ticket := ring.claim():
                self._tickets = (ticket[0] + 1) & U32_MAX
                return ticket
            has_told = (
                self._exchange.await_ticket(ring, not has_told) == TIMED_OUT and self.report()
            )
        return None

    def report(self, work: Work | None = None) -> bool:
        """After a wait has run out, in `work`, a parked step, or neither. False if it is over."""
        exchange, stepper = self._exchange, self._device.stepper
        if not (counters := exchange.stall()):
            return False
        work = (stepper and stepper.parked) or work
        stall = Stall(
            self._call_in(work) if work else None, self._when(bool(work)), self._tickets, *counters,
            tuple(self._letters()), exchange.inbox_is_full(),
        )  # fmt: skip
        if stall != self._last and (work or self._spec.size > 1):
            self._send(messages.Stalled(stall))
        self._last = stall
        return True

    def fall_silent(self) -> None:
        """After a failure, which is the cause of whatever the others now wait for."""
        self._send = lambda stalled: None

    def check_for_leftovers(self) -> None:
        """Of those that have come by now. Later ones are in the next report."""
        self._exchange.drain()
        for letter in self._letters():
            if letter.is_left_over:
                raise Mismatch(letter.as_left_over(self._device.ctx.rank))

    def _when(self, is_waiting: bool) -> str:
        step = self._device.ctx.step
        if is_waiting:
            return _name_time(self._device.activity, step)
        return f"step {step - 1}" if step else "init"

    def _letters(self) -> Iterator[Letter]:
        device = self._device
        is_past_init = device.state.gauges.counters[INITS] and device.activity is not Activity.INIT
        for source, phase, step, context, tag in self._exchange.letters():
            what, scope = f"a message with tag {tag}", context & ~OF_COLLECTIVES
            if context & OF_COLLECTIVES:
                what = f"its part of {Collective.of_tag(tag).name.lower()}()"
            known = (it for it in device.ctx._subgroups.values() if it._context == scope)
            if subgroup := next(known, None):
                what += f" of subgroup({list(subgroup._ranks)})"
            elif scope:
                what += " of another subgroup"
            is_left_over = {
                Activity.STEP: step < device.ctx.step,
                Activity.INIT: bool(is_past_init),
                Activity.EXPORT: False,  # that fails only the export
            }[activity := Activity(phase)]
            when = _name_time(activity, step)
            yield Letter(source, what, when, is_left_over, bool(scope) and not subgroup)

    def _call_in(self, work: Work) -> WaitingCall:
        frames = list(_frames(work))
        calls = (at for at, frame in enumerate(frames) if _is_a_call_to_us(frame))
        if (at := next(calls, None)) is None:
            call = self._device.state.compiled_call or WaitingCall("a collective", "program.c")
            return replace(call, where=call.where.replace(self._spec.image, self._spec.source))
        own = [it for it in frames[:at] if it.f_code.co_filename.startswith(self._spec.image)]
        caller = (own or frames[:at] or frames)[-1]
        file = caller.f_code.co_filename.replace(self._spec.image, self._spec.source)
        name, arguments = frames[at].f_code.co_name, frames[at].f_locals
        on = arguments["self"]
        subgroup = on._ranks if isinstance(on, Subgroup) else None
        text = f"{name}({', '.join(_spell(arguments))})"
        return WaitingCall(
            f"subgroup({list(subgroup)}).{text}" if subgroup else text,
            f"{file}:{caller.f_lineno}",
            isinstance(on, Rounds) and name in vars(Rounds),
            subgroup,
        )


def _name_time(activity: Activity, step: int) -> str:
    return f"step {step}" if activity is Activity.STEP else activity.name.lower()


def _frames(work: Any) -> Iterator[FrameType]:
    """Of a coroutine and of all that it awaits, outermost first."""
    while frame := getattr(work, "cr_frame", None) or getattr(work, "gi_frame", None):
        yield frame
        work = getattr(work, "cr_await", None) or getattr(work, "gi_yieldfrom", None)


def _is_a_call_to_us(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in (Communicator.__module__, Rounds.__module__)


def _spell(arguments: dict[str, Any]) -> Iterator[str]:
    if isinstance(x := arguments.get("x"), np.ndarray):
        yield f"{x.dtype} {x.shape}"
    for name in _SHOWN_ARGUMENTS:
        if name in arguments:
            value = arguments[name]
            yield f"{name}={value!r}" if isinstance(value, str) else f"{name}={value}"
