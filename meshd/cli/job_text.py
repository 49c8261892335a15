"""Jobs and their results as text."""

import json
from textwrap import indent
from typing import Any

from meshd.cli.output import complain
from meshd.cli.show import Result, jsonable

_FAILURES_SHOWN = 5


def job_line(job: Result) -> str:
    items = "endless" if job["items"] is None else f"{job['items']:,}"
    line = f"{job['state']}, {job['done']:,} of {items} items"
    if job["failed"]:
        line += f", {job['failed']:,} failed"
    if job["rate"]:
        line += f", {rate_text(job['rate'])} a second"
    return line


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def job_text(job: Result, head: str | None = None) -> str:
    lines = [job["error"]] if job["error"] else []
    for failure in job["failures"][:_FAILURES_SHOWN]:
        listed = f"number {failure['index'] + 1:,} of the list"
        item = listed if failure["item"] is None else failure["item"]
        tries = "1 try" if failure["tries"] == 1 else f"{failure['tries']} tries"
        lines.append(f"item {item} failed after {tries}: {_gist(failure['error'])}")
    if (more := job["failed"] - _FAILURES_SHOWN) > 0:
        lines.append(f"and {more:,} more")
    head = head or f"job {job['job']} of {job['name']}"
    return "\n".join([f"{head}: {job_line(job)}", *(indent(line, "  ") for line in lines)])


def _gist(error: str) -> str:
    """A traceback ends with what matters, and meshd's own words begin with it."""
    lines = error.splitlines() or [""]
    return lines[0] if error.startswith("its worker") else lines[-1]


def jobs_text(jobs: list[Result]) -> str:
    return "\n".join(f"{job['job']}  {job['name']}  {job_line(job)}" for job in jobs)


class RowWriter:
    """Rows of results as JSON. Arrays and bytes become lists of numbers."""

    def __init__(self) -> None:
        self._not_finite = 0
        self._encode = json.JSONEncoder(allow_nan=False, default=_as_list).encode

    def lines(self, rows: list[Result]) -> list[str]:
        return list(map(self._line, rows))

    def _line(self, row: Result) -> str:
        try:
            return self._encode(row)
        except ValueError:
            self._not_finite += 1
            return json.dumps(jsonable(row))

    def warn(self) -> None:
        if self._not_finite:
            complain(
                f"JSON has no NaN or infinity, so they are null in {self._not_finite:,} of the "
                "results; `client.map` gives them as they are"
            )


def _as_list(value: Any) -> Any:
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, bytes):
        return list(value)
    return jsonable(value) if value.dtype.char in "gG" else value.tolist()
