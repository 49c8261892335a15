"""The live page: its files, and the one answer that it asks for each second."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from meshd.control import methods
from meshd.control.dispatch import Dispatcher
from meshd.errors import Error

MAX_DETAILED_GROUPS = 12
_LOG_LINES = 100
_FILES = {
    "/": "index.html",
    "/page.css": "page.css",
    "/page.js": "page.js",
    "/uplot.css": "uplot/uPlot.min.css",
    "/uplot.js": "uplot/uPlot.iife.min.js",
}
_TYPES = {".html": b"text/html", ".css": b"text/css", ".js": b"text/javascript"}
POLICY = b"default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'"


@cache
def _read(name: str) -> tuple[bytes, bytes]:
    path = Path(__file__).parent / name
    return _TYPES[path.suffix] + b"; charset=utf-8", path.read_bytes()


def file_at(path: str) -> tuple[bytes, bytes] | None:
    """Its type and its bytes."""
    return _read(_FILES[path]) if path in _FILES else None


async def news(dispatcher: Dispatcher, detailed: list[str]) -> dict[str, Any]:
    """Only the groups that are on the screen are `detailed`, with their curves and their log."""
    details = {}
    for name in detailed[:MAX_DETAILED_GROUPS]:
        with suppress(Error):  # it has just been unloaded
            history = await dispatcher.perform(methods.History(name))
            details[name] = history | await dispatcher.perform(methods.Logs(name, _LOG_LINES))
    groups = await dispatcher.perform(methods.Status())
    return groups | await dispatcher.perform(methods.Jobs()) | {"details": details}
