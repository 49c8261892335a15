"""The text port's requests about jobs, in the original meshd's columns. Its members are ranks."""

import hashlib
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import trio

from meshd.control.text_port.wire import number
from meshd.errors import Error, InputError
from meshd.program.items import names_a_file
from meshd.text import printable, suggest
from meshd.values import from_wire

MAX_ROWS = 100_000
_MAX_FRAME_CHARS = 64 << 20
_PAGE_ROWS = 10_000
_AWAIT_PROGRAM_S = 2.0
_LOOK_S = 0.05

Result = dict[str, Any]
CallMethod = Callable[..., Awaitable[Result]]


def _number(word: str) -> int:
    if (value := number(word.removeprefix("-"))) is None:
        raise ValueError
    return -value if word.startswith("-") else value


_READERS: dict[str, Callable[[str], object]] = {
    "op": _number,
    "priority": _number,
    "attempts": _number,
    "deadline": float,
    "results": str,
    "members": lambda word: list(map(_number, word.split(","))),
    "setup": lambda word: [list(map(_number, task.split(":"))) for task in word.split(",")],
}


async def submit(call: CallMethod, words: Sequence[str]) -> str:
    names, _, items, *pairs = words
    if names_a_file(items):
        raise InputError(f"usage: SET is a count, or a list of a, a-b and a-, not {items[:80]}")
    options = {}
    for key, word in zip(pairs[::2], pairs[1::2], strict=True):
        if key not in _READERS:
            raise InputError(f"usage: a job has no key {key[:80]}; {suggest(key, _READERS)}")
        try:
            options[key] = _READERS[key](word)
        except ValueError:
            raise InputError(f"usage: {key} cannot be {word[:80]}") from None
    group = await _first_running(call, names.split(","))
    job = await call("job_submit", name=group["name"], items=items, **options)
    ranks = job["options"]["members"] or range(len(group["members"]))
    return (
        f"ok job {job['job']} program {job['name']} items {_count(job['items'])} on {len(ranks)} "
        f"member(s) ({','.join(map(str, ranks))})"
    )


async def _first_running(call: CallMethod, names: list[str]) -> Result:
    with trio.move_on_after(_AWAIT_PROGRAM_S):
        while True:
            for name in names:
                with suppress(Error):
                    if (group := await call("status", name=name))["state"] in (
                        "running",
                        "recovering",
                    ):
                        return group
            await trio.sleep(_LOOK_S)
    raise InputError(f"no member runs {','.join(names)[:200]} (load and start it first)")


def _count(count: int | None) -> str:
    return "endless" if count is None else str(count)


def _job_line(job: Result) -> str:
    return (
        f"job {job['job']} program {job['name']} state {job['state']} priority {job['priority']} "
        f"items {_count(job['items'])} done {job['done']} failed {job['failed']} "
        f"leased {job['leased']} queued {_count(job['queued'])} dupes {job['dupes']} "
        f"mode {job['mode']} elapsed_ms {job['elapsed_ms']} rate {job['rate']:.1f}"
    )


async def listing(call: CallMethod) -> list[str]:
    jobs, rates = (await call("jobs"))["jobs"], Counter[str]()
    active = [job for job in jobs if job["state"] == "running"]
    for job in active:
        rates[job["name"]] += job["rate"]
    return [
        f"jobs system 0 leader 0 role leader lid 0 commit 0 jobs {len(jobs)} active {len(active)} "
        f"held {sum(len(job['leases']) for job in jobs)} unconfirmed 0 staged 0 parked 0 "
        f"rate {rates.total():.1f}",
        *map(_job_line, jobs),
        *(f"rate system 0 program {name} items_per_s {rate:.1f}" for name, rate in rates.items()),
    ]


async def status_lines(call: CallMethod, job_id: str) -> list[str]:
    job = await call("job_status", job=job_id)
    options = job["options"]
    spec = f"spec op {options['op']} attempts {options['attempts']} results {job['mode']}"
    if options["deadline"]:
        spec += f" deadline {options['deadline']:g}"
    if options["members"]:
        spec += f" members {','.join(map(str, options['members']))}"
    if options["setup"]:
        spec += f" setup {','.join(f'{op}:{arg}' for op, arg in options['setup'])}"
    return [
        _job_line(job),
        spec,
        *(f"member {rank} done {done}" for rank, done in enumerate(job["done_by_rank"])),
        *(
            f"lease {it['lease']:x} member {it['rank']} first {it['first']} count {it['count']}"
            for it in job["leases"]
        ),
        *(
            f"failed {it['index'] if it['item'] is None else it['item']} tries {it['tries']} "
            + printable(" ".join(it["error"].split()))
            for it in job["failures"]
        ),
        f"retried {job['retried']} item(s)",
    ]


async def result_lines(
    call: CallMethod, job_id: str, first: int = 0, count: int = MAX_ROWS
) -> list[str]:
    lines, where, size_chars = list[str](), {"skip": first}, 0
    while len(lines) < (count := min(count, MAX_ROWS)) and size_chars < _MAX_FRAME_CHARS:
        rows = min(_PAGE_ROWS, count - len(lines))
        page = await call("job_results", job=job_id, count=rows, origins=True, **where)
        lines += (new := [_result_line(row) for row in page["results"] if "result" in row])
        size_chars += sum(map(len, new))
        if page["next"] is None:
            break
        where = {"start": page["next"]}
    job = await call("job_status", job=job_id)
    return [
        f"results {job_id} total {job['kept']} from {first} count {len(lines)} done {job['done']} "
        f"failed {job['failed']} dupes {job['dupes']} state {job['state']}",
        *lines,
    ]


def _result_line(row: Result) -> str:
    result, more = row["result"], ""
    match result:
        case {"result": int(result), **rest} if rest and rest.keys() <= {"out", "payload"}:
            if isinstance(out := rest.get("out"), bytes):
                more += f" out {out.hex()}"
            if isinstance(blob := rest.get("payload"), bytes):
                more += f" blob {hashlib.sha256(blob).hexdigest()} len {len(blob)} holders 0x1"
    return f"{_word(row['item'])} {_word(result)} lease {row['lease']:x} member {row['rank']}{more}"


def _word(value: Any) -> str:
    """JSON without a space in it, so that the columns stay apart."""
    if type(value) is int:
        return str(value)
    text = json.dumps(from_wire(value), separators=(",", ":"), default=_as_list)
    return text.replace(" ", "\\u0020")


def _as_list(value: Any) -> Any:
    if isinstance(value, bytes):
        return list(value)
    return value.tolist() if getattr(value, "ndim", 0) else str(value)
