"""`map`, `follow` and `watch`, written once for both clients.

Each is a generator that yields a `Call` to have it made, and is sent its result. Whatever else it
yields is for the user. They ask for more only once that has been taken, so a slow reader costs the
daemon nothing.
"""

import json
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from meshd.errors import Error, InputError

_JOB_BYTES = 1 << 20  # `map` makes a job of each so many bytes of items
_JOB_ITEMS = 1 << 16
_JOBS_AHEAD = 2

Items = int | str | os.PathLike[str] | Iterable[Any]


@dataclass(frozen=True)
class Call:
    method: str
    params: dict[str, Any]


Stream = Generator[Any, Any, None]


def _json_of(value: Any) -> Any:
    if hasattr(value, "tolist") and not getattr(value, "ndim", 0):  # one of numpy's scalars
        return value.tolist()
    raise TypeError(f"it has a value of type {type(value).__name__}")


_encode = json.JSONEncoder(default=_json_of, separators=(",", ":")).encode


def _line_of(item: Any) -> str:
    try:
        return _encode(item)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"an item must be an integer or a JSON value, but {error}") from None


def _named(items: Items) -> int | str | None:
    """If they can be named without listing them."""
    if isinstance(items, int | str):
        return items
    if isinstance(items, os.PathLike):
        return os.path.abspath(items)
    if isinstance(items, range) and items.step == 1 and 0 <= items.start <= items.stop < 2**63:
        return f"{items.start}-{items.stop}"
    return None


def items_for_the_wire(items: Items) -> int | str | dict[str, bytes]:
    if (named := _named(items)) is not None:
        return named
    return {"lines": "\n".join(map(_line_of, items)).encode()}  # type: ignore[arg-type]


def _in_parts(items: Items) -> Iterator[int | str | dict[str, bytes]]:
    if (named := _named(items)) is not None:
        yield named
        return
    lines, size_bytes = list[str](), 0
    for line in map(_line_of, items):  # type: ignore[arg-type]
        if lines and (size_bytes + len(line) > _JOB_BYTES or len(lines) == _JOB_ITEMS):
            yield {"lines": "\n".join(lines).encode()}
            lines, size_bytes = [], 0
        lines.append(line)
        size_bytes += len(line) + 1
    yield {"lines": "\n".join(lines).encode()}


def mapped(name: str, items: Items, options: dict[str, Any], jobs: deque[str]) -> Stream:
    """It keeps `jobs` up to date, so that its caller can clear them away if it ends early."""
    parts, common = _in_parts(items), {"name": name, "cwd": os.getcwd(), **options}
    while True:
        while len(jobs) < _JOBS_AHEAD and (part := next(parts, None)) is not None:
            jobs.append((yield Call("job_submit", {"items": part, **common}))["job"])
        if not jobs:
            return
        start = 0
        while start is not None:
            page = yield Call("job_results", {"job": jobs[0], "start": start, "wait": True})
            if page["state"] in ("cancelled", "deadline"):
                raise Error(f"job {jobs[0]} has ended early: it is {page['state']}")
            for row in page["results"]:
                if "error" in row:
                    raise Error(f"item {json.dumps(row['item'])[:200]} failed: {row['error']}")
                yield row["result"]
            start = page["next"]
        yield Call("job_forget", {"job": jobs.popleft()})


def clearing(jobs: Iterable[str]) -> list[Call]:
    return [Call(method, {"job": job}) for job in jobs for method in ("job_cancel", "job_forget")]


def followed(name: str, after: int) -> Stream:
    source = None
    while True:
        page = yield Call("records", {"name": name, "after": after, "source": source})
        if not page["records"]:
            return  # the group is done
        for record in page["records"]:
            yield (after := after + 1), record
        source = page["source"]


def watched(name: str | None) -> Stream:
    seen: dict[str, str] = {}
    while True:
        news = yield Call("changes", {"name": name, "seen": seen})
        for status in news["groups"]:  # noqa: UP028 (what is sent to it is not for the list)
            yield status
        if not (seen := news["seen"]) and name is not None:
            return  # it has been unloaded
