"""`meshd stacks`: where every rank is and what it waits for, with like ranks folded together."""

from msgspec import Struct
from msgspec.structs import replace

from meshd.daemon.driver import Driver
from meshd.daemon.workers.inspection import Dump, Frame
from meshd.relay.stall import WaitingCall
from meshd.text import name_ranks


class Stack(Struct, frozen=True):
    ranks: list[int]
    doing: str
    frames: tuple[Frame, ...]  # outermost first


async def stacks_of(driver: Driver) -> list[Stack]:
    dumps, spec = await driver.workers.dump_stacks(), driver.spec
    status, waits = driver.status(), driver.group.kind.waits()
    folded: dict[tuple[str, tuple[Frame, ...]], list[int]] = {}
    for rank in range(spec.size):
        dump = dumps.get(rank) or Dump(trouble=f"has no process; the group is {status.state}")
        frames = tuple(_in_source(it, spec.image, spec.source) for it in dump.frames)
        places = {f"{it.file}:{it.line}" for it in frames}
        calls = [it for it in waits.get(rank, ()) if it.where in places]
        late = [it for it in status.waiting_for if it != rank]
        folded.setdefault((_doing(dump, calls, late), frames), []).append(rank)
    return [Stack(ranks, doing, frames) for (doing, frames), ranks in folded.items()]


def _in_source(frame: Frame, image: str, source: str) -> Frame:
    return replace(frame, file=frame.file.replace(image, source))


def _doing(dump: Dump, calls: list[WaitingCall], late: list[int]) -> str:
    if dump.trouble:
        return dump.trouble
    if calls:
        whom = f", for {name_ranks(late)}" if late and calls[0].in_round else ""
        return f"waits in {' and '.join(it.text for it in calls)}{whom}"
    if not dump.frames:
        return "is outside the program, and waits for its next task or step"
    return f"is in {dump.call}()" if dump.call else "runs its own code"
