"""The methods about jobs, from their parameters to the daemon and back."""

import io
import json
from pathlib import Path
from typing import Any

import msgspec

from meshd.control import methods
from meshd.core.jobs.records import JobOptions
from meshd.daemon.jobs import JobRequest
from meshd.daemon.service import Daemon
from meshd.errors import InputError
from meshd.mailbox.tickets import OP_INIT, OP_REQUEST
from meshd.program.items import names_a_file, parse_set, read_item_file, read_item_lines
from meshd.worker.leases import Keeping


async def carry_out_job_call(daemon: Daemon, call: methods.JobCall) -> dict[str, Any]:
    jobs, outcome = daemon.jobs, object()
    match call:
        case methods.JobSubmit(name):
            outcome = await daemon.submit(name, job_request_of(call))
        case methods.Jobs():
            outcome = {"jobs": await jobs.statuses()}
        case methods.JobStatus(job):
            outcome = jobs.status(*await jobs.find(job))
        case methods.JobWait(job):
            outcome = await jobs.wait(job)
        case methods.JobCancel(job):
            outcome = await jobs.cancel(job)
        case methods.JobForget(job):
            await jobs.forget(job)
            outcome = {"job": job}
        case methods.JobResults(job, start, count, wait, skip, origins):
            page = await jobs.results(job, start, count, wait=wait, skip=skip, origins=origins)
            return {"results": page.results, "next": page.next, "state": page.state.value}
    return dict(msgspec.to_builtins(outcome))


def job_request_of(call: methods.JobSubmit) -> JobRequest:
    if {call.op, *(op for op, _ in call.setup)} & {OP_INIT, OP_REQUEST}:
        raise InputError(f"ops {OP_INIT} and {OP_REQUEST} are meshd's own, and not for a job")
    options = JobOptions(
        call.attempts, call.priority, call.op, call.deadline, Keeping(call.results), call.members,
        call.setup,
    )  # fmt: skip
    if isinstance(call.items, list):
        try:
            return JobRequest(
                None, read_item_lines(list(map(json.dumps, call.items)), "items"), options
            )
        except (TypeError, RecursionError) as error:
            raise InputError(f"an item must be a JSON value: {error}") from None
    if isinstance(call.items, dict):
        text = io.TextIOWrapper(
            io.BytesIO(call.items.get("lines", b"")), "utf-8", "surrogateescape"
        )
        return JobRequest(None, read_item_lines(text, "items"), options)
    if path := item_file_of(call):
        return JobRequest(None, read_item_file(path), options)
    return JobRequest(parse_set(call.items), (), options)


def item_file_of(call: methods.JobSubmit) -> Path | None:
    if not isinstance(call.items, str) or not names_a_file(call.items):
        return None
    path = Path(call.cwd or ".", call.items)
    if "\0" in str(path) or (path.exists() and not path.is_file()):
        raise InputError(f"{path} is not a regular file, which a daemon needs for items")
    return path
