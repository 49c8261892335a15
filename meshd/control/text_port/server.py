"""The text port: the original meshd's requests, carried out through our table of methods."""

import os
import socket
import time
from collections import deque
from typing import Any

import trio

from meshd.control.dispatch import Dispatcher, parse
from meshd.control.tcp import peer_uid
from meshd.control.text_port import jobs, wire
from meshd.control.text_port.listing import Listing, pipe_lines
from meshd.errors import Code, Error, InputError, NoSuchGroup
from meshd.program.catalog import catalog
from meshd.program.manifest import read_manifest
from meshd.text import log_line

MAX_CONNECTIONS = 256
_LINGER_S = 1.0


class TextPort:
    def __init__(self, dispatcher: Dispatcher, *, open_to_all: bool) -> None:
        self._dispatcher = dispatcher
        self._open_to_all = open_to_all
        self._listing = Listing()
        self._connections = 0

    async def serve(self, listener: socket.socket) -> None:
        await trio.serve_listeners(
            self._converse, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
        )

    async def _converse(self, stream: trio.SocketStream) -> None:
        self._connections += 1
        try:
            sock = stream.socket
            uid = peer_uid(sock.family, sock.getsockname(), sock.getpeername())
            if not self._open_to_all and uid not in (os.getuid(), 0):
                await stream.send_all(wire.error("", "this port serves only the daemon's own user"))
            elif self._connections > MAX_CONNECTIONS:
                await stream.send_all(wire.error("", f"over {MAX_CONNECTIONS} connections"))
            else:
                await self._answer_all(stream)
            # Closing with bytes unread would reset the connection, and could lose the last reply.
            await stream.send_eof()
            with trio.move_on_after(_LINGER_S):
                while await stream.receive_some():
                    pass
        except (trio.BrokenResourceError, OSError):
            pass
        finally:
            self._connections -= 1

    async def _answer_all(self, stream: trio.SocketStream) -> None:
        parser, data = wire.Parser(), b"more"
        while data:
            for item in parser.feed(data := await stream.receive_some()):
                if isinstance(item, wire.Request):
                    await _send(stream, await self._answer(item))
                    continue
                await stream.send_all(item.reply)
                if item.final:
                    return

    async def _answer(self, request: wire.Request) -> wire.Response:
        if request.verb == "train-reset":
            request = wire.Request("reset", ("train",))
        try:
            return await self._carry_out(request)
        except Error as error:
            message = str(error)
            if isinstance(error, NoSuchGroup):
                message = f'no program "{request.words[0]}"'
            elif request.verb.startswith("job ") and error.code is Code.NOT_FOUND:
                message = message.partition(";")[0]
            elif request.verb == "load" and error.code is Code.WRONG_STATE:
                message = f"name exists: {message}"
            return wire.error(request.verb, message)

    async def _call(self, method: str, *, running: bool = True, **params: Any) -> dict[str, Any]:
        return await self._dispatcher.perform(parse(method, [params]), running=running)

    def _in_catalog(self, program: str) -> str:
        if program not in catalog(self._dispatcher.daemon.programs):
            raise InputError(f'no program "{program}" in the catalog')
        return program

    async def _carry_out(self, request: wire.Request) -> wire.Response:
        daemon, began_ns = self._dispatcher.daemon, time.monotonic_ns()

        def took_us() -> int:
            return (time.monotonic_ns() - began_ns) // 1000

        match (request.verb, *request.words, *request.numbers):
            case ("load", str(program)):
                manifest = read_manifest(catalog(daemon.programs)[self._in_catalog(program)])
                status = await self._call("load", running=manifest.autostart, program=program)
                slots = {it.driver.spec.name: it.number for it in self._dispatcher.entries()}
                return wire.line(f"ok slot {slots.get(status['name'], 0)} blink {took_us()}")
            case ("upgrade" | "rollback" as verb, name, *program):
                params: dict[str, Any] = {}
                if program:
                    params["program"] = self._in_catalog(str(program[0]))
                view = (await self._call(verb, name=name, **params))["view"]
                return wire.line(f"ok blink {took_us()} view {view}")
            case ("unload" | "reset" as verb, name, *now):
                await self._call(verb, name=name)
                return wire.line(f"ok blink {took_us()}" if now or verb == "reset" else "ok")
            case ("start" | "stop" as verb, name):
                await self._call(verb, name=name)
                return wire.line(f"ok {took_us()} us")
            case ("task", name, op, arg):
                return wire.line(
                    f"ok {(await self._call('task', name=name, op=op, arg=arg))['result']}"
                )
            case ("input", name, words):
                return wire.line(
                    f"ok {(await self._call('input', name=name, text=words))['bytes']} bytes"
                )
            case ("req", name):
                return wire.frame(
                    (await self._call("req", name=name, body=request.body))["response"]
                )
            case ("peek", name, offset, length):
                data = (await self._call("peek", name=name, offset=offset, length=length))["data"]
                return wire.frame_of_chunks(data) if isinstance(data, deque) else wire.frame(data)
            case ("groups",):
                if not (await self._call("hosts"))["hosts"]:
                    return wire.line("err not in a fleet (this daemon runs on one host)")
                lines = [
                    f"{group['name']} {group['state']} step {group['step']} hosts "
                    + ",".join(member["host"] for member in group["members"])
                    for group in (await self._call("status"))["groups"]
                ]
            case ("job submit", *_):
                return wire.line(await jobs.submit(self._call, request.words))
            case ("job cancel" | "job forget" as verb, job):
                await self._call(verb.replace(" ", "_"), job=job)
                return wire.line(f"ok job {job} {'cancelled' if 'cancel' in verb else 'forgotten'}")
            case ("job status", str(job)):
                lines = await jobs.status_lines(self._call, job)
            case ("job results", str(job), *_):
                lines = await jobs.result_lines(self._call, job, *request.numbers)
            case ("jobs",):
                lines = await jobs.listing(self._call)
            case ("pipes",):
                lines = pipe_lines(self._dispatcher.entries())
            case ("catalog",):
                lines = sorted(catalog(daemon.programs))
            case ("log", *count):
                result = await self._call("logs", lines=count[0] if count else 50)
                lines = [log_line(**line) for line in result["lines"]]
            case _:
                lines = self._listing.lines(self._dispatcher.entries())
        return wire.frame("".join(f"{line}\n" for line in lines).encode(errors="replace"))


async def _send(stream: trio.SocketStream, answer: wire.Response) -> None:
    parts = answer if isinstance(answer, deque) else deque([answer])
    while parts:
        await stream.send_all(parts.popleft())
