"""Waiting until groups differ from what a client has seen. The daemon keeps nothing for it."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio
import xxhash

from meshd.control import methods
from meshd.errors import Code, Error

LEAST_GAP_S = 0.1  # between two looks, and so between two answers to one client
_WATCHED = ("state", "error", "last_fault", "recoveries", "checkpoint_error", "metrics")

Status = dict[str, Any]


def _mark_of(status: Status) -> str:
    restarts = [member["restarts"] for member in status["members"]]
    return xxhash.xxh3_64_hexdigest(repr([restarts, *map(status.get, _WATCHED)]).encode())


async def await_changes(
    call: methods.Changes,
    statuses_of: Callable[[str | None], Awaitable[list[Status]]],
    await_change: Callable[[str | None], Awaitable[None]],
) -> dict[str, Any]:
    is_first = not call.seen
    while True:
        if not is_first:
            await trio.sleep(LEAST_GAP_S)
        try:
            statuses = await statuses_of(call.name)
        except Error as error:
            if error.code is not Code.NOT_FOUND or call.name not in call.seen:
                raise
            statuses = []
        seen = {status["name"]: _mark_of(status) for status in statuses}
        news = [it for it in statuses if seen[it["name"]] != call.seen.get(it["name"])]
        news += ({"name": name, "state": "unloaded"} for name in call.seen if name not in seen)
        if news:
            return {"groups": news, "seen": seen}
        await await_change(call.name)
        is_first = False
