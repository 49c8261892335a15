"""Users' text stays text, wherever it is written."""

import re
from datetime import datetime
from textwrap import indent
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would otherwise obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def log_line(time: float, group: str, rank: int | None, text: str) -> str:
    who = group if rank is None else f"{group}[{rank}]"
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S} {who}: {printable(text)}"


def finding_text(finding: dict[str, Any]) -> str:
    faults = "".join(f"\n    {fault}" for fault in finding["faults"]) or " none"
    return (
        f"\n{finding['kind']}, in seed {finding['seed']}:\n{indent(finding['message'], '  ')}\n"
        f"  Faults needed:{faults}\n  Replay: {finding['replay']}"
    )
