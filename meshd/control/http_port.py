"""The HTTP port. It only reads: the live page, /healthz, /status and /metrics."""

import ipaddress
import logging
import re
import socket
from typing import Any
from urllib.parse import parse_qs

import msgspec
import trio
from hypercorn.config import Config
from hypercorn.trio import serve as serve_asgi
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from meshd.control import methods, page
from meshd.control.dispatch import Dispatcher
from meshd.control.prometheus import GroupCollector
from meshd.errors import Error

_RESTART_S = 0.1
_TEXT = b"text/plain; charset=utf-8"
_JSON = b"application/json"
# Any other name for a loopback port may be that of a web site, which would then read the logs.
_LOCAL_HOST = re.compile(rb"(localhost|[0-9.]+|\[[0-9a-f:]+\])(:[0-9]+)?", re.IGNORECASE)


async def serve(dispatcher: Dispatcher, listener: socket.socket) -> None:
    registry = CollectorRegistry()
    registry.register(groups := GroupCollector(dispatcher))
    ProcessCollector(registry=registry)

    is_private = ipaddress.ip_address(listener.getsockname()[0]).is_loopback

    async def live(scope: Any) -> tuple[int, bytes, bytes]:
        if is_private and not _LOCAL_HOST.fullmatch(dict(scope["headers"]).get(b"host", b"")):
            return 403, _TEXT, b"Open this page as localhost, or by its IP address.\n"
        detailed = parse_qs(scope["query_string"].decode("latin-1")).get("group", [])
        return 200, _JSON, msgspec.json.encode(await page.news(dispatcher, detailed))

    async def respond(scope: Any) -> tuple[int, bytes, bytes]:
        method, path = scope["method"], scope["path"]
        if method not in ("GET", "HEAD"):
            return 405, _TEXT, b"this port only reads; use the control socket\n"
        if found := page.file_at(path):
            return 200, *found
        if path == "/live":
            return await live(scope)
        if path == "/healthz":
            return 200, _TEXT, b"ok\n"
        if path == "/status":
            return 200, _JSON, msgspec.json.encode(await dispatcher.perform(methods.Status()))
        if path == "/metrics":
            groups.statuses = (await dispatcher.perform(methods.Status()))["groups"]
            return 200, b"text/plain; version=0.0.4; charset=utf-8", generate_latest(registry)
        return 404, _TEXT, b"there is /, /healthz, /status and /metrics\n"

    async def app(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            while True:
                await send({"type": f"{(await receive())['type']}.complete"})
        if scope["type"] == "http":
            try:
                status, kind, body = await respond(scope)
            except Error as error:
                status, kind, body = 503, _TEXT, f"{error}\n".encode(errors="replace")
            headers = [
                (b"content-type", kind),
                (b"content-length", b"%d" % len(body)),
                (b"x-content-type-options", b"nosniff"),
                (b"content-security-policy", page.POLICY),
                (b"cache-control", b"no-cache"),
                (b"allow", b"GET, HEAD"),
            ]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    config = Config()
    config.errorlog = logging.Logger("silent", logging.CRITICAL)
    while True:  # whatever a client does to the HTTP server, the daemon goes on
        config.bind = [f"fd://{listener.dup().detach()}"]
        try:
            await serve_asgi(app, config)
        except Exception:
            await trio.sleep(_RESTART_S)
