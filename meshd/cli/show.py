"""Results as text for people, or as JSON for scripts."""

import json
import math
import os
import sys
from array import array
from collections.abc import Callable
from typing import Any

from meshd.cli.output import say
from meshd.errors import InputError
from meshd.text import name_ranks

Result = dict[str, Any]

_FEW = 8
_DIGEST_OF_NOTHING = "99aa06d3014798d86001c324468d497f"


def show(result: Result, text: str, as_json: bool) -> None:
    say(json.dumps(jsonable(result), default=str) if as_json else text, sys.stdout)


def jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null; bytes and complex numbers become lists."""
    if hasattr(value, "tolist"):
        if value.dtype.char in "gG":  # tolist() leaves long doubles as they are
            value = value.astype({"g": "d", "G": "D"}[value.dtype.char])
        value = value.tolist()
    match value:
        case dict():
            return {key: jsonable(item) for key, item in value.items()}
        case list() | tuple():
            return [jsonable(item) for item in value]
        case bytes():
            return list(value)
        case complex():
            return jsonable([value.real, value.imag])
        case float() if not math.isfinite(value):
            return None
    return value


def metrics_text(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {number_text(value)}" for name, value in metrics.items())


def number_text(value: float) -> str:
    """A count is shown whole."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if value.is_integer() and abs(value) < 2**53 else f"{value:.6g}"


def catalog_text(programs: list[Result]) -> str:
    width = max((len(program["name"]) for program in programs), default=0)
    lines = []
    for program in programs:
        settings = "  ".join(f"{k}={json.dumps(v)}" for k, v in program["settings"].items())
        lines.append(f"{program['name']:{width}}  {program['error'] or program['description']}")
        if settings:
            lines.append(f"{'':{width}}    {settings}")
    return "\n".join(lines)


def record_speller(form: str | None) -> Callable[[bytes], str]:
    if form is None:
        return bytes.hex
    if form == "text":
        return lambda record: record.decode(errors="backslashreplace").replace("\n", "\\n")
    import numpy as np

    try:
        dtype = np.dtype(form)
        np.frombuffer(b"", dtype)
    except (TypeError, ValueError, SyntaxError):
        raise InputError(f"--as takes `text` or a numpy type such as f8, not {form!r}") from None

    def spell(record: bytes) -> str:
        if len(record) % dtype.itemsize:
            raise InputError(f"a record of {len(record)} bytes is no whole number of {dtype}")
        return " ".join(map(str, np.frombuffer(record, dtype)))

    return spell


def hex_text(offset: int, data: bytes) -> str:
    rows = ((offset + at, data[at : at + 16]) for at in range(0, len(data), 16))
    return "\n".join(
        f"{at:08x}  {row.hex(' ', -4):35}  {''.join(chr(b) if 32 <= b < 127 else '.' for b in row)}"
        for at, row in rows
    )


def group_text(status: Result, *, with_complaints: bool = True) -> str:
    head = f"{status['name']}: {status['state']}"
    if script := status.get("script"):
        head += f" after {status['step']:,} calls"
    elif status["committed_step"] is not None:
        head += f" at step {status['step']}"
    if status["metrics"]:
        head += f", {metrics_text(status['metrics'])}"
    if recoveries := status["recoveries"]:
        head += f", after {recoveries} recover{'y' if recoveries == 1 else 'ies'}"
    lines = _state_lines(status)
    if script:
        lines.append(snapshot_text(script))
    if status["fields"]:
        lines.append(metrics_text(status["fields"]))
    if status["missed"]:
        lines.append(missed_beats_text(status))
    if late := status["waiting_for"]:
        lines.append(f"waiting for {name_ranks(late)} for {status['waited_s']} s")
    if pipes := status.get("pipes"):
        lines += filter(None, [records_text(pipes), *waits_text(pipes)])
    if status["checkpoint_error"]:
        lines.append(status["checkpoint_error"])
    if status.get("warning") and with_complaints:
        lines.append(status["warning"])
    error = [status["error"] + replay_hint(status)] if status["error"] and with_complaints else []
    return "\n".join([head, *(f"  {line}" for line in lines), *error])


def replay_hint(status: Result) -> str:
    if not status.get("digest"):
        return ""
    name = status["name"]
    return f"\nTo replay it: meshd export {name} {name}-failed && meshd replay {name}-failed"


def _state_lines(status: Result) -> list[str]:
    """The digests, and what they prove: nothing about other steps, or arrays that may differ."""
    members, first = status["members"], status["members"][0]
    is_current = status["committed_step"] == status["step"]
    when = "" if is_current else f" at step {status['committed_step']}"
    has_state = status.get("digest") not in (None, _DIGEST_OF_NOTHING)
    lines = [f"digest {status['digest']}{when}"] if has_state else []
    has_replicated = first["digest"] not in (None, _DIGEST_OF_NOTHING)
    shown = "digest" if has_replicated else "local_digest"
    lines += (f"rank {it['rank']}  {_member_text(it, it[shown])}".rstrip() for it in members)
    if status["error"] or not (has_state or has_replicated):
        return lines
    if has_replicated and len(members) > 1 and len({it["digest"] for it in members}) == 1:
        claim = f"all {len(members)} members {'hold' if is_current else 'held'} the same bits{when}"
        has_others = first["local_digest"] != _DIGEST_OF_NOTHING
        lines.append(f"{claim}, apart from local and split arrays" if has_others else claim)
    if steps := status.get("compared_steps"):
        counted = "1 step was" if steps == 1 else f"{steps:,} steps were"
        lines.append(f"{counted} run again after a restart, and led to the same bits")
    return lines


def records_text(pipes: Result) -> str:
    parts = []
    if pipes["consumed"] is not None:
        senders = f" from {', '.join(pipes['fed_by'])}" if pipes["fed_by"] else ""
        parts.append(f"consumed {pipes['consumed']:,}{senders}, with {pipes['in_inbox']:,} waiting")
    if pipes["pushed"] or pipes["feeds"]:
        takers = f" to {', '.join(pipes['feeds'])}" if pipes["feeds"] else ""
        parts.append(f"pushed {pipes['pushed']:,}{takers}")
    return f"records: {'; '.join(parts)}" if parts else ""


def waits_text(pipes: Result) -> list[str]:
    return [f"waiting for {name}: {why}" for name, why in pipes["waits_for"].items()]


def missed_beats_text(status: Result) -> str:
    return f"missed {status['missed']:,} of {status['missed'] + status['published']:,} beats"


def snapshot_text(script: Result) -> str:
    if script["exit_status"] is not None:
        return f"exit status {script['exit_status']}"
    age_s, obstacle = script["snapshot_age_s"], script["snapshot_obstacle"]
    text = "no snapshot yet" if age_s is None else f"the snapshot is {age_s:.1f} s old"
    return f"{text}; there is no newer one, because {obstacle}" if obstacle else text


def _member_text(member: Result, digest: str | None) -> str:
    parts = [f"host {member['host']}"] if member.get("host") else []
    if digest not in (None, _DIGEST_OF_NOTHING):
        parts.append(f"digest {digest}")
    parts += [f"{name} {count}" for name, count in member["counters"].items() if count]
    if member["restarts"]:
        parts.append(f"restarts {member['restarts']}")
    return "  ".join(parts)


def array_text(name: str, dtype: str, shape: tuple[int, ...], data: bytes) -> str:
    """A few float32 also get their bits, since equal bits are the whole point."""
    if dtype == "float32" and len(shape) == 1 and 0 < shape[0] <= _FEW:
        values = ", ".join(map(_float32_text, memoryview(data).cast("f")))
        bits = " ".join(f"{word:08x}" for word in memoryview(data).cast("I"))
        return f"{name} = [{values}]\n{'bits'.rjust(len(name))} = {bits}"
    import numpy as np  # only now: it would add a fifth to `meshd run train`

    numbers = np.frombuffer(data, dtype).reshape(shape)
    text = np.array2string(numbers, floatmode="unique", separator=", ", max_line_width=96)
    return f"{name} = {text}"


def _float32_text(value: float) -> str:
    """With as few digits as tell it from its neighbours."""
    spellings = (f"{value:.{digits}g}" for digits in range(1, 10))
    return repr(float(next((s for s in spellings if array("f", [float(s)])[0] == value), value)))


def stacks_text(stacks: list[Result]) -> str:
    import linecache

    lines = []
    for stack in stacks:
        each = "each of " if len(stack["ranks"]) > 1 else ""
        lines.append(f"{each}{name_ranks(stack['ranks'])} {stack['doing']}")
        for frame in stack["frames"]:
            lines.append(f'  File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}')
            if os.path.isfile(frame["file"]):
                lines.append(f"    {linecache.getline(frame['file'], frame['line']).strip()}")
    return "\n".join(filter(str.strip, lines))
