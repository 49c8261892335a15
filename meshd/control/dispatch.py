"""From a method's name and parameters to the daemon, and back to plain values, for every port."""

from pathlib import Path
from typing import Any

import msgspec

from meshd.control import methods
from meshd.control.changes import await_changes
from meshd.control.job_calls import carry_out_job_call
from meshd.core.status import GroupStatus
from meshd.daemon.entry import GroupEntry
from meshd.daemon.log import Log
from meshd.daemon.service import Daemon
from meshd.daemon.stacks import stacks_of
from meshd.errors import Code, Error, InputError, InternalError
from meshd.mailbox.tickets import OP_INPUT, OP_REQUEST
from meshd.program import catalog
from meshd.program.manifest import MAX_BODY_BYTES
from meshd.program.script import Command, ScriptRequest
from meshd.program.spec import LoadRequest, RunOptions, ScriptOptions
from meshd.text import name_bytes, suggest

_LOGGED = (
    methods.Load, methods.Unload, methods.Start, methods.Stop, methods.Reset, methods.Upgrade,
    methods.Rollback, methods.Resize, methods.Exec,
)  # fmt: skip


def parse(method: object, params: object) -> methods.Params:
    if not isinstance(method, str) or method not in methods.METHODS:
        name = str(method)[:80] if isinstance(method, str | int) else "?"
        raise InputError(
            f"no method {name!r}; {suggest(name, methods.METHODS)}", Code.UNKNOWN_METHOD
        )
    if not isinstance(params, list) or len(params) > 1:
        raise InputError(f"{method}: params must be an array that holds one map")
    given = params[0] if params else {}
    if method in ("req", "input") and isinstance(given, dict):  # text stands for its UTF-8
        given = given | {
            k: given[k].encode() for k in ("body", "text") if type(given.get(k)) is str
        }
    try:
        return msgspec.convert(given, methods.METHODS[method])
    except msgspec.ValidationError as error:
        raise InputError(f"{method}: {str(error).replace('`$.', '`')[:300]}") from None


def _plain(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=(bytes,))


def unloaded(name: str, dropped_records: int) -> dict[str, Any]:
    warning = f"{dropped_records:,} records that were waiting in {name} are dropped"
    return {"name": name} | ({"warnings": [warning]} if dropped_records else {})


class Dispatcher:
    def __init__(self, daemon: Daemon, log: Log) -> None:
        self.daemon = daemon
        self.log = log

    def entries(self) -> list[GroupEntry]:
        """The groups that this daemon runs."""
        return list(self.daemon.registry.entries.values())

    async def perform(self, call: methods.Params, *, running: bool = True) -> dict[str, Any]:
        """Raises nothing but `Error`. `running` says whether a load also starts the group."""
        try:
            return self.log_outcome(call, await self.carry_out(call, running))
        except Error:
            raise
        except Exception as error:
            self.log.internal_error("meshd")
            text = f"internal error: {error!r}; the daemon's log has the traceback"
            raise InternalError(text) from None

    def log_outcome(self, call: methods.Params, result: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call, _LOGGED):
            outcome = f"{result['state']} at step {result['step']}" if "state" in result else "gone"
            self.log.log(result["name"], f"{methods.name_of(type(call))}: {outcome}")
        return result

    async def carry_out(self, call: methods.Params, running: bool) -> dict[str, Any]:
        daemon = self.daemon
        match call:
            case methods.Task(name, op, arg):
                done = await daemon.task(name, op, arg)
                return {"result": done.result, "step": done.step}
            case methods.Req(name, body):
                done = await daemon.task(name, OP_REQUEST, len(body), _bounded(body))
                return {"response": done.response or b"", "step": done.step}
            case methods.Input(name, text):
                done = await daemon.task(name, OP_INPUT, len(text), _bounded(text))
                return {"bytes": done.result, "step": done.step}
            case _ if isinstance(call, methods.JobCall):
                return await carry_out_job_call(daemon, call)
            case methods.Status(None):
                return {"groups": _plain(daemon.statuses())}
            case methods.Records(name, after, source):
                source, records = await daemon.records(name, after, source)
                return {"source": source, "records": records}
            case methods.Changes():
                return await await_changes(call, self._statuses_of, self._await_change)
            case methods.Stacks(name):
                return {"stacks": _plain(await stacks_of(daemon.driver(name)))}
            case methods.History(name, rank):
                return daemon.driver(name).views.history(rank)
            case methods.Get(name, array, rank):
                return vars(await daemon.get(name, array, rank))
            case methods.Peek(name, offset, length, rank):
                return {"data": await daemon.peek(name, offset, length, rank)}
            case methods.Export(name, folder, cwd):
                await daemon.export(name, path := Path(cwd or ".", folder).absolute())
                return {"dir": str(path)}
            case methods.Upgrade(name, program, cwd):
                return upgraded(*await daemon.upgrade(name, program, Path(cwd or ".").absolute()))
            case methods.Rollback(name):
                return upgraded(*await daemon.rollback(name))
            case methods.Unload(name):
                dropped = daemon.driver(name).group.pipes.waiting_records
                await daemon.registry.unload(name)
                return unloaded(name, dropped)
            case methods.Hosts():
                return {"hosts": []}
            case methods.Catalog():
                return {"programs": catalog.describe(daemon.programs)}
            case methods.Logs(name, count, after):
                lines, position = await self.log.read(name, count, after)
                if name is not None and not lines and name != "meshd":
                    daemon.driver(name)  # a misspelt name is an error, not an empty log
                return {"lines": _plain(lines), "next": position}
        return dict(_plain(await self._status_after(call, running)))

    async def _statuses_of(self, name: str | None) -> list[dict[str, Any]]:
        result = await self.carry_out(methods.Status(name), True)
        return list(result["groups"]) if name is None else [result]

    async def _await_change(self, name: str | None) -> None:
        await (self.daemon if name is None else self.daemon.driver(name)).changed.wait()

    async def _status_after(self, call: methods.Params, running: bool) -> GroupStatus:
        daemon = self.daemon
        match call:
            case methods.Status(str(name)):
                return daemon.driver(name).status()
            case methods.Load():
                return await daemon.load(load_request_of(call), running=running)
            case methods.Exec():
                return await daemon.execute(script_request_of(call))
            case methods.Wait(name):
                return await daemon.wait(name)
            case methods.Advance(name, count):
                return await daemon.advance(name, count)
            case methods.Start(name) | methods.Stop(name):
                return await daemon.set_running(name, running=isinstance(call, methods.Start))
            case methods.Reset(name):
                return await daemon.reset(name)
            case methods.Resize(name, size):
                return await daemon.resize(name, size)
        raise InputError(f"{methods.name_of(type(call))} works only on the control socket")


def load_request_of(load: methods.Load) -> LoadRequest:
    folder = Path(load.cwd or ".").absolute()
    options = RunOptions(load.checkpoint_every, load.keep, load.stop_on_nan, load.sanitize)
    return LoadRequest(
        load.program, folder, load.n, load.steps, load.name, load.link, load.config, load.set,
        options, None if load.start_from is None else folder / load.start_from,
    )  # fmt: skip


def script_request_of(call: methods.Exec) -> ScriptRequest:
    if call.words == [b"-m"] or b"\0" in b"".join(
        [*call.interpreter, *call.words, *call.environment]
    ):
        raise InputError("exec: `words` need a script or a module, and nothing may hold a NUL")
    environment = dict(variable.partition(b"=")[::2] for variable in call.environment)
    command = Command(call.interpreter, call.words, call.cwd, environment)
    options = ScriptOptions(call.snapshots, call.order, call.sync_sends)
    return ScriptRequest(command, call.n, options, call.name, call.link)


def _bounded(data: bytes) -> bytes:
    if len(data) > MAX_BODY_BYTES:
        raise InputError(
            f"that is {len(data):,} bytes, and the limit is {name_bytes(MAX_BODY_BYTES)}"
        )
    return data


def upgraded(status: GroupStatus, kept: bool) -> dict[str, Any]:
    return {**_plain(status), "view": "kept" if kept else "reset"}
