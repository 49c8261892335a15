"""etcd, through its v3 HTTP gateway: JSON with keys and values in base64, and int64 as text."""

import json
import ssl
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

import httpx
import trio

from meshd.cluster.membership.store import CALL_S, EtcdAway, Value, WriteNotSent

_QUIET_WATCH_S = 10.0  # a watch can break without a word, so none is trusted for longer


class Etcd:
    def __init__(
        self, urls: Sequence[str], tls: ssl.SSLContext | None, login: tuple[str, str] | None
    ) -> None:
        self._urls = list(urls)
        self._login = login
        self._token: dict[str, str] = {}
        self._http = httpx.AsyncClient(verify=tls or True, trust_env=False, timeout=None)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def read(self, prefix: str) -> tuple[int, dict[str, Value]]:
        answer = await self._call("kv/range", _span(prefix))
        return int(answer["header"]["revision"]), {
            b64decode(kv["key"]).decode(): Value(
                b64decode(kv.get("value", "")), int(kv["mod_revision"])
            )
            for kv in answer.get("kvs", ())
        }

    async def await_change(self, prefix: str, revision: int) -> None:
        """The caller reads all again, so a compaction, which cancels a watch, loses nothing."""
        request = {"create_request": {**_span(prefix), "start_revision": revision + 1}}
        url, headers = f"{self._urls[0]}/v3/watch", self._token
        try:
            with trio.move_on_after(_QUIET_WATCH_S) as watching:
                async with self._http.stream("POST", url, json=request, headers=headers) as reply:
                    said = b""
                    async for chunk in reply.aiter_bytes():
                        said += chunk  # whose first line only confirms the watch
                        if said.count(b"\n") > 1 or b'"canceled"' in said or b'"error"' in said:
                            watching.cancel()  # unlike `break`, this unwinds httpx's generators
        except (httpx.HTTPError, OSError) as error:
            raise EtcdAway(f"the watch on etcd broke: {_reason(error)}") from None

    async def swap(self, key: str, revision: int, data: bytes | None, lease: int = 0) -> bool:
        name = _encode(key.encode())
        change: dict[str, Any] = (
            {"request_delete_range": {"key": name}}
            if data is None
            else {"request_put": {"key": name, "value": _encode(data), "lease": str(lease)}}
        )
        unchanged = {"key": name, "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}
        answer = await self._call(
            "kv/txn", {"compare": [unchanged], "success": [change]}, once=True
        )
        return bool(answer.get("succeeded"))

    async def grant(self, ttl_s: int) -> int:
        return int((await self._call("lease/grant", {"TTL": ttl_s}))["ID"])

    async def renew(self, lease: int) -> bool:
        """A lease that has expired is no error to etcd: the answer just has no TTL."""
        answer = await self._call("lease/keepalive", {"ID": str(lease)})
        return int(answer["result"].get("TTL", 0)) > 0

    async def revoke(self, lease: int) -> None:
        await self._call("lease/revoke", {"ID": str(lease)})

    async def _call(self, path: str, body: object, *, once: bool = False) -> Any:
        """Tries each URL. With `once`, a request that may have arrived is not sent again."""
        troubles = []
        for url in self._urls.copy():
            try:
                with trio.fail_after(CALL_S):
                    return await self._post(url, path, body)
            except (httpx.HTTPError, OSError, trio.TooSlowError, ValueError) as error:
                troubles.append(f"{url}: {_reason(error)}")
                self._urls.sort(key=url.__eq__)
                if once and not isinstance(error, httpx.ConnectError):
                    raise EtcdAway(f"etcd is away ({'; '.join(troubles)})") from None
        raise (WriteNotSent if once else EtcdAway)(f"etcd is away ({'; '.join(troubles)})")

    async def _post(self, url: str, path: str, body: object, *, again: bool = True) -> Any:
        if self._login and not self._token and path != "auth/authenticate":
            login = dict(zip(("name", "password"), self._login, strict=True))
            self._token = {
                "Authorization": (await self._post(url, "auth/authenticate", login))["token"]
            }
        reply = await self._http.post(f"{url}/v3/{path}", json=body, headers=self._token)
        if reply.status_code == httpx.codes.UNAUTHORIZED and self._token and again:
            self._token = {}  # it has expired, or etcd has restarted
            return await self._post(url, path, body, again=False)
        answer = json.loads(reply.content) if reply.content.startswith(b"{") else {}
        if reply.is_error or "error" in answer or not answer:
            raise ValueError(answer.get("message") or answer.get("error") or reply.text[:200])
        return answer


def _encode(data: bytes) -> str:
    return b64encode(data).decode()


def _span(prefix: str) -> dict[str, str]:
    past = prefix[:-1] + chr(ord(prefix[-1]) + 1)
    return {"key": _encode(prefix.encode()), "range_end": _encode(past.encode())}


def _reason(error: Exception) -> str:
    return (
        "no answer in time" if isinstance(error, trio.TooSlowError) else str(error) or repr(error)
    )
