"""Putting a program's exception into words for its user."""

import traceback
from pathlib import Path
from types import TracebackType

from meshd import limits
from meshd.errors import InputError, Reshaped
from meshd.mailbox.tickets import TicketStatus
from meshd.program.spec import Spec
from meshd.relay.exchange import Mismatch
from meshd.worker.awaiting import in_our_words

MAX_TROUBLE_CHARS = 16_000
_RUNTIME = str(Path(__file__).parent.parent)


def describe_trouble(
    error: BaseException, spec: Spec, dropped_call: str | None
) -> tuple[TicketStatus, str]:
    """`dropped_call` tells of a call that the program never awaited, which may be the cause."""
    if isinstance(error, Reshaped):
        status, text = TicketStatus.RESHAPED, str(error)
    elif isinstance(error, InputError):
        status, text = TicketStatus.REFUSED, str(error)
    elif isinstance(error, Mismatch):
        status, text = TicketStatus.MISMATCH, dropped_call or str(error)
    else:
        status, text = TicketStatus.RAISED, _format_traceback(in_our_words(error))
        if cause := _limit_behind(error, spec.manifest.mem_mb) or dropped_call:
            text += f"\n{cause}."
    text = text.replace(spec.image, spec.source).encode(errors="replace").decode()
    if len(text) > MAX_TROUBLE_CHARS:
        text = f"{text[: MAX_TROUBLE_CHARS // 2]}\n...\n{text[-MAX_TROUBLE_CHARS // 2 :]}"
    return status, text


def _limit_behind(error: BaseException, mem_mb: int | None) -> str | None:
    if isinstance(error, MemoryError) and mem_mb is not None:
        return f"That is past its memory cap: `mem_mb` is {mem_mb}"
    if isinstance(error, MemoryError) and (limit := limits.name_address_limit()):
        return f"That is past {limit}"
    if isinstance(error, OSError) and not isinstance(error, BlockingIOError):
        explained = limits.explain(error)
        return explained if error.strerror not in (None, explained) else None
    return None


def _format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, programs_part(error))).rstrip()


def programs_part(error: BaseException) -> TracebackType | None:
    """Its traceback without the runtime's frames, which only stand in its user's way."""
    kept, entry, part = [], error.__traceback__, None
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith((_RUNTIME, "<frozen ")):
            kept.append(entry)
        entry = entry.tb_next
    for entry in reversed(kept):
        part = TracebackType(part, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return part
