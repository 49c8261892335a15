"""From a method's name and parameters to the daemon, and back to plain values."""

from pathlib import Path

import msgspec

from meshd.control import methods
from meshd.daemon.service import Daemon
from meshd.errors import Code, InputError, suggest
from meshd.program.spec import Wish


def parse(method: object, params: object) -> methods.Params:
    if not isinstance(method, str) or method not in methods.METHODS:
        name = str(method)[:80] if isinstance(method, str | int) else "?"
        raise InputError(
            f"no method {name!r}; {suggest(name, methods.METHODS)}", Code.UNKNOWN_METHOD
        )
    if not isinstance(params, list) or len(params) > 1:
        raise InputError(f"{method}: params must be an array that holds one map")
    try:
        return msgspec.convert(params[0] if params else {}, methods.METHODS[method])
    except msgspec.ValidationError as error:
        raise InputError(f"{method}: {str(error).replace('`$.', '`')[:300]}") from None


async def dispatch(daemon: Daemon, call: methods.Params) -> object:
    return msgspec.to_builtins(await _perform(daemon, call), builtin_types=(bytearray,))


async def _perform(daemon: Daemon, call: methods.Params) -> object:
    match call:
        case methods.Task(name, op, arg):
            return await daemon.task(name, op, arg)
        case methods.Status(name):
            return {"groups": daemon.statuses()} if name is None else daemon.host(name).status()
        case methods.Load(program, n, steps, name, link, config, assignments, cwd):
            wish = Wish(
                program, Path(cwd or ".").absolute(), n, steps, name, link, config, assignments
            )
            return await daemon.load(wish)
        case methods.Wait(name):
            return await daemon.wait(name)
        case methods.Get(name, array, rank):
            return await daemon.get(name, array, rank)
        case methods.Advance(name, steps):
            return await daemon.advance(name, steps)
        case methods.Export(name, folder, cwd):
            await daemon.export(name, path := Path(cwd or ".", folder).absolute())
            return {"dir": str(path)}
        case methods.Start(name) | methods.Stop(name):
            return await daemon.switch(name, running=isinstance(call, methods.Start))
        case methods.Unload(name):
            await daemon.unload(name)
            return {"name": name}
    raise InputError(f"{type(call).__name__.lower()} is not for the daemon's groups")
